"""What is measured: an op at a size, with its operands and its result in NumPy.

A size is in bytes for each rank; for allgather it is that of the result. Data is float32.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

ROW = 256  # Elements in a row: 1 KiB.
LEAVES = 100

MAIN = ("broadcast", "allgather", "alltoall", "alltoallv", "alltoallv/raise")
REDUCTIONS = ("allreduce", "reducescatter")
LAYOUTS = (
    "allgather/last-axis",
    "alltoall/inner-axes",
    "alltoallv/even",
    "alltoallv/zipf",
    "alltoall/100-leaves",
    "alltoall/1-leaf",
)


class Link(enum.Enum):
    """How a call's operand comes from the call before, so that none can be merged or removed."""

    RESULT = "the result"
    # XLA turns the sum of a value that it knows to be replicated into a multiplication.
    MARKED_RESULT = "the result, with the rank in its first element"
    FED_OPERAND = "the operand, with the result's last element in its first"
    # On a GPU, feeding the operand is a kernel that costs as much as a small collective. On CPU,
    # XLA removes barriers early, and the kept results would all be page faults.
    BARRIER = "the operand, through a barrier with the result, which is kept"


def on_cpu() -> bool:
    return (jax.config.jax_default_device or jax.devices()[0]).platform == "cpu"


@dataclasses.dataclass(eq=False)
class Workload:
    name: str  # The op, and after a slash its variant.
    bytes: int
    n: int
    shape: tuple[int, ...]  # Of one rank's operand.
    link: Link
    reference: Callable[..., np.ndarray]  # On arrays whose first axis is the rank.
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    counts: np.ndarray | None = None
    is_tree: bool = False  # Whether the op gets a list, cut from the operand's first axis.

    @property
    def op(self) -> str:
        return self.name.partition("/")[0]

    @property
    def bus_bytes(self) -> float:
        """What is divided by the time to give bus bandwidth, as in nccl-tests."""
        share = (self.n - 1) / self.n
        return self.bytes * {"broadcast": 1, "allreduce": 2 * share}.get(self.op, share)

    @functools.cached_property
    def operands(self) -> np.ndarray:
        # Small enough that a long chain of sums stays finite.
        scale = np.float32(2.0**-100 if self.op == "allreduce" else 1)
        return (np.random.default_rng(0).random((self.n, *self.shape), np.float32) + 1) * scale

    def longest_chain(self) -> int:
        return int(220 / np.log2(max(self.n, 2))) if self.op == "allreduce" else 2**31

    def expect(self, calls: int) -> np.ndarray:
        """The last result of a chain of `calls` calls."""
        if self.link is Link.BARRIER:
            calls = 1
        elif (
            self.op in ("alltoall", "alltoallv")
            and calls % 2
            and self.name != "alltoall/inner-axes"
        ):
            calls = 1  # Every second exchange undoes the one before.
        x, counts = self.operands, () if self.counts is None else (self.counts,)
        y = self.reference(x, *counts)
        for _ in range(calls - 1):
            if self.link is Link.FED_OPERAND:
                x = x.copy()
                x.reshape(self.n, -1)[:, 0] = y[(slice(None), *[-1] * (y.ndim - 1))]
            elif self.link is Link.MARKED_RESULT:
                x = y.copy()
                x.reshape(self.n, -1)[:, 0] = np.arange(self.n)
            else:
                x = y
            counts = tuple(c.T for c in counts)
            y = self.reference(x, *counts)
        return y

    def verify(self, actual: Any, expected: np.ndarray) -> None:
        actual = np.asarray(actual).reshape(expected.shape)
        if self.op in REDUCTIONS:
            right = np.isclose(actual, expected, rtol=1e-4, atol=0)
        elif self.options.get("fill_value", 0) is None:
            right = (actual == expected) | (expected == 0)  # Only padding is zero.
        else:
            right = actual == expected
        if not right.all():
            raise AssertionError(f"WRONG RESULT: {np.sum(~right)} of {right.size} elements differ")


def _everywhere(y: np.ndarray, n: int) -> np.ndarray:
    return np.broadcast_to(y, (n, *y.shape))


def _allgather(x: np.ndarray, axis: int) -> np.ndarray:
    return _everywhere(np.concatenate(x, axis), len(x))


def _alltoall(x: np.ndarray, split_axis: int, concat_axis: int) -> np.ndarray:
    pieces = np.split(x, len(x), split_axis + 1)
    return np.stack([np.concatenate(piece, concat_axis) for piece in pieces])


def _alltoallv(x: np.ndarray, counts: np.ndarray) -> np.ndarray:
    y = np.zeros_like(x)
    starts, places = counts.cumsum(1) - counts, counts.cumsum(0) - counts
    for (source, to), rows in np.ndenumerate(counts):
        start, place = starts[source, to], places[source, to]
        y[to, place : place + rows] = x[source, start : start + rows]
    return y


def _zipf_counts(n: int, rows: int) -> np.ndarray:
    """Every rank sends `rows` rows, and rank j gets a share proportional to 1 / (j + 1)."""
    ends = np.round(rows * np.cumsum(weights := 1 / np.arange(1, n + 1)) / weights.sum())
    return np.tile(np.diff(ends, prepend=0), (n, 1)).astype(np.int32)


def make(name: str, size: int, n: int) -> Workload:
    piece = max(1, size // (4 * ROW * n))  # Rows for each pair.
    rows, width = n * piece, max(1, size // (4 * n * LEAVES))
    made = functools.partial(Workload, name, size, n)
    reshaping = Link.FED_OPERAND if on_cpu() else Link.BARRIER
    leading = {"split_axis": 0, "concat_axis": 0}
    even = np.full((n, n), piece, np.int32)

    def alltoall(shape: tuple[int, ...], axes: dict[str, int]) -> Workload:
        reference = functools.partial(_alltoall, **axes)
        return made(shape, Link.RESULT, reference, {**axes, "tiled": True})

    def alltoallv(counts: np.ndarray, capacity: int, **options: Any) -> Workload:
        options = {"capacity": capacity, "on_overflow": "drop", **options}
        return made((capacity, ROW), Link.RESULT, _alltoallv, options, counts)

    match name:
        case "broadcast":
            return made((rows, ROW), Link.RESULT, lambda x: _everywhere(x[0], n))
        case "allgather" | "allgather/last-axis":
            axis = int("/" in name)
            reference = functools.partial(_allgather, axis=axis)
            return made((piece, ROW), reshaping, reference, {"axis": axis, "tiled": True})
        case "alltoall":
            return alltoall((rows, ROW), leading)
        case "alltoall/inner-axes":
            # As in sequence-parallel attention: [batch, sequence, heads, 256], heads for sequence.
            batch = 4 if piece % 4 == 0 else 1
            axes = {"split_axis": 2, "concat_axis": 1}
            workload = alltoall((batch, piece // batch, n, ROW), axes)
            workload.reference = lambda x: _alltoall(x, **axes).reshape(x.shape)
            return workload
        case "alltoall/1-leaf":
            return alltoall((n, width * LEAVES), leading)
        case "alltoall/100-leaves":
            reference = functools.partial(_alltoall, split_axis=1, concat_axis=1)
            options = {**leading, "tiled": True}
            return made((LEAVES, n, width), Link.RESULT, reference, options, is_tree=True)
        case "alltoallv":
            return alltoallv(even, rows)
        case "alltoallv/raise":
            return alltoallv(even, rows, on_overflow="raise")
        case "alltoallv/even" | "alltoallv/zipf":
            # Neither writes its padding, so that both move the same bytes.
            skewed = _zipf_counts(n, rows)
            counts = skewed if name.endswith("zipf") else even
            return alltoallv(counts, int(skewed.sum(0).max()), fill_value=None)
        case "allreduce":
            return made((rows, ROW), Link.MARKED_RESULT, lambda x: _everywhere(x.sum(0), n))
        case "reducescatter":
            return made(
                (rows, ROW),
                reshaping,
                lambda x: x.sum(0).reshape(n, -1, ROW),
                {"tiled": True},
            )
    raise ValueError(f"unknown op {name!r}")
