"""Sends tokens to the ranks that hold their experts, and brings the results back."""

from jaxcoll._ops.moe.layer import combine, dispatch

__all__ = ["combine", "dispatch"]
