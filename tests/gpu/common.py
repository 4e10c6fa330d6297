import time

import jax
import jax.numpy as jnp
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


def dawdle(x, steps):
    """`x`, after a loop that keeps the device's thread busy. A callback would make calls wait."""
    return x + (jax.lax.fori_loop(0, steps, lambda _, a: jnp.sin(a), x.ravel()[0]) > 1e30)


_times = []  # Of all calls so far, since the GPU may be busy throughout one.


def steps_a_second():
    """At best, so that a rank is no less late than it should be."""
    loop = jax.jit(dawdle)
    for _ in range(20):
        start = time.monotonic()
        loop(X, 200).block_until_ready()
        _times.append(time.monotonic() - start)
    return 200 / min(_times)


def late_by(seconds):
    """For `dawdle`: rank 2 is about that late."""
    return (RANK_2 * seconds * steps_a_second()).astype(np.int32)


def settle(run, *arguments):
    """Ranks run ahead of each other from a program's third run."""
    for _ in range(2):
        jax.block_until_ready(run(*arguments))
