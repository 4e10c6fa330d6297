"""Work that is already queued on the GPUs when a rank is late, or NCCL fails."""

import contextlib
import ctypes
import itertools
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcoll
from jaxcoll import _core
from mesh.programs import settings

from .common import AXIS, RANK_2, X, exchanges, sharded

pytestmark = [pytest.mark.gpu, pytest.mark.devices(4)]

# Each function's place in the table of cc/transport/nccl/api.h, and how many arguments it takes.
FUNCTIONS = {"CommGetAsyncError": (5, 2), "AllGather": (13, 6)}
SYSTEM_ERROR = 2
ON_TIME = np.zeros(4, np.float32)
# Ranks 0 and 3 each receive exactly their capacity.
FILLS_TWO = np.array([[1, 0, 0, 3], [1, 0, 0, 1], [1, 0, 0, 0], [1, 0, 0, 0]])


def nap(x, seconds):
    time.sleep(float(seconds))
    return x


def settle(run, *arguments):
    """Ranks run ahead of each other from a program's third run."""
    for _ in range(2):
        jax.block_until_ready(run(*arguments))


@pytest.mark.parametrize("transport", ["direct", "nccl"])
def test_ranks_that_ran_ahead_name_the_one_that_is_late(mesh, transport):
    def steps(x, seconds):
        x = jax.pure_callback(nap, jax.typeof(x), exchanges(x, 1), seconds)
        return exchanges(x, 2)

    with settings(transport=transport):
        run, nobody = sharded(steps, mesh), np.zeros(4, np.float32)
        assert "uniform = 1" in run.lower(X, nobody).as_text()
        settle(run, X, nobody)
        np.testing.assert_array_equal(run(X, nobody + 0.2 * RANK_2), X.transpose(1, 0, 2))
        raises = pytest.raises(jaxcoll.CollectiveTimeoutError)
        with settings(timeout=1), raises as caught, jaxcoll.typed_errors():
            run(X, nobody + 2.5 * RANK_2).block_until_ready()
        assert caught.value.ranks == (2,)
        queued = dict(re.findall(r"(?m)^  (.*): +has queued (\d+) .*alltoall", str(caught.value)))
        assert int(queued["ranks 0-1, 3"]) > int(queued["rank 2"])
        with jaxcoll.typed_errors():
            np.testing.assert_array_equal(run(X, nobody), X.transpose(1, 0, 2))


@pytest.fixture
def routed(mesh):
    """A program whose alltoallv is launched before the host has seen its counts."""

    def steps(x, counts, seconds):
        x = jax.pure_callback(nap, jax.typeof(x), jaxcoll.alltoall(x, AXIS, 0, 0), seconds)
        return jaxcoll.alltoallv(x, counts, AXIS, capacity=4, fill_value=-1)

    def assert_works():
        with jaxcoll.typed_errors():
            rows, counts = run(X, FILLS_TWO, ON_TIME)
        sent = X.transpose(1, 0, 2)
        np.testing.assert_array_equal(rows[0], sent[:, 0])
        np.testing.assert_array_equal(rows[1:3], -1)
        np.testing.assert_array_equal(rows[3], [*sent[0, 1:], sent[1, 1]])
        np.testing.assert_array_equal(counts, FILLS_TWO.T)

    with settings(transport="direct"):
        run = sharded(steps, mesh)
        for _ in range(3):
            assert_works()
        yield run
        assert_works()


@pytest.mark.parametrize(
    ("counts", "kind", "text", "culprit"),
    [
        ([1, 0, 0, 1], jaxcoll.CapacityError, "rank 3 receives 5 rows", 3),
        ([1, -1, 0, 0], jaxcoll.UsageError, "rank 2 sends -1 rows", 2),
        ([1, 2, 2, 0], jaxcoll.UsageError, "rank 2 sends 5 rows", 2),
    ],
)
def test_bad_counts_of_a_call_that_is_already_launched_raise(routed, counts, kind, text, culprit):
    with pytest.raises(kind, match=f"(?s){text}.*still usable") as caught, jaxcoll.typed_errors():
        routed(X, np.where(RANK_2[:, None], counts, FILLS_TWO), ON_TIME)
    assert caught.value.ranks == (culprit,)


def test_a_launched_call_whose_counts_never_come_is_aborted(routed):
    raises = pytest.raises(jaxcoll.CollectiveTimeoutError, match="alltoallv")
    with settings(timeout=1), raises as caught, jaxcoll.typed_errors():
        routed(X, FILLS_TWO, ON_TIME + 2.5 * RANK_2)
    assert caught.value.ranks == (2,)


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
        settle(run, X, nobody)
        # With nccl the other ranks wait for it on the host, and JAX raises the lowest rank's error.
        with pytest.raises(Exception, match="not ours" if transport == "direct" else "rank 2"):
            run(X, RANK_2).block_until_ready()
        with contextlib.suppress(jaxcoll.CollectiveError), jaxcoll.typed_errors():
            np.testing.assert_array_equal(run(2 * X, nobody), 2 * X.transpose(1, 0, 2))
        with settings(timeout=20):
            np.testing.assert_array_equal(run(3 * X, nobody), 3 * X.transpose(1, 0, 2))


@contextlib.contextmanager
def replaced(name, replacement):
    """Has NCCL's function call `replacement(real, *arguments)`."""
    place, arguments = FUNCTIONS[name]
    signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * arguments)
    entry = ctypes.c_void_p.from_address(_core.nccl_table() + 8 * place)
    real = entry.value
    callback = signature(lambda *given: replacement(signature(real), *given))
    entry.value = ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield
    finally:
        entry.value = real
        time.sleep(0.1)  # The watchdog may be inside the callback.


def allgather_fails(call):
    """On one rank, at its call of that number."""
    counters = {}

    def replacement(real, *arguments):
        own = counters.setdefault(arguments[4], itertools.count())
        fails = next(own) == call and own is next(iter(counters.values()))
        return SYSTEM_ERROR if fails else real(*arguments)

    return replaced("AllGather", replacement)


def gathers(x):
    results = []
    for _ in range(3):
        results.append(jaxcoll.allgather(x, AXIS))
        x = results[-1][0] + jax.lax.axis_index(AXIS)
    return results


def assert_gathered(results):
    ranks = np.arange(4)[:, None, None]
    for result, expected in zip(results, [X, X[0] + ranks, X[0] + ranks], strict=True):
        np.testing.assert_array_equal(result, [expected] * 4)


@pytest.mark.parametrize("call", [0, 1, 2])
def test_a_launch_that_fails_on_one_rank_leaves_no_plausible_result(mesh, call):
    with settings(transport="nccl"):
        run = sharded(gathers, mesh)
        settle(run, X)
        raises = pytest.raises(jaxcoll.CollectiveError, match="ncclAllGather failed")
        with allgather_fails(call), raises, jaxcoll.typed_errors():
            for shard in run(-X)[call].addressable_shards:
                with contextlib.suppress(jax.errors.JaxRuntimeError):
                    assert np.isnan(shard.data).all()
        assert_gathered(run(X))


def test_an_abort_lets_the_calls_of_an_earlier_program_finish(mesh):
    def slow(x, w):
        w *= jaxcoll.allgather(x, AXIS)[0, 0, 0]
        for _ in range(20):
            w = jnp.dot(w, w, precision="highest")
        return gathers(x + w[0, 0])

    with settings(transport="nccl"):
        earlier, later = sharded(slow, mesh), sharded(gathers, mesh)
        w = jax.device_put(
            np.zeros((4, 4096, 4096), np.float32), jax.NamedSharding(mesh, jax.P(AXIS))
        )
        settle(earlier, -X, w)
        settle(later, X)
        with allgather_fails(5):
            results = earlier(X, w)
            with pytest.raises(jaxcoll.CollectiveError, match="AllGather"), jaxcoll.typed_errors():
                later(X)
        # Of these, only the run's last call shows an abort.
        last = np.asarray(results[2])
        assert_gathered([*results[:2], np.where(np.isnan(last), results[1], last)])
        assert_gathered(later(X))


def test_an_asynchronous_error_is_reported_once_and_the_gpus_go_on(mesh):
    def reports(_, comm, state):
        ctypes.c_int.from_address(state).value = SYSTEM_ERROR
        return 0

    with settings(transport="nccl"):
        run = sharded(gathers, mesh)
        assert_gathered(run(X))
        raises = pytest.raises(jaxcoll.CollectiveError, match="queued work failed")
        with raises, jaxcoll.typed_errors(), replaced("CommGetAsyncError", reports):
            time.sleep(0.3)
        with jaxcoll.typed_errors():
            assert_gathered(run(X))
