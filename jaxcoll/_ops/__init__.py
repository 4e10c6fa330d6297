"""One module for each collective; `dense`, `reductions`, `counted` and `rows` are shared."""
