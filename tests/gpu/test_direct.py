"""What only the direct transport does: command buffers, faults on the device, other streams."""

import logging
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import compute_on

import jaxcoll
from mesh.programs import settings

from .common import AXIS, RANK_2, X, exchanges, sharded

pytestmark = [pytest.mark.gpu, pytest.mark.devices(4)]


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


def test_no_kernel_waits_for_a_rank_that_is_still_making_its_graph(mesh, captured):
    runs = [sharded(lambda x, n=n: exchanges(x, n), mesh) for n in range(41, 61, 2)]
    runs = [run.lower(X).compile() for run in runs]
    with settings(timeout=5), jaxcoll.typed_errors():
        for run in runs * 3:
            np.testing.assert_array_equal(run(X), X.transpose(1, 0, 2))


def test_history_lists_the_newest_captured_calls(mesh, captured):
    def steps(x):
        return jaxcoll.broadcast(exchanges(x, 2), AXIS)

    sharded(steps, mesh)(X).block_until_ready()
    calls = jaxcoll.history()[-3:]
    assert [call.op for call in calls] == ["alltoall", "alltoall", "broadcast"]
    assert {call.state for call in calls} == {"done"}
    assert calls[-1].source.startswith("test_direct.py:")

    run = sharded(lambda x: jaxcoll.allgather(exchanges(x, 30), AXIS), mesh)
    jax.block_until_ready([run(X) for _ in range(20)])
    ops = [call.op for call in jaxcoll.history()[-31 * 8 :]]
    assert ops == (["alltoall"] * 30 + ["allgather"]) * 8


def test_experts_move_their_rows_in_captured_kernels(mesh, captured):
    def layer(x, ids):
        tokens, route = jaxcoll.moe.dispatch(x[:, :4], ids, AXIS, num_experts=8, on_overflow="drop")
        return jaxcoll.moe.combine(tokens * (lax.axis_index(AXIS) + 1), route, jnp.ones((4, 2)))

    run = sharded(layer, mesh)
    for seed in range(3):
        ids = np.random.default_rng(seed).integers(8, size=(4, 4, 2), dtype=np.int32)
        expected = X[..., :4] * (ids // 2 + 1).sum(2, keepdims=True)
        np.testing.assert_array_equal(run(X, ids), expected)
    assert run.lower(X, ids).as_text().count("pattern = 4") == 2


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
    assert re.search(
        r"ranks 0-1, 3: waits at alltoall.*\n.*2: +last made alltoall", str(caught.value)
    )
    assert np.isnan(result[~RANK_2]).all()
    assert (jaxcoll.history()[-1].op, jaxcoll.history()[-1].state) == ("alltoall", "failed")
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
