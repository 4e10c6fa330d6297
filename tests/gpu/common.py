import jax
import numpy as np
from jax import P

import jaxcoll

AXIS = "devices"
X = np.arange(4 * 4 * 6, dtype=np.float32).reshape(4, 4, 6)
RANK_2 = np.arange(4) == 2


def exchanges(x, times=7):
    for _ in range(times):
        x = jaxcoll.alltoall(x, AXIS, 0, 0)
    return x


def sharded(function, mesh):
    """`function` sees one rank's part of arrays whose first axis is the rank."""

    def body(*blocks):
        return jax.tree.map(lambda y: y[None], function(*(block[0] for block in blocks)))

    return jax.jit(
        jax.shard_map(body, mesh=mesh, in_specs=P(AXIS), out_specs=P(AXIS), check_vma=False)
    )


def settle(run, *arguments):
    """Ranks run ahead of each other from a program's third run."""
    for _ in range(2):
        jax.block_until_ready(run(*arguments))
