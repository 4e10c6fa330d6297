"""Mistakes that show at run time: every rank gets the cause, and the next call works."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcoll
import reference

from . import catalog
from .cases import Call, assert_same, numbers

pytestmark = pytest.mark.faults


@pytest.fixture(autouse=True)
def several_ranks(ranks):
    if ranks.size < 2:
        pytest.skip("needs 2 ranks")


def exchange(group, x, counts):
    return jaxcoll.alltoallv(x, group=group, capacity=len(x), **counts)


def attempts(ranks, width=3):
    """Runs `exchange` with counts that must fail and with one row for each pair, by turns."""
    n = ranks.size
    xs, ones = numbers(n, (2 * n, width)), np.ones((n, n), np.int32)
    right = {"send_counts": ones, "recv_counts": ones, "recv_offsets": ones.cumsum(1, np.int32) - 1}

    def attempt(kind, **wrong):
        def by_rank(counts):
            return Call("alltoallv", (), {"send_counts": ones, **counts}).counts_by_rank(n)

        errors = []
        for _ in range(2):  # The second time, good runs have put the program on the fast path.
            errors.append(ranks.fail(kind, exchange, xs, by_rank(wrong)))
            after = ranks.run(exchange, xs, by_rank({key: right[key] for key in wrong}))
            assert_same(after, reference.alltoallv(xs, ones, 2 * n))
        assert errors[0].ranks == errors[1].ranks
        return list(errors[1].ranks), str(errors[1])

    return attempt


def ones_but(n, row, column, value):
    counts = np.ones((n, n), np.int32)
    counts[row, column] = value
    return counts


@pytest.mark.quick
def test_negative_count(ranks):
    last = ranks.size - 1
    blamed, text = attempts(ranks)(jaxcoll.UsageError, send_counts=ones_but(last + 1, last, 0, -2))
    assert blamed == [last]
    assert f"rank {last} sends -2 rows to rank 0" in text


def test_more_rows_sent_than_x_has(ranks):
    n = ranks.size
    blamed, text = attempts(ranks)(jaxcoll.UsageError, send_counts=ones_but(n, 1, 0, n + 2))
    assert blamed == [1]
    assert f"rank 1 sends {2 * n + 1} rows, but its x has {2 * n}" in text


@pytest.mark.parametrize("width", [pytest.param(3, marks=pytest.mark.quick), 100_000])
def test_overflow(ranks, width):
    n = ranks.size
    counts = ones_but(n, slice(None), 1, 3)
    blamed, text = attempts(ranks, width)(jaxcoll.CapacityError, send_counts=counts)
    assert blamed == [1]
    assert f"rank 1 receives {3 * n} rows, but its capacity is {2 * n}" in text
    assert "alltoallv" in text
    assert "test_faults.py" in text


def test_recv_counts_are_checked_pair_by_pair_while_the_totals_agree(ranks):
    n = ranks.size
    sent = ones_but(n, 0, 1, 3)
    expected = sent.T.copy()
    expected[1, :2] = [2, 2]
    attempt = attempts(ranks)
    blamed, text = attempt(jaxcoll.MismatchError, send_counts=sent, recv_counts=expected)
    assert blamed == [0, 1]
    assert "rank 0 sends 3 rows to rank 1, which expects 2" in text


def test_bad_recv_offsets(ranks):
    n, attempt = ranks.size, attempts(ranks)
    for kind, offsets in [
        (jaxcoll.UsageError, np.arange(n)[::-1]),
        (jaxcoll.UsageError, np.arange(n) - 1),
        (jaxcoll.CapacityError, np.zeros(n)),
        (jaxcoll.CapacityError, np.arange(n) + n + 1),
    ]:
        everyone = np.tile(np.arange(n), (n, 1))
        everyone[1] = offsets
        blamed, text = attempt(kind, recv_offsets=everyone)
        assert blamed == [1]
        assert "recv_offsets" in text


def test_bad_counts_of_allgatherv(ranks):
    n = ranks.size
    xs, ones = numbers(n, (3, 2)), np.ones(n, np.int32)

    def function(group, x, count):
        return jaxcoll.allgatherv(x, count, group, capacity=n + 1)

    for kind, count, blamed in [
        (jaxcoll.UsageError, -1, [1]),
        (jaxcoll.UsageError, 4, [1]),
        (jaxcoll.CapacityError, 3, list(range(n))),
    ]:
        error = ranks.fail(kind, function, xs, np.where(np.arange(n) == 1, count, ones))
        assert list(error.ranks) == blamed
        assert_same(ranks.run(function, xs, ones), reference.allgatherv(xs, ones, n + 1))


def test_calls_after_the_failed_one_in_its_program_report_the_cause(ranks):
    n = ranks.size

    def function(group, x, counts):
        before = jaxcoll.allreduce(x, group)
        rows, _ = jaxcoll.alltoallv(before, counts, group, capacity=n)
        return jaxcoll.broadcast(rows, group) + jaxcoll.permute(x, group, catalog.ring(n))[:n]

    xs, ones = numbers(n, (2 * n, 3)), np.ones((n, n), np.int32)
    before = ranks.run(function, xs, ones)
    assert list(ranks.fail(jaxcoll.CapacityError, function, xs, ones_but(n, 0, 1, 2)).ranks) == [1]
    assert_same(ranks.run(function, xs, ones), before)


def made(call, dtype="float32", tree=lambda x: x):
    """A program that makes `call`, and gives a result of the same shape whatever the call is."""

    def function(group, seed):
        counts = {key: value[0] for key, value in call.counts.items()}
        y = call.data(group, tree(jnp.full(call.shape, seed, dtype)), counts)
        return sum(jnp.sum(leaf, dtype=jnp.float32) for leaf in jax.tree.leaves(y))

    return function


def mismatch(ranks, usual, odd):
    """The message that all get when the last rank runs `odd`."""
    n = ranks.size
    seeds = numbers(n, ())
    error = ranks.fail(jaxcoll.MismatchError, [usual] * (n - 1) + [odd], seeds)
    assert n - 1 in error.ranks
    assert len(error.ranks) == 1 or n == 2
    assert_same(ranks.run(total, seeds), reference.allreduce(seeds))
    return str(error)


def total(group, x):
    return jaxcoll.allreduce(x, group)


USUAL = Call("broadcast", (2, 3))
DIFFERENCES = {
    "size": (made(Call("broadcast", (2, 4))), "float32[2,4]"),
    "shape": (made(Call("broadcast", (3, 2))), "float32[3,2]"),
    "dtype": (made(USUAL, "int32"), "int32[2,3]"),
    "root": (made(Call("broadcast", (2, 3), root=1)), "root=1"),
    "op": (made(Call("allreduce", (2, 3))), "allreduce"),
    "tree": (made(USUAL, tree=lambda x: {"a": x}), "broadcast"),
}


@pytest.mark.parametrize("what", DIFFERENCES)
def test_one_rank_differs_in(ranks, what):
    odd, named = DIFFERENCES[what]
    text = mismatch(ranks, made(USUAL), odd)
    assert "broadcast float32[2,3] root=0" in text
    assert named in text


def test_one_rank_differs_in_reduction(ranks):
    text = mismatch(ranks, *(made(Call("allreduce", (3,), op=op)) for op in ("min", "max")))
    assert "min" in text
    assert "max" in text


def test_one_rank_waits_at_a_barrier_instead(ranks):
    assert "barrier" in mismatch(ranks, made(USUAL), made(Call("barrier", (2, 3))))


# A barrier's operand does not travel, and may differ.
@pytest.mark.parametrize("op", [op for op in catalog.OPS if op != "barrier"])
def test_one_rank_differs_in_dtype_for(ranks, op):
    call = next(call for call in catalog.one_of_each(ranks.size) if call.name == op)
    text = mismatch(ranks, made(call), made(call, "int32"))
    assert f"{op} float32[" in text
    assert f"{op} int32[" in text


def test_call_after_a_mismatch_in_a_large_program_works(ranks):
    mismatch(ranks, *(made(Call("allreduce", (1 << 20, rows))) for rows in (1, 2)))


def test_one_rank_calls_another_group_from_the_same_line(ranks):
    if ranks.kind != "mesh":
        pytest.skip("only a mesh has axis_index_groups")
    members = list(range(ranks.size))

    def function(group, x, odd):
        def over(order):
            return lambda x: jaxcoll.alltoall(x, group, 0, 0, axis_index_groups=[order])

        return jax.lax.cond(odd, over(members[::-1]), over(members), x)

    x = np.ones((ranks.size, ranks.size), np.float32)
    error = ranks.fail(jaxcoll.MismatchError, function, x, np.arange(ranks.size) == 1)
    assert "wait at different calls" in str(error)
    assert ranks.size == 2 or error.ranks == (1,)
    np.testing.assert_array_equal(ranks.run(function, x, np.ones(ranks.size, bool)), x)
