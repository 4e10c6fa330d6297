"""What each collective means, in NumPy.

A function takes one array for each rank, and returns one result for each rank. Counts and offsets
have one entry for each rank too. All other arguments are those of the jaxcoll function.
"""

import functools

import numpy as np

_COMBINE = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def _join(pieces, axis, tiled):
    return np.concatenate(pieces, axis) if tiled else np.stack(pieces, axis)


def _cut(x, n, axis, tiled):
    pieces = np.split(x, n, axis)
    return pieces if tiled else [piece.squeeze(axis) for piece in pieces]


def _only_on(root, results):
    return [y if rank == root else np.zeros_like(y) for rank, y in enumerate(results)]


def broadcast(xs, root=0):
    return [xs[root]] * len(xs)


def allgather(xs, axis=0, tiled=False):
    return [_join(xs, axis, tiled)] * len(xs)


def gather(xs, root=0, axis=0, tiled=False):
    return _only_on(root, allgather(xs, axis, tiled))


def scatter(xs, root=0, axis=0, tiled=False):
    return _cut(xs[root], len(xs), axis, tiled)


def alltoall(xs, split_axis, concat_axis, tiled=False):
    sent = [_cut(x, len(xs), split_axis, tiled) for x in xs]
    return [_join(received, concat_axis, tiled) for received in zip(*sent, strict=True)]


def allreduce(xs, op="sum"):
    dtype = xs[0].dtype
    if op == "mean" and not ("float" in dtype.name or dtype.kind == "c"):
        dtype = np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)
    elif op in ("sum", "prod") and dtype == np.bool_:
        dtype = np.dtype(np.int32)
    # Floats are rounded once. Integers wrap around, which gives the same in any order.
    wide = np.float64 if "float" in dtype.name else np.int64 if dtype.kind == "V" else dtype
    total = functools.reduce(_COMBINE[op], [x.astype(wide) for x in xs])
    return [np.asarray(total / len(xs) if op == "mean" else total).astype(dtype)] * len(xs)


def reduce(xs, root=0, op="sum"):
    return _only_on(root, allreduce(xs, op))


def reducescatter(xs, scatter_dimension=0, tiled=False, op="sum"):
    return _cut(allreduce(xs, op)[0], len(xs), scatter_dimension, tiled)


def permute(xs, perm):
    sources = {destination: source for source, destination in perm}
    return [xs[sources[r]] if r in sources else np.zeros_like(x) for r, x in enumerate(xs)]


def barrier(xs):
    return list(xs)


def _receive(runs, capacity, offsets, fill_value):
    """One rank's `(rows, counts)`, given the run of rows that each source offers it."""
    rows = np.full((capacity, *runs[0].shape[1:]), fill_value, runs[0].dtype)
    counts = np.zeros(len(runs), np.int32)
    limits = [capacity] * len(runs) if offsets is None else [*offsets[1:], capacity]
    end = 0
    for source, run in enumerate(runs):
        start = end if offsets is None else offsets[source]
        kept = run[: max(0, min(limits[source], capacity) - start)]
        end = start + len(kept)
        rows[start:end] = kept
        counts[source] = len(kept)
    return rows, counts


def alltoallv(xs, send_counts, capacity, recv_offsets=None, fill_value=0):
    """As with `on_overflow="drop"`, which equals "raise" wherever that does not raise."""
    sent = [
        np.split(x, np.cumsum(np.maximum(counts, 0), dtype=np.int64))[:-1]
        for x, counts in zip(xs, send_counts, strict=True)
    ]
    return [
        _receive(runs, capacity, None if recv_offsets is None else recv_offsets[rank], fill_value)
        for rank, runs in enumerate(zip(*sent, strict=True))
    ]


def allgatherv(xs, count, capacity, fill_value=0):
    """As with `on_overflow="drop"`."""
    runs = [x[: max(rows, 0)] for x, rows in zip(xs, count, strict=True)]
    return [_receive(runs, capacity, None, fill_value)] * len(xs)


def transpose(linear, like, cotangents):
    """Applies the transpose of `linear`, a map between lists of per-rank arrays.

    `like` gives the shapes of its inputs. It is called once for each of their elements.
    """
    weights = np.stack(cotangents).astype(np.float64)
    basis = np.zeros((len(like), *like[0].shape))
    result = np.zeros_like(basis)
    for index in np.ndindex(basis.shape):
        basis[index] = 1
        result[index] = np.vdot(np.stack(linear(list(basis))), weights)
        basis[index] = 0
    return list(result.astype(like[0].dtype))
