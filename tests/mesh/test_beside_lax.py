"""Our ops equal lax's in types and gradients, and share programs with them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxcoll
from conformance import catalog
from conformance.cases import assert_same, numbers

from .programs import per_device

AXIS = "devices"


def only_on(rank, x, group):
    return jnp.where(lax.axis_index(group) == rank, x, 0)


def twins(n, g=AXIS):
    """For each op, ours and the same written with lax. Both take a float32[n, 2n]."""
    partial, perm = functools.partial, catalog.ring(n)[1:]

    def broadcast(x):
        return lax.psum(only_on(n - 1, x, g), g)

    return {
        "broadcast": (partial(jaxcoll.broadcast, group=g, root=n - 1), broadcast),
        "allgather": (
            lambda x: jaxcoll.allgather(x, g, axis=1, tiled=True),
            lambda x: lax.all_gather(x, g, axis=1, tiled=True),
        ),
        "alltoall": (
            lambda x: jaxcoll.alltoall(x, g, 1, 0, tiled=True),
            lambda x: lax.all_to_all(x, g, 1, 0, tiled=True),
        ),
        "alltoallv": (
            lambda x: jaxcoll.alltoallv(x, [1] * n, g, capacity=n)[0],
            lambda x: lax.all_to_all(x, g, 0, 0, tiled=True),
        ),
        "allgatherv": (
            lambda x: jaxcoll.allgatherv(x, 1, g, capacity=n)[0],
            lambda x: lax.all_gather(x[0], g),
        ),
        "sum": (lambda x: jaxcoll.allreduce(x, g), lambda x: lax.psum(x, g)),
        "mean": (lambda x: jaxcoll.allreduce(x, g, op="mean"), lambda x: lax.pmean(x, g)),
        "reduce": (lambda x: jaxcoll.reduce(x, g), lambda x: only_on(0, lax.psum(x, g), g)),
        "reducescatter": (lambda x: jaxcoll.reducescatter(x, g), lambda x: lax.psum_scatter(x, g)),
        "gather": (lambda x: jaxcoll.gather(x, g), lambda x: only_on(0, lax.all_gather(x, g), g)),
        "scatter": (
            lambda x: jaxcoll.scatter(x, g, root=n - 1),
            lambda x: broadcast(x)[lax.axis_index(g)],
        ),
        "permute": (lambda x: jaxcoll.permute(x, g, perm), lambda x: lax.ppermute(x, g, perm)),
        "barrier": (lambda x: jaxcoll.barrier(x, g), lambda x: x),
    }


def both_ways(run, pairs):
    ours, theirs = (run({name: pair[side] for name, pair in pairs.items()}) for side in (0, 1))
    assert_same(ours, jax.device_get(theirs), tolerance=1e-5)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("operand", [P(AXIS), P()], ids=["varying", "replicated"])
def test_gradients_around_shard_map_equal_those_with_lax(mesh, check_vma, operand):
    n = mesh.size
    x = np.concatenate(numbers(n if operand else 1, (n, 2 * n), limit=9))

    def run(ops):
        def value_and_grad(op):
            @jax.shard_map(mesh=mesh, in_specs=operand, out_specs=P(AXIS), check_vma=check_vma)
            def body(x):
                return op(x) ** 2 * (lax.axis_index(AXIS) + 1)

            return lambda x: jax.value_and_grad(lambda x: body(x).sum())(x)

        return jax.jit(lambda x: {name: value_and_grad(op)(x) for name, op in ops.items()})(x)

    both_ways(run, twins(n))


@pytest.mark.parametrize("check_vma", [True, False])
def test_gradients_within_shard_map_equal_those_with_lax(mesh, check_vma):
    n = mesh.size
    x = np.stack(numbers(n, (n, 2 * n), limit=9))

    def run(ops):
        def gradients(x):
            return {
                name: jax.grad(lambda x, op=op: (op(x) ** 2).sum())(x) for name, op in ops.items()
            }

        return per_device(gradients, mesh, check_vma)(x)

    both_ways(run, twins(n))


@pytest.mark.devices(4)
def test_operand_that_varies_over_only_one_axis_of_the_group(mesh):
    mesh, both = Mesh(mesh.devices.reshape(2, 2), ("a", "b")), ("b", "a")
    x = np.concatenate(numbers(2, (4, 8), limit=9))
    pairs = {
        name: (ours, lambda x, op=theirs: op(lax.pcast(x, "b", to="varying")))  # lax demands it.
        for name, (ours, theirs) in twins(4, both).items()
    }
    del pairs["permute"]  # lax.ppermute numbers the ranks in the mesh's order of axes.

    def run(ops):
        def loss(x, op):
            def body(x):
                return op(x) ** 2 * (lax.axis_index(both) + 1)

            return jax.shard_map(body, mesh=mesh, in_specs=P("a"), out_specs=P(both))(x).sum()

        return jax.jit(lambda x: {name: jax.grad(loss)(x, op) for name, op in ops.items()})(x)

    both_ways(run, pairs)


def test_results_vary_over_the_axes_that_those_of_lax_do(mesh):
    n, varying = mesh.size, {}

    def body(x):
        for name, ops in twins(n).items():
            varying[name] = [jax.typeof(op(x)).mat.varying for op in ops]

    per_device(body, mesh).trace(np.zeros((n, n, 2 * n), np.float32))
    assert {name: ours for name, (ours, _) in varying.items()} == {
        name: theirs for name, (_, theirs) in varying.items()
    }
    assert not varying["broadcast"][0] and varying["allgather"][0] == {AXIS}


@pytest.mark.parametrize("check_vma", [True, False])
def test_replicated_results_and_their_gradients(mesh, check_vma):
    n = mesh.size
    x = np.concatenate(numbers(n, (n, 2 * n), limit=9))
    pairs = {name: twins(n)[name] for name in ("broadcast", "sum", "mean")}
    pairs["allgather"] = tuple(
        functools.partial(op, axis=1, to="invarying", **{key: AXIS})
        for op, key in [(jaxcoll.allgather, "group"), (lax.all_gather, "axis_name")]
    )

    def run(ops):
        def loss(x, op):
            body = jax.shard_map(
                op, mesh=mesh, in_specs=P(AXIS), out_specs=P(), check_vma=check_vma
            )
            return (body(x) ** 2).sum()

        return jax.jit(lambda x: {k: jax.value_and_grad(loss)(x, op) for k, op in ops.items()})(x)

    both_ways(run, pairs)


def test_allgather_to_reduced(mesh):
    n = mesh.size
    mesh = Mesh(mesh.devices, (AXIS,), axis_types=(jax.sharding.AxisType.Explicit,))
    x = np.stack(numbers(n, (3,), limit=9))

    def run(ops):
        def gradient(x):
            def loss(x):
                y = ops["allgather"](x, AXIS, to="reduced")
                assert jax.typeof(y).mat.reduced == {AXIS}
                return (lax.pcast(y, AXIS, to="varying") ** 2).sum() * (lax.axis_index(AXIS) + 1)

            return jax.value_and_grad(loss)(x)

        placed = jax.device_put(x, jax.NamedSharding(mesh, P(AXIS)))
        return per_device(gradient, mesh)(placed)

    both_ways(run, {"allgather": (jaxcoll.allgather, lax.all_gather)})


def test_loop_that_mixes_ours_and_lax_in_series_and_side_by_side(mesh):
    n = mesh.size

    def step(x, _):
        ours = jaxcoll.alltoall(x, AXIS, 0, 0) + jaxcoll.allreduce(x, AXIS, op="max")
        theirs = lax.ppermute(x, AXIS, catalog.ring(n)) + lax.psum(x, AXIS)
        mixed = jaxcoll.broadcast(lax.all_to_all(ours, AXIS, 0, 0) + theirs, AXIS)
        return (x + ours + theirs + mixed) % 1009, None

    x = np.stack(numbers(n, (n, 5), np.int32))
    result = per_device(lambda x: lax.scan(step, x, length=20)[0], mesh)(x)
    for _ in range(20):
        ours, theirs = x.swapaxes(0, 1) + x.max(0), np.roll(x, 1, 0) + x.sum(0, np.int32)
        x = (x + ours + theirs + (ours.swapaxes(0, 1) + theirs)[0]) % 1009
    assert_same(result, x)
