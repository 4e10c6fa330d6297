"""The calls that the tests are made of, for a group of `n` ranks."""

import numpy as np

from .cases import MODES, Call

DENSE_OPS = (
    "broadcast",
    "allgather",
    "alltoall",
    "allreduce",
    "reduce",
    "reducescatter",
    "gather",
    "scatter",
    "permute",
    "barrier",
)
OPS = (*DENSE_OPS, "alltoallv", "allgatherv")
REDUCTIONS = ("sum", "mean", "prod", "min", "max")


def ring(n, step=1):
    return [(rank, (rank + step) % n) for rank in range(n)]


def uneven_counts(n, seed=0):
    """0 to 2 rows for each pair, so that `2 * n` rows are enough at both ends."""
    counts = np.random.default_rng(seed).integers(0, 3, (n, n))
    counts[-1, 0], counts[0, -1] = 2, 1
    return counts


def one_of_each(n, row=(3,), seed=0):
    """A call of each op, and of each overflow mode. `row` is the end of x's shape."""
    sends = {"send_counts": uneven_counts(n, seed)}
    count = {"count": (np.arange(n) + seed + 2) % 3}
    return [
        Call("broadcast", (2, *row), root=n - 1),
        Call("allgather", (2, *row)),
        Call("alltoall", (n, *row), split_axis=0, concat_axis=0),
        Call("allreduce", (2, *row)),
        Call("reduce", (2, *row), root=n // 2),
        Call("reducescatter", (n, *row)),
        Call("gather", (2, *row), root=n - 1),
        Call("scatter", (n, *row), root=n // 2),
        Call("permute", (2, *row), perm=ring(n)),
        Call("barrier", (2, *row)),
        *(Call("alltoallv", (2 * n, *row), sends, capacity=2 * n, on_overflow=m) for m in MODES),
        *(Call("allgatherv", (2, *row), count, capacity=2 * n, on_overflow=m) for m in MODES),
    ]


def awkward(n):
    """Calls whose derivatives and batching are easy to get wrong."""
    counts = uneven_counts(n)
    gaps = {"send_counts": counts, "recv_offsets": np.tile(3 * np.arange(n) + 1, (n, 1))}
    too_many = {"send_counts": 2 * counts - 1}
    drop = {"on_overflow": "drop"}
    return [
        Call("broadcast", ()),
        Call("allgather", (2, 3), axis=-1, tiled=True),
        Call("allgather", (2, 3), axis=1),
        Call("alltoall", (n, 2, 3), split_axis=0, concat_axis=2),
        Call("alltoall", (2, 3, n), split_axis=-1, concat_axis=0),
        Call("alltoall", (3, 2 * n), split_axis=1, concat_axis=0, tiled=True),
        Call("allreduce", (3,), op="mean"),
        Call("reduce", (3,), root=n - 1, op="mean"),
        Call("reducescatter", (3, 2 * n), scatter_dimension=1, tiled=True, op="mean"),
        Call("gather", (2, 3), root=n // 2, axis=1, tiled=True),
        Call("scatter", (3, 2 * n), root=n - 1, axis=-1, tiled=True),
        Call("permute", (3,), perm=[(0, n - 1)]),
        Call("alltoallv", (2 * n, 2), gaps, capacity=3 * n + 1, fill_value=7, **drop),
        Call("alltoallv", (n + 1,), too_many, capacity=n, fill_value=-1, **drop),
        Call("allgatherv", (3, 2), {"count": 4 - np.arange(n)}, capacity=5, fill_value=2, **drop),
    ]


def _with_size(shape, axis, size):
    shape = list(shape)
    shape[axis] = size
    return shape


def _joins():
    yield (), {"axis": 0}
    yield (0, 4), {"axis": 0}
    yield (3, 0), {"axis": 1, "tiled": True}
    yield (1,), {"tiled": True}
    for axis in (0, 1, 2, 3, -1, -4):
        yield (2, 3, 5), {"axis": axis}
    for axis in (0, 1, 2, -1, -3):
        yield (2, 3, 5), {"axis": axis, "tiled": True}


def _cuts(n):
    yield (n,), 0, False
    yield (n, 0), 0, False
    yield (0, 3), 0, True
    for axis in (0, 1, 2, -1, -3):
        yield _with_size((2, 3, 5), axis, n), axis, False
        yield _with_size((2, 3, 5), axis, 3 * n), axis, True


def variants(op, n):
    """A dense op on every axis, with every root, and on scalars and empty arrays."""
    shapes = [(), (1,), (0,), (0, 4), (2, 3, 5)]
    if op in ("broadcast", "reduce"):
        yield from (Call(op, shape) for shape in shapes)
        yield from (Call(op, (7,), root=root) for root in range(n))
    elif op in ("allreduce", "barrier"):
        yield from (Call(op, shape) for shape in shapes)
    elif op == "permute":
        yield from (Call(op, shape, perm=ring(n)) for shape in shapes)
        mirror = [(rank, n - 1 - rank) for rank in range(n)]
        for perm in ([], ring(n, 0), ring(n, -1), ring(n)[:-1], mirror, [(n - 1, 0)]):
            yield Call(op, (7,), perm=perm)
    elif op == "allgather":
        yield from (Call(op, shape, **options) for shape, options in _joins())
    elif op == "gather":
        for i, (shape, options) in enumerate(_joins()):
            yield Call(op, shape, root=i % n, **options)
    elif op == "scatter":
        for i, (shape, axis, tiled) in enumerate(_cuts(n)):
            yield Call(op, shape, root=i % n, axis=axis, tiled=tiled)
    elif op == "reducescatter":
        for shape, axis, tiled in _cuts(n):
            yield Call(op, shape, scatter_dimension=axis, tiled=tiled)
    else:
        for shape, axis, tiled in _cuts(n):
            for concat_axis in range(len(shape)) if axis >= 0 else (-1, -2):
                yield Call(op, shape, split_axis=axis, concat_axis=concat_axis, tiled=tiled)
