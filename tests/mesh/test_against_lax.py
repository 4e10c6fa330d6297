"""Seeded programs on meshes with axes that `shard_map` leaves alone, with `lax` and with jaxcoll.

They must agree in their values and shardings, and ours must need no more memory or gathers.
"""

import functools
import math
import os
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jaxcoll
from jaxcoll._jax import versions

pytestmark = pytest.mark.devices(4)

RUNS = int(os.environ.get("RUNS", "40"))
SHAPE = (8, 16, 32)  # Of what a rank sees.
# For index arrays, positions and alignment.
SLACK_BYTES = 1024


def draw_op(rng, n):
    """Its name, and the op from each library."""
    a, b = rng.randrange(3), rng.randrange(3)
    ring = [(i, (i + 1) % n) for i in range(n)]
    to = rng.choice(["varying", "invarying"])
    choices = {
        "sum": (lax.psum, jaxcoll.allreduce, {}),
        "mean": (lax.pmean, lambda x, g: jaxcoll.allreduce(x, g, op="mean"), {}),
        "permute": (lax.ppermute, jaxcoll.permute, {"perm": ring}),
        "stack": (lax.all_gather, jaxcoll.allgather, {"axis": a, "to": to}),
        "gather": (lax.all_gather, jaxcoll.allgather, {"axis": a, "tiled": True}),
        "scatter": (
            lax.psum_scatter,
            jaxcoll.reducescatter,
            {"scatter_dimension": a, "tiled": True},
        ),
        "swap": (
            lax.all_to_all,
            jaxcoll.alltoall,
            {"split_axis": a, "concat_axis": b, "tiled": True},
        ),
    }
    name = rng.choice(sorted(choices))
    *ops, options = choices[name]
    cut = {"gather": {a}, "scatter": {a}, "swap": {a, b}}.get(name, set())
    return f"{name} {options}", [lambda x, op=op: op(x, "own", **options) for op in ops], cut


TRANSFORMS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "grad": lambda f: jax.grad(lambda x: jnp.square(f(x)).sum()),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (2 * x,))[1],
    "checkpoint": lambda f: jax.grad(jax.checkpoint(lambda x: jnp.square(f(x)).sum())),
    "scan": lambda f: lambda x: lax.map(f, jnp.stack([x, -x]))[1],
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, -x])),
}


class Program:
    """It runs only once its value is asked for."""

    def __init__(self, function, x):
        self.x, self.compiled = x, jax.jit(function).lower(x).compile()
        self.gathers = len(re.findall(r" all-gather(?:-start)?\(", self.compiled.as_text()))
        self.temporary_bytes = self.compiled.memory_analysis().temp_size_in_bytes

    @functools.cached_property
    def value(self):
        return self.compiled(self.x)


def grid(mesh, kind, shape=(2, 2), names=("own", "other")):
    return jax.sharding.Mesh(mesh.devices.reshape(shape), names, axis_types=(kind,) * len(shape))


def operand(shape, spec):
    return jax.device_put(np.arange(math.prod(shape), dtype=np.float32).reshape(shape) % 61, spec)


def over_own(function):
    def body(x):
        y = function(x[0])
        return (
            y[None]
            if "own" in jax.typeof(y).mat.varying
            else lax.pcast(y, "own", to="varying")[None]
        )

    return jax.shard_map(body, in_specs=P("own"), out_specs=P("own"), axis_names={"own"})


@pytest.mark.parametrize("seed", range(RUNS))
def test_a_random_program_loses_nothing(mesh, seed):
    rng = random.Random(seed)
    kind = rng.choice([AxisType.Auto, AxisType.Explicit])
    shape, names = rng.choice(
        [((2, 2), ("own", "other")), ((2, 2), ("other", "own")), ((4, 1), ("own", "other"))]
    )
    n = shape[names.index("own")]
    label, ops, cut = draw_op(rng, n)
    transform = rng.choice(sorted(TRANSFORMS))
    backward = transform in ("grad", "checkpoint")
    sharded = rng.choice([axis for axis in range(3) if axis not in cut])
    spec = P("own", *["other" if axis == sharded else None for axis in range(3)])
    print(kind, shape, names, label, transform, spec)

    # What lax itself gets wrong or refuses along explicit axes.
    sums = label.startswith("scatter") or (label.startswith("gather") and backward)
    if label.startswith("stack") or (sums and not versions.at_least(0, 12)):
        kind = AxisType.Auto

    with_lax, with_jaxcoll = map(TRANSFORMS[transform], ops)
    with jax.set_mesh(grid(mesh, kind, shape, names)):
        x = operand((n, *SHAPE), spec)
        theirs, mine = Program(over_own(with_lax), x), Program(over_own(with_jaxcoll), x)
        value = mine.value
    # Where one GPU stands for several, lax's permute in a scan sometimes hangs.
    cpus = jax.sharding.Mesh(jax.devices("cpu")[:4], "cpus")
    with jax.set_mesh(grid(cpus, kind, shape, names)):
        expected = jax.jit(over_own(with_lax))(operand((n, *SHAPE), spec))
    np.testing.assert_allclose(value, expected, rtol=1e-6)
    assert value.sharding.is_equivalent_to(theirs.compiled.output_shardings, value.ndim)
    assert mine.gathers <= theirs.gathers
    # A mean scales its terms first, so that it cannot overflow.
    scaled = 2 * x.addressable_data(0).nbytes * label.startswith("mean")
    # On GPUs, XLA's own sum is made in place.
    in_place = label.startswith("sum") and jax.default_backend() == "gpu"
    copy = x.addressable_data(0).nbytes * in_place * (2 if transform == "vmap" else 1)
    assert mine.temporary_bytes <= theirs.temporary_bytes + scaled + copy + SLACK_BYTES


def through_experts(x):
    ids = (jnp.arange(len(x))[:, None] + jnp.arange(2) + lax.axis_index("own")) % 4
    tokens, route = jaxcoll.moe.dispatch(x, ids, "own", num_experts=4)
    return jaxcoll.moe.combine(2 * tokens, route, jnp.full(ids.shape, 0.25))


def ragged(x):
    sizes, rank = jnp.full(2, 3), lax.axis_index("own")
    indices = jnp.arange(2), sizes, jnp.full(2, 3 * rank), sizes
    return jaxcoll.ragged_all_to_all(x, -x, *indices, axis_name="own")


OTHER_OPS = {
    "broadcast": lambda x: jaxcoll.broadcast(x, "own", root=1),
    "traced root": lambda x: jaxcoll.broadcast(x, "own", root=lax.axis_index("own") * 0 + 1),
    "reduce": lambda x: jaxcoll.reduce(x, "own", root=1),
    "stack": lambda x: jaxcoll.allgather(x, "own", axis=1, to="invarying"),
    "gather": lambda x: jaxcoll.gather(x, "own", axis=-1),
    "scatter": lambda x: jaxcoll.scatter(x[:2], "own"),
    "barrier": lambda x: jaxcoll.barrier(x, "own"),
    "tree": lambda x: sum(jaxcoll.allreduce([x, x[:, :, :1], x.astype(jnp.int4)], "own")[:2]),
    "alltoallv": lambda x: jaxcoll.alltoallv(x, [1, 4], "own", capacity=9, fill_value=-1)[0],
    "allgatherv": lambda x: jaxcoll.allgatherv(x, 3, "own", capacity=7)[0],
    "invariant": lambda x: jaxcoll.allgatherv(x, 3, "own", capacity=7, to="invarying")[0],
    "ragged": ragged,
    "moe": through_experts,
}


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("op", OTHER_OPS)
def test_ops_that_lax_lacks_keep_the_sharding_too(mesh, kind, op):
    def both(x):
        y, pull = jax.vjp(OTHER_OPS[op], x)
        return y, pull(y)[0]

    with jax.set_mesh(grid(mesh, kind)):
        # With explicit axes, JAX itself gathers at the edges of such a shard_map.
        edges = Program(over_own(jnp.sin), operand((2, *SHAPE), P("own", None, "other"))).gathers
        for part in (0, 1):
            function = over_own(lambda x, part=part: both(x)[part])
            whole = Program(function, operand((2, *SHAPE), P("own")))
            shards = Program(function, operand((2, *SHAPE), P("own", None, "other")))
            np.testing.assert_array_equal(shards.value, whole.value)
            assert shards.gathers <= edges
            assert shards.value.addressable_data(0).size * 4 == shards.value.size


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("tiled", [False, True])
def test_an_axis_that_is_cut_may_be_sharded_too(mesh, kind, tiled):
    def swap(x):
        return jaxcoll.alltoall(x, "own", 0, 1, tiled=tiled)

    with jax.set_mesh(grid(mesh, kind)):
        x = operand((2, 8 if tiled else 2, 4), P("own", "other"))
        for function in (swap, TRANSFORMS["grad"](swap)):
            expected = Program(over_own(function), jax.device_put(x, P("own"))).value
            np.testing.assert_array_equal(Program(over_own(function), x).value, expected)


@pytest.mark.parametrize("batched_counts", [False, True])
def test_vmap_leaves_a_sharded_batch_sharded(mesh, batched_counts):
    def body(x, counts):
        return jaxcoll.alltoallv(jaxcoll.allreduce(x, "own"), counts, "own", capacity=6)[0]

    function = jax.shard_map(body, in_specs=(P("own"), P()), out_specs=P("own"))
    counts = np.array([[1, 2], [3, 0], [0, 1], [2, 2]], np.int32)
    with jax.set_mesh(grid(mesh, AxisType.Explicit)):
        x = operand((4, 8, 3), P("other", "own"))
        given = jax.device_put(counts, P("other")) if batched_counts else counts[0]
        axes = (0, 0 if batched_counts else None)
        outcome = Program(lambda x: jax.vmap(function, axes)(x, given), x)
        edges = Program(jax.vmap(jax.shard_map(jnp.sin, in_specs=P("own"), out_specs=P("own"))), x)
        rows = [jax.device_put(one, P("own")) for one in np.asarray(x)]
        expected = [jax.jit(function)(y, counts[i * batched_counts]) for i, y in enumerate(rows)]
    np.testing.assert_array_equal(outcome.value, np.stack(expected))
    assert outcome.value.sharding.spec[0] == "other"
    assert outcome.gathers <= edges.gathers


def test_a_sum_over_one_of_two_unreduced_axes(mesh):
    def program(psum):
        def function(a, b):
            terms = jnp.einsum("ij,jk->ik", a, b, out_sharding=P(unreduced={"own", "other"}))
            out = P(unreduced={"other"})
            half = jax.shard_map(lambda x: psum(x, "own"), out_specs=out)(terms)
            return jax.reshard(half, P())

        return jax.jit(function)

    with jax.set_mesh(grid(mesh, AxisType.Explicit)):
        a, b = operand((3, 8), P(None, ("own", "other"))), operand((8, 5), P(("own", "other")))
        np.testing.assert_array_equal(
            program(jaxcoll.allreduce)(a, b), np.dot(*jax.device_get((a, b)))
        )
        with pytest.raises(jaxcoll.UsageError, match="unreduced, with a sum pending"):
            program(lambda x, axis: jaxcoll.allreduce(x, axis, op="max"))(a, b)


def with_terms(mesh, op):
    """Applies `op` to the terms of a sum over the other axis, each of which is 1."""

    def body(x):
        return lax.psum(op(lax.pcast(x, "other", to="unreduced")), "other")

    with jax.set_mesh(grid(mesh, AxisType.Explicit)):
        x = jax.device_put(np.ones((4, 2), np.float32), P("own", "other"))
        return jax.jit(jax.shard_map(body, in_specs=P("own", "other"), out_specs=P("own")))(x)


def into(x, output):
    ones = jnp.ones(2, int)
    indices = 0 * ones, ones, ones * lax.axis_index("own"), ones
    return jaxcoll.ragged_all_to_all(x, output, *indices, axis_name="own")


def test_terms_of_a_sum_move_as_counted_rows(mesh):
    moved = with_terms(mesh, lambda x: jaxcoll.alltoallv(x, [1, 1], "own", capacity=3)[0])
    np.testing.assert_array_equal(moved.ravel(), [2, 2, 0] * 2)
    np.testing.assert_array_equal(with_terms(mesh, lambda x: into(x, x)).ravel(), [2] * 4)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: jaxcoll.alltoallv(x, [1, 1], "own", capacity=3, fill_value=-1)[0],
        lambda x: jaxcoll.allgatherv(x, 1, "own", capacity=3, fill_value=jnp.ones(()) * 2)[0],
        lambda x: jaxcoll.allgatherv(x, lax.axis_index("other"), "own", capacity=3)[0],
        lambda x: into(x, jnp.ones((3, 1))),
    ],
)
def test_what_would_change_a_pending_sum_is_refused(mesh, op):
    with pytest.raises(jaxcoll.UsageError, match=r"unreduced over \['other'\].*Complete it"):
        with_terms(mesh, op)
