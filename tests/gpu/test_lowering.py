"""What is decided when a program is lowered for CUDA, which needs no GPU."""

import re

import jax
import numpy as np
import pytest
from jax import P, lax

import jaxcoll


def gathered(x):
    return x + jaxcoll.allgather(x, "a").sum(0)


def routed(x, group, on_overflow="raise"):
    counts = x[: lax.axis_size(group), 0].astype(np.int32)
    return jaxcoll.alltoallv(x, counts, group, capacity=len(x), on_overflow=on_overflow)[0]


@pytest.mark.parametrize(
    ("function", "uniform"),
    [
        (gathered, True),
        (lambda x: lax.fori_loop(0, 3, lambda _, x: gathered(x), x), True),
        (lambda x: gathered(lax.cond(x[0, 0] > 0, lambda: x, lambda: -x)), True),
        (lambda x: gathered(routed(x, ("a", "b"))), True),
        (lambda x: gathered(routed(x, "b", "drop")), True),
        (lambda x: gathered(routed(x, "b")), False),
        (lambda x: gathered(lax.cond(x[0, 0] > 0, jax.jit(gathered), lambda x: x, x)), False),
        (lambda x: lax.while_loop(lambda x: x[0, 0] < 9, gathered, x), False),
    ],
)
def test_ranks_may_run_ahead_only_if_they_cannot_part_ways(function, uniform):
    mesh = jax.sharding.AbstractMesh((2, 2), ("a", "b"))
    spec = P(("a", "b"))
    program = jax.jit(jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec))
    x = jax.ShapeDtypeStruct((16, 2), np.float32, sharding=jax.NamedSharding(mesh, spec))
    text = program.trace(x).lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r"uniform = (\d)", text)) == {str(int(uniform))}
