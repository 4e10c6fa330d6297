"""Many calls of random sizes, with ranks that fall behind. The device verifies every result."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcoll

from . import jobs
from .common import AXIS, sharded

pytestmark = pytest.mark.gpu

WIDTH = 67  # Rows are not a multiple of 16 bytes, so runs begin at every alignment.
MOST_ROWS = 128  # For a pair.
ROUNDS = 5  # In a step of the loop, each of five calls.


def scramble(*numbers):
    state = jnp.uint32(1)
    for number in numbers:
        state = (state ^ jnp.asarray(number).astype(np.uint32)) * np.uint32(0x9E3779B1)
        state ^= state >> 15
    return state


def place_in(group):
    if isinstance(group, str):
        return lax.axis_index(group), lax.axis_size(group)
    return group.rank, group.size


def wrong_in_round(group, seed, length, on_overflow):
    """Makes five calls, and counts the elements that are not as they should be."""
    rank, n = place_in(group)
    ranks = jnp.arange(n)
    limit = MOST_ROWS >> scramble(seed) % 8

    def packed(counts, owners):
        """Run j holds a function of `owners(j)` and of the place in the run; then come zeros."""
        row, ends = jnp.arange(n * MOST_ROWS)[:, None], jnp.cumsum(counts)
        run = jnp.sum(row >= ends, axis=1, keepdims=True)
        within = row - jnp.sum(jnp.where(row >= ends, counts, 0), axis=1, keepdims=True)
        return jnp.where(run < n, scramble(seed, *owners(run), within, jnp.arange(WIDTH)), 0)

    def count(source, destination):
        return (scramble(seed, source, destination) % (limit + 1)).astype(np.int32)

    def piece(source, destination):
        return scramble(seed, source, destination, jnp.arange(length))

    sent = packed(count(rank, ranks), lambda run: (rank, run))
    rows, _ = jaxcoll.alltoallv(
        sent, count(rank, ranks), group, capacity=len(sent), on_overflow=on_overflow
    )
    checks = [(rows, packed(count(ranks, rank), lambda run: (run, rank)))]
    # Each operand depends on the last result, so that every rank makes the calls in one order.
    column, root = ranks[:, None], length % n
    for call, operand, expected in [
        (lambda x: jaxcoll.alltoall(x, group, 0, 0), piece(rank, column), piece(column, rank)),
        (lambda x: jaxcoll.allgather(x, group, axis=-1), piece(rank, 0), piece(column, 0).T),
        (lambda x: jaxcoll.broadcast(x, group, root=root), piece(rank, 1), piece(root, 1)),
        (lambda x: jaxcoll.allreduce(x, group), piece(rank, 2), piece(column, 2).sum(0)),
    ]:
        checks.append((call(lax.optimization_barrier((operand, checks[-1][0]))[0]), expected))
    return sum(jnp.sum(actual != expected) for actual, expected in checks)


def soak(group, first, steps):
    """The wrong elements and the calls of some steps, in each of which a rank may be late."""
    rank, n = place_in(group)
    lengths = [3, 250, 4099, 20_001, 70_000]  # On both sides of the limit of a one-way call.

    def fall_behind(x):
        return lax.fori_loop(0, 40, lambda _, x: jnp.sin(x), x)

    def step(state, i):
        wrong, made = state
        late = (i % 4 == 0) & (scramble(i) % n == rank)
        wrong += lax.cond(late, fall_behind, lambda x: x, wrong.astype(np.float32)) > 1e30
        for number, length in enumerate(lengths):
            seed, wrong = lax.optimization_barrier((i * ROUNDS + number, wrong))
            wrong += wrong_in_round(group, seed, length, "raise" if number % 2 else "drop")
        return (wrong, made + 5 * ROUNDS), None

    return jnp.stack(lax.scan(step, (jnp.int32(0), jnp.int32(0)), first + jnp.arange(steps))[0])


def in_runs(calls):
    """How many steps a run makes, and the first step of each."""
    steps = calls // (5 * ROUNDS)
    return min(steps // 4, 1000), np.arange(0, steps, min(steps // 4, 1000), dtype=np.int32)


def short_and_long(calls):
    return pytest.mark.parametrize("calls", [500, pytest.param(calls, marks=pytest.mark.slow)])


@pytest.mark.timeout(900)
@pytest.mark.parametrize("command_buffers", ["off", "auto"])
@short_and_long(500_000)
def test_every_result_is_right_in_one_process(mesh, command_buffers, calls):
    steps, firsts = in_runs(calls)
    with (
        jaxcoll.configure(transport="direct", command_buffers=command_buffers),
        jaxcoll.typed_errors(),
    ):
        run = sharded(lambda first: soak(AXIS, first, steps), mesh)
        result = sum(np.asarray(run(np.full(mesh.size, first))) for first in firsts)
    np.testing.assert_array_equal(result, [[0, calls]] * mesh.size)


def soaks(member, calls):
    steps, firsts = in_runs(calls)
    run = member.program(lambda first: soak(member.group, first, steps))
    return sum(map(run, firsts)).tolist()


@pytest.mark.timeout(900)
@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize("kind", jobs.KINDS)
@short_and_long(1_000_000)
def test_every_result_is_right_between_processes(kind, size, calls):
    assert jobs.run(kind, size, soaks, calls, timeout=800) == [[0, calls]] * size
