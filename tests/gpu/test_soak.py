"""Many calls of random sizes, with ranks that fall behind. The device verifies every result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcoll
from mesh.programs import settings

from .common import AXIS, sharded

WIDTH = 67  # Rows are not a multiple of 16 bytes, so runs begin at every alignment.
MOST_ROWS = 128  # For a pair.
ROUNDS = 5  # In a step of the loop, each of five calls.


def scramble(*numbers):
    state = jnp.uint32(1)
    for number in numbers:
        state = (state ^ jnp.asarray(number).astype(np.uint32)) * np.uint32(0x9E3779B1)
        state ^= state >> 15
    return state


def wrong_in_round(n, seed, length, on_overflow="drop"):
    """Makes five calls, and counts the elements that are not as they should be."""
    rank, ranks = lax.axis_index(AXIS), jnp.arange(n)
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
        sent, count(rank, ranks), AXIS, capacity=len(sent), on_overflow=on_overflow
    )
    checks = [(rows, packed(count(ranks, rank), lambda run: (run, rank)))]
    # Each operand depends on the last result, so that every rank makes the calls in one order.
    column, root = ranks[:, None], length % n
    for call, operand, expected in [
        (lambda x: jaxcoll.alltoall(x, AXIS, 0, 0), piece(rank, column), piece(column, rank)),
        (lambda x: jaxcoll.allgather(x, AXIS, axis=-1), piece(rank, 0), piece(column, 0).T),
        (lambda x: jaxcoll.broadcast(x, AXIS, root=root), piece(rank, 1), piece(root, 1)),
        (lambda x: jaxcoll.allreduce(x, AXIS), piece(rank, 2), piece(column, 2).sum(0)),
    ]:
        checks.append((call(lax.optimization_barrier((operand, checks[-1][0]))[0]), expected))
    return sum(jnp.sum(actual != expected) for actual, expected in checks)


@pytest.mark.parametrize("command_buffers", ["off", "on"])
@pytest.mark.parametrize("calls", [500, pytest.param(500_000, marks=pytest.mark.slow)])
@pytest.mark.gpu
def test_every_result_is_right(mesh, command_buffers, calls):
    n = mesh.size
    lengths = (2 ** np.random.default_rng(0).uniform(0, 17, ROUNDS)).astype(int).tolist()

    def soak(steps):
        def step(i, state):
            wrong, made = state
            # Now and then one rank is late.
            late = (i % 16 == 0) & (scramble(i) % n == lax.axis_index(AXIS))
            wrong = lax.fori_loop(0, 20 * late, lambda _, w: lax.optimization_barrier(w), wrong)
            for number, length in enumerate(lengths):
                seed, wrong = lax.optimization_barrier((i * ROUNDS + number, wrong))
                wrong += wrong_in_round(n, seed, length)
            return wrong, made + 5 * ROUNDS

        return jnp.stack(lax.fori_loop(0, steps, step, (0, 0)))

    with settings(transport="direct", command_buffers=command_buffers), jaxcoll.typed_errors():
        result = jax.device_get(sharded(soak, mesh)(np.full(n, calls // (5 * ROUNDS))))
    np.testing.assert_array_equal(result, [[0, calls]] * n)


@pytest.mark.gpu
def test_every_result_is_right_where_ranks_run_ahead_and_counts_may_raise(mesh):
    def rounds(first):
        def step(wrong, i):
            seed, wrong = lax.optimization_barrier((first + i, wrong))
            return wrong + wrong_in_round(mesh.size, seed, 1000, "raise"), None

        return lax.scan(step, 0, jnp.arange(200))[0]

    with settings(transport="direct"), jaxcoll.typed_errors():
        run = sharded(rounds, mesh)
        assert "uniform = 0" not in run.lower(np.zeros(mesh.size, int)).as_text()
        wrong = [run(np.full(mesh.size, 200 * turn)) for turn in range(10)]
    np.testing.assert_array_equal(wrong, 0)
