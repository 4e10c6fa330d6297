"""What only the direct transport does: command buffers, faults on the device, other streams."""

import contextlib
import logging
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import compute_on

import jaxcoll
from mesh.programs import settings

from .common import AXIS, sharded

pytestmark = [pytest.mark.gpu, pytest.mark.devices(4)]

X = np.arange(4 * 4 * 6, dtype=np.float32).reshape(4, 4, 6)
RANK_2 = np.arange(4) == 2


def exchanges(x, times=7):
    for _ in range(times):
        x = jaxcoll.alltoall(x, AXIS, 0, 0)
    return x


@pytest.fixture
def captured():
    with settings(transport="direct", command_buffers="on"):
        yield


def test_captured_calls_replay_without_the_host(mesh, captured):
    run = sharded(exchanges, mesh)
    text = run.lower(X).compile().as_text()
    assert text.count('custom_call_target="jaxcoll_captured_v1"') == 7
    assert text.count('custom_call_target="jaxcoll_bind_v1"') == 1
    for step in range(5):
        np.testing.assert_array_equal(run(X + step), X.transpose(1, 0, 2) + step)


def test_calls_that_wait_for_counts_are_not_captured(mesh, captured):
    run = sharded(lambda x: jaxcoll.alltoallv(x, [4, 0, 0, 0], AXIS, capacity=4)[0], mesh)
    with pytest.raises(jaxcoll.CapacityError), jaxcoll.typed_errors():
        run(X)


@pytest.mark.parametrize("noticed_by", ["check", "the next call"])
def test_captured_mismatch_poisons_the_results_and_names_the_rank(mesh, captured, noticed_by):
    def diverge(x, odd):
        x = exchanges(x, 1)
        return lax.cond(odd, lambda: jaxcoll.broadcast(x, AXIS), lambda: jaxcoll.allreduce(x, AXIS))

    run, good = sharded(diverge, mesh), sharded(exchanges, mesh)
    total = X.sum(1)
    # A first call on the host compares the ranks by itself.
    for odd in (True, False):
        last = run(X, np.full(4, odd))
    np.testing.assert_array_equal(last, [total] * 4)
    good(X).block_until_ready()

    with pytest.raises(jaxcoll.MismatchError, match=r"(?s)allreduce.*broadcast") as caught:
        try:
            assert np.isnan(run(X, RANK_2)).all()
            jaxcoll.check() if noticed_by == "check" else good(X).block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            raise jaxcoll.diagnose(error) from error
    assert caught.value.ranks == (2,)
    np.testing.assert_array_equal(good(X), X.transpose(1, 0, 2))
    jaxcoll.check()


def test_captured_wait_for_a_rank_that_skips_times_out(mesh, captured):
    run = sharded(lambda x, skips: lax.cond(skips, lambda: x, lambda: exchanges(x, 1)), mesh)
    nobody = np.zeros(4, bool)
    run(X, nobody).block_until_ready()
    with settings(timeout=0.5):
        result = np.asarray(run(X, RANK_2))
        with pytest.raises(jaxcoll.CollectiveTimeoutError, match="alltoall") as caught:
            jaxcoll.check()
    assert caught.value.ranks == (2,)
    assert np.isnan(result[~RANK_2]).all()
    np.testing.assert_array_equal(run(X, nobody), X.transpose(1, 0, 2))


@pytest.mark.parametrize("transport", ["direct", "nccl"])
def test_more_leaves_than_one_launch_holds(mesh, transport):
    def many(x):
        leaves = [x[:, : 1 + i % 6] + i for i in range(131)]
        return jnp.concatenate(jaxcoll.alltoall(leaves, AXIS, 0, 0), axis=1)

    expected = np.concatenate([X[..., : 1 + i % 6] + i for i in range(131)], axis=2)
    with settings(transport=transport):
        np.testing.assert_array_equal(sharded(many, mesh)(X), expected.transpose(1, 0, 2))


@pytest.mark.parametrize("transport", ["direct", "nccl"])
def test_calls_on_a_stream_of_their_own_keep_their_order(mesh, transport):
    def overlapped(x):
        aside = compute_on.compute_on(
            lambda x: jaxcoll.allreduce(x, AXIS),
            compute_type="gpu_stream:collective",
            out_memory_spaces=jax.memory.Space.Device,
        )
        return aside(x) + exchanges(2 * x, 3)

    with settings(transport=transport):
        run = sharded(overlapped, mesh)
        for _ in range(20):
            np.testing.assert_array_equal(run(X), X.sum(0) + 2 * X.transpose(1, 0, 2))


@pytest.mark.parametrize("transport", ["direct", "nccl"])
def test_ranks_that_ran_ahead_name_the_one_that_is_late(mesh, transport):
    def nap(x, seconds):
        time.sleep(float(seconds))
        return x

    def steps(x, seconds):
        x = jax.pure_callback(nap, jax.typeof(x), exchanges(x, 1), seconds)
        return exchanges(x, 2)

    with settings(transport=transport):
        run, nobody = sharded(steps, mesh), np.zeros(4, np.float32)
        assert "uniform = 1" in run.lower(X, nobody).as_text()
        run(X, nobody).block_until_ready()
        np.testing.assert_array_equal(run(X, nobody + 0.2 * RANK_2), X.transpose(1, 0, 2))
        raises = pytest.raises(jaxcoll.CollectiveTimeoutError)
        with settings(timeout=1), raises as caught, jaxcoll.typed_errors():
            run(X, nobody + 2.5 * RANK_2).block_until_ready()
        assert caught.value.ranks == (2,)
        with jaxcoll.typed_errors():
            np.testing.assert_array_equal(run(X, nobody), X.transpose(1, 0, 2))


@pytest.mark.parametrize("transport", ["direct", "nccl"])
def test_calls_left_by_a_foreign_error_are_not_matched_with_later_ones(mesh, transport):
    def refuse(x, fails):
        if fails:
            raise RuntimeError("not ours")
        return x

    def steps(x, fails):
        return exchanges(jax.pure_callback(refuse, jax.typeof(x), exchanges(x, 1), fails), 2)

    with settings(transport=transport, timeout=2):
        run, nobody = sharded(steps, mesh), np.zeros(4, bool)
        run(X, nobody).block_until_ready()
        with pytest.raises(Exception, match="not ours"):
            run(X, RANK_2).block_until_ready()
        with contextlib.suppress(jaxcoll.CollectiveError), jaxcoll.typed_errors():
            np.testing.assert_array_equal(run(2 * X, nobody), 2 * X.transpose(1, 0, 2))
        with settings(timeout=20):
            np.testing.assert_array_equal(run(3 * X, nobody), 3 * X.transpose(1, 0, 2))


def test_auto_logs_which_transport_won_a_large_call(mesh, caplog):
    x = np.ones((4, 3 << 20), np.int32) * np.arange(4, dtype=np.int32)[:, None]
    with settings(transport="auto"), caplog.at_level(logging.DEBUG, "jaxcoll"):
        result = sharded(lambda x: jaxcoll.reduce(x, AXIS, op="max"), mesh)(x)
        np.testing.assert_array_equal(np.ptp(result, axis=1), 0)
        np.testing.assert_array_equal(result[:, 0], [3, 0, 0, 0])
        deadline = time.monotonic() + 5
        while "direct took" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)
    assert "for calls like reduce int32[3145728]" in caplog.text
