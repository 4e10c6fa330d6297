"""jaxcoll inside real models and other libraries."""
