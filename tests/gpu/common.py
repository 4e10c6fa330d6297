import contextlib

import jax
from jax import P

import jaxcoll

AXIS = "devices"


@contextlib.contextmanager
def configured(**settings):
    previous = jaxcoll.configure(**settings)
    try:
        yield
    finally:
        jaxcoll.configure(**previous)


def sharded(function, mesh):
    """`function` sees one rank's part of arrays whose first axis is the rank."""

    def body(*blocks):
        return jax.tree.map(lambda y: y[None], function(*(block[0] for block in blocks)))

    return jax.jit(
        jax.shard_map(body, mesh=mesh, in_specs=P(AXIS), out_specs=P(AXIS), check_vma=False)
    )
