"""Seeded random counts, and seeded random programs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jaxcoll
import reference

from .cases import MODES, Call, assert_same, bit_patterns, check, numbers
from .catalog import OPS

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
ROWS, CAPACITY = 12, 14


def matrices(n, low, high):
    return arrays(np.int32, (n, n), elements=st.integers(low, high), fill=st.nothing())


def dropping(group, x, counts, offsets):
    options = {"capacity": CAPACITY, "on_overflow": "drop", "fill_value": 255}
    return (
        jaxcoll.alltoallv(x, counts, group, **options),
        jaxcoll.alltoallv(x, counts, group, recv_offsets=offsets, **options),
        jaxcoll.allgatherv(x, counts[0], group, **options),
    )


@pytest.mark.quick
def test_any_counts_drop_as_the_reference_does(ranks):
    n = ranks.size
    xs = bit_patterns(n, (ROWS, 7), np.uint8)

    @seeded
    @given(matrices(n, -2, 2 + 2 * ROWS // n), matrices(n, 0, CAPACITY + 2))
    def holds(counts, offsets):
        offsets = np.sort(offsets)
        expected = zip(
            reference.alltoallv(xs, counts, CAPACITY, fill_value=255),
            reference.alltoallv(xs, counts, CAPACITY, offsets, fill_value=255),
            reference.allgatherv(xs, counts[:, 0], CAPACITY, fill_value=255),
            strict=True,
        )
        assert_same(ranks.run(dropping, xs, counts, offsets), list(expected))

    holds()


def round_trip(group, x, counts):
    there, received = jaxcoll.alltoallv(x, counts, group, capacity=CAPACITY, on_overflow="drop")
    starts = counts.cumsum() - counts
    return jaxcoll.alltoallv(
        there, received, group, capacity=len(x), recv_offsets=starts, on_overflow="drop"
    )


def test_return_trip_puts_each_kept_row_back_in_its_place(ranks):
    n = ranks.size
    most = 2 * CAPACITY // n + 2
    xs = numbers(n, (n * most, 3))

    @seeded
    @given(matrices(n, 0, most))
    def holds(counts):
        kept = np.diff(np.minimum(counts.cumsum(0), CAPACITY), axis=0, prepend=0).astype(np.int32)
        for rank, result in enumerate(ranks.run(round_trip, xs, counts)):
            expected = np.zeros_like(xs[rank])
            for start, rows in zip(counts[rank].cumsum() - counts[rank], kept[rank], strict=True):
                expected[start : start + rows] = xs[rank][start : start + rows]
            assert_same(result, (expected, kept[rank]))

    holds()


def raising(group, x, counts):
    return jaxcoll.alltoallv(x, counts, group, capacity=CAPACITY - 4)


@pytest.mark.faults
def test_any_counts_either_arrive_whole_or_raise_on_every_rank(ranks):
    n = ranks.size
    xs = numbers(n, (ROWS, 3))

    @seeded
    @given(matrices(n, 0, 1 + ROWS // n))
    def holds(counts):
        overdrawn = np.flatnonzero(counts.sum(1) > ROWS)
        overfull = np.flatnonzero(counts.sum(0) > CAPACITY - 4)
        if len(overdrawn):
            assert list(ranks.fail(jaxcoll.UsageError, raising, xs, counts).ranks) == [*overdrawn]
        elif len(overfull):
            assert list(ranks.fail(jaxcoll.CapacityError, raising, xs, counts).ranks) == [*overfull]
        else:
            assert_same(
                ranks.run(raising, xs, counts), reference.alltoallv(xs, counts, CAPACITY - 4)
            )

    holds()


def random_call(rng, op, n):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    shape = [pick(1, 2, 3, 4, 7, 16, 33) for _ in range(pick(1, 2, 3))]
    axis, other = (int(a) for a in rng.integers(-len(shape), len(shape), 2))
    options, counts = {}, None
    if op in ("broadcast", "reduce", "gather", "scatter"):
        options["root"] = int(rng.integers(n))
    if "reduce" in op:
        options["op"] = pick("sum", "min", "max")
    if op in ("allgather", "gather", "scatter", "reducescatter", "alltoall"):
        keyword = {"reducescatter": "scatter_dimension", "alltoall": "split_axis"}.get(op, "axis")
        options |= {keyword: axis, "tiled": pick(False, True)}
        if "gather" not in op:
            shape[axis] = n * (pick(1, 2, 5) if options["tiled"] else 1)
    if op == "alltoall":
        options["concat_axis"] = other
    if op == "permute":
        options["perm"] = list(enumerate(rng.permutation(n).tolist()))[: pick(n, n // 2)]
    if op == "alltoallv":
        counts = {
            "send_counts": rng.multinomial(shape[0], rng.dirichlet([0.5] * (n + 1)), n)[:, :n]
        }
    if op == "allgatherv":
        counts = {"count": rng.integers(0, shape[0] + 1, n)}
    if counts:
        mode = pick(*MODES)
        capacity = n * shape[0] if mode == "raise" else int(rng.integers(2 * shape[0]))
        options |= {"capacity": capacity, "on_overflow": mode, "fill_value": pick(0, 3)}
    return Call(op, shape, counts, **options)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 3)) for seed in range(30)]
)
def test_random_calls(ranks, seed):
    n, rng = ranks.size, np.random.default_rng(seed)
    cases = []
    for op in rng.permutation(2 * OPS):
        call = random_call(rng, str(op), n)
        dtype = rng.choice(["uint8", "int16", "float16", "int32", "float32"])
        make = numbers if call.reduces else bit_patterns
        cases.append(call.case(make(n, call.shape, dtype, seed=len(cases))))
    check(ranks, cases)
