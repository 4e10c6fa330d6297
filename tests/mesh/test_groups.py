"""Which devices form a group, and in which order."""

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcoll
from conformance import catalog
from conformance.cases import assert_same, numbers

from .programs import per_device, stacked


def check_every_op(mesh, group, members, **options):
    """`members` lists each group's ranks, as flat positions in the mesh."""
    n = len(members[0])
    calls = catalog.one_of_each(n)
    ranks = {position: rank for own in members for rank, position in enumerate(own)}
    operands, counts, expected = [], [], {}
    for call in calls:
        xs = numbers(mesh.size, call.shape)
        results = {}
        for own in members:
            results.update(zip(own, call.expect([xs[position] for position in own]), strict=True))
        expected[str(call)] = stacked(results[position] for position in range(mesh.size))
        operands.append(np.stack(xs))
        counts.append(stacked(call.counts_by_rank(n)[ranks[p]] for p in range(mesh.size)))

    def program(operands, counts):
        return {
            str(call): call(group, x, {**own, **options})
            for call, x, own in zip(calls, operands, counts, strict=True)
        }

    assert_same(per_device(program, mesh)(operands, counts), expected)


def grid(mesh, *shape, order=slice(None)):
    return Mesh(mesh.devices[order].reshape(shape), tuple("abc"[: len(shape)]))


@pytest.mark.parametrize(
    "size", [pytest.param(size, marks=pytest.mark.devices(size)) for size in (1, 2, 3, 7, 16)]
)
def test_group_of_any_size(mesh, size):
    check_every_op(mesh, "devices", [range(size)])


@pytest.mark.devices(4)
@pytest.mark.parametrize(
    ("group", "members"),
    [
        pytest.param("a", [[0, 2], [1, 3]], marks=pytest.mark.quick, id="a"),
        pytest.param("b", [[0, 1], [2, 3]], id="b"),
        pytest.param(("b", "a"), [[0, 2, 1, 3]], id="b,a"),
    ],
)
def test_axes_of_a_mesh_with_permuted_devices(mesh, group, members):
    check_every_op(grid(mesh, 2, 2, order=[2, 0, 3, 1]), group, members)


@pytest.mark.devices(12)
def test_tuple_of_axes_that_leaves_one_out(mesh):
    members = [[0, 6, 1, 7, 2, 8], [3, 9, 4, 10, 5, 11]]
    check_every_op(grid(mesh, 2, 2, 3, order=slice(None, None, -1)), ("c", "a"), members)


@pytest.mark.devices(4)
@pytest.mark.parametrize("subgroups", [[[3, 0], [1, 2]], [[0], [2], [1], [3]]], ids=str)
def test_axis_index_groups(mesh, subgroups):
    check_every_op(mesh, "devices", subgroups, axis_index_groups=subgroups)


@pytest.mark.devices(12)
def test_axis_index_groups_on_one_of_two_axes(mesh):
    members = [[8, 0, 4], [2, 10, 6], [9, 1, 5], [3, 11, 7]]
    check_every_op(grid(mesh, 6, 2), "a", members, axis_index_groups=[[4, 0, 2], [1, 5, 3]])


@pytest.mark.devices(4)
@pytest.mark.parametrize("others", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_shard_map_over_only_some_axes(mesh, others):
    mesh = Mesh(mesh.devices.reshape(2, 2), ("a", "b"), axis_types=(others, others))
    x = np.arange(4 * 6, dtype=np.float32).reshape(4, 6)

    @jax.shard_map(in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
    def body(x):
        rows, _ = jaxcoll.alltoallv(x, [1, 1], "a", capacity=2)
        return jaxcoll.alltoall(x, "a", 0, 0, tiled=True), rows, x + jaxcoll.allreduce(x, "a")

    with jax.set_mesh(mesh):
        placed = jax.device_put(x, NamedSharding(mesh, P("a", "b")))
        results = jax.jit(body)(placed)
        gradient = jax.jit(jax.grad(lambda x: (body(x)[0] ** 2).sum()))(placed)
    swapped = x[[0, 2, 1, 3]]
    assert_same(results, (swapped, swapped, x + np.tile(x[:2] + x[2:], (2, 1))))
    assert_same(gradient, 2 * x)


@pytest.mark.devices(4)
def test_nested_shard_maps_reach_both_axes(mesh):
    mesh = grid(mesh, 2, 2)

    @jax.shard_map(in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
    @jax.shard_map(in_specs=P(None, "b"), out_specs=P(None, "b"), axis_names={"b"})
    def body(x):
        return tuple(x + jaxcoll.allreduce(x, group) for group in ("a", "b", ("a", "b")))

    x = np.array([[1, 10], [100, 1000]], np.float32)
    with jax.set_mesh(mesh):
        results = jax.jit(body)(x)
    assert_same(results, (x + x.sum(0), x + x.sum(1, keepdims=True), x + x.sum()))


@pytest.mark.devices(4)
def test_same_program_on_other_devices(mesh):
    def body(x):
        return jaxcoll.broadcast(x, "a", root=1)

    for order in ([0, 1], [1, 0], [3, 2], [1, 2]):
        result = per_device(body, grid(mesh, 2, order=order))(np.float32([order[0], 7 + order[1]]))
        assert result.tolist() == [7 + order[1]] * 2


def test_shard_map_without_jit(mesh):
    @jax.shard_map(mesh=mesh, in_specs=P("devices"), out_specs=P("devices"))
    def body(x):
        return jaxcoll.allgather(x, "devices", tiled=True) + lax.axis_index("devices")

    x = np.arange(mesh.size, dtype=np.int32)
    placed = jax.device_put(x, NamedSharding(mesh, P("devices")))
    assert_same(body(placed), (x + x[:, None]).ravel())
