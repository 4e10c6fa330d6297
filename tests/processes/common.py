"""Helpers that run in a rank."""

import jax
from jax import lax

import jaxcoll

WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda x: lax.cond(x < 1e9, f, lambda x: f(-x), x),
}


def error_of(function, *arguments, **options):
    """The typed error that the call gives, or None."""
    try:
        with jaxcoll.typed_errors():
            jax.block_until_ready(function(*arguments, **options))
    except jaxcoll.CollectiveError as error:
        return error
    return None


def assert_errors(errors, kind, *parts):
    __tracebackhide__ = True
    for error in errors:
        assert type(error) is kind, errors
        for part in parts:
            assert part in str(error)
