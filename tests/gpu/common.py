import jax
from jax import P

AXIS = "devices"


def sharded(function, mesh):
    """`function` sees one rank's part of arrays whose first axis is the rank."""

    def body(*blocks):
        return jax.tree.map(lambda y: y[None], function(*(block[0] for block in blocks)))

    return jax.jit(
        jax.shard_map(body, mesh=mesh, in_specs=P(AXIS), out_specs=P(AXIS), check_vma=False)
    )
