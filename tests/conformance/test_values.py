"""Results, for all axes, sizes and kinds of pytree."""

import collections

import numpy as np
import pytest

import jaxcoll

from . import catalog
from .cases import Call, Case, bit_patterns, check, numbers

Pair = collections.namedtuple("Pair", ["left", "right"])


def inputs(call, n, dtype):
    if call.reduces:
        return numbers(n, call.shape, dtype, limit=7)
    return bit_patterns(n, call.shape, dtype)


@pytest.mark.quick
def test_each_op(ranks):
    n = ranks.size
    calls = catalog.one_of_each(n) + catalog.awkward(n)
    check(ranks, (call.case(numbers(n, call.shape)) for call in calls))


@pytest.mark.parametrize("op", catalog.DENSE_OPS)
def test_all_axes_roots_scalars_and_empties(ranks, op):
    n = ranks.size
    check(ranks, (call.case(numbers(n, call.shape)) for call in catalog.variants(op, n)))


@pytest.mark.parametrize(
    ("dtype", "widths"),
    [
        pytest.param("uint8", (1, 17, 4099), marks=pytest.mark.quick, id="uint8"),
        pytest.param("float16", (3, 8, 1025), id="float16"),
        pytest.param("float32", (2, 4, 255), id="float32"),
    ],
)
def test_odd_sizes_and_alignments(ranks, dtype, widths):
    n = ranks.size
    calls = [call for width in widths for call in catalog.one_of_each(n, (width,))]
    for width in widths:
        calls += [
            Call("allgather", (5, width), axis=1, tiled=True),
            Call("alltoall", (3, n, 2, width), split_axis=1, concat_axis=3, tiled=True),
            Call("alltoall", (3, 2, n * width), split_axis=2, concat_axis=1, tiled=True),
            Call("reducescatter", (3, n * width), scatter_dimension=1, tiled=True),
            Call("scatter", (3, n * width), axis=1, tiled=True),
        ]
    check(ranks, (call.case(inputs(call, n, dtype)) for call in calls))


@pytest.mark.quick
@pytest.mark.parametrize("width", [2**16, 2**16 + 1])
def test_messages_of_megabytes(ranks, width):
    n = ranks.size
    calls = [
        *catalog.one_of_each(n, (width,)),
        Call("allgather", (width // 64, 65), axis=1, tiled=True),
        Call("alltoall", (33, n, 64, width // 1024), split_axis=1, concat_axis=2, tiled=True),
    ]
    check(ranks, (call.case(inputs(call, n, "float32")) for call in calls))


@pytest.mark.quick
def test_pytrees_of_mixed_shapes_and_dtypes(ranks):
    n = ranks.size

    def trees(call):
        def leaf(tail, dtype, seed):
            return numbers(n, (*call.shape, *tail), dtype, seed, limit=7)

        leaves = [
            leaf((3,), "uint8", 0),
            leaf((), "float32", 1),
            leaf((0,), "float32", 2),
            leaf((2, 5), "float16", 3),
            leaf((33,), "int32", 4),
        ]
        return [
            {"a": a, "b": [Pair(b, None), (c, d)], "c": e, "empty": {}}
            for a, b, c, d, e in zip(*leaves, strict=True)
        ]

    check(ranks, (call.case(trees(call)) for call in catalog.one_of_each(n, ())))


def test_pytree_of_many_leaves(ranks):
    n = ranks.size

    def trees(call):
        leaves = [numbers(n, (*call.shape, 1 + i % 5), seed=i) for i in range(130)]
        return [list(own) for own in zip(*leaves, strict=True)]

    ops = ("alltoall", "allreduce", "alltoallv")
    calls = {call.name: call for call in catalog.one_of_each(n, ()) if call.name in ops}
    check(ranks, (call.case(trees(call)) for call in calls.values()))


def test_pytree_without_leaves_comes_back(ranks):
    n = ranks.size
    empty = [{"a": None, "b": ()}] * n
    check(
        ranks,
        (
            Case(str(call), call.data, (empty, call.counts_by_rank(n)), empty)
            for call in catalog.one_of_each(n)
            if not call.counts
        ),
    )


def test_python_and_numpy_values_are_operands(ranks):
    n = ranks.size

    def constants(group, x):
        return (
            jaxcoll.allreduce(2, group),
            jaxcoll.allgather(1.5, group),
            jaxcoll.broadcast(np.arange(3, dtype=np.int8), group),
            jaxcoll.allreduce([x, True], group, op="max")[1],
        )

    expected = (np.int32(2 * n), np.full(n, 1.5, np.float32), np.arange(3, dtype=np.int8), np.True_)
    check(ranks, [Case("constants", constants, (numbers(n, ()),), [expected] * n)])


def test_operand_is_left_as_it_was(ranks):
    n = ranks.size

    def case(call):
        def function(group, x, counts):
            x = x + 1  # A buffer that XLA may reuse, unlike a parameter.
            return call.data(group, x, counts), x

        xs = numbers(n, call.shape)
        shifted = [x + 1 for x in xs]
        expected = list(zip(call.expect_data(shifted), shifted, strict=True))
        return Case(str(call), function, (xs, call.counts_by_rank(n)), expected)

    check(ranks, map(case, catalog.one_of_each(n)))
