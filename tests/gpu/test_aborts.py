"""Work that is already queued on the GPUs when a rank is late."""

import contextlib
import ctypes
import threading

import jax
import numpy as np
import pytest

import jaxcoll

from .common import AXIS, RANK_2, X, exchanges, settle, sharded
from .lateness import dawdle, late_by, nap

pytestmark = [pytest.mark.gpu, pytest.mark.devices(4)]

ON_TIME = np.zeros(4, np.int32)
LATE = 4  # Seconds, against a timeout of 1.
# Ranks 0 and 3 each receive exactly their capacity.
FILLS_TWO = np.array([[1, 0, 0, 3], [1, 0, 0, 1], [1, 0, 0, 0], [1, 0, 0, 0]])


@pytest.mark.parametrize(
    ("transport", "command_buffers"), [("direct", "off"), ("direct", "on"), ("nccl", "off")]
)
def test_ranks_that_ran_ahead_name_the_one_that_is_late(mesh, transport, command_buffers):
    with jaxcoll.configure(transport=transport, command_buffers=command_buffers):
        run = sharded(lambda x, steps: exchanges(dawdle(exchanges(x, 1), steps), 2), mesh)
        settle(run, X, ON_TIME)
        np.testing.assert_array_equal(run(X, late_by(0.2)), X.transpose(1, 0, 2))
        raises, late = pytest.raises(jaxcoll.CollectiveTimeoutError), late_by(LATE)
        with jaxcoll.configure(timeout=1), raises as caught, jaxcoll.typed_errors():
            pytest.fail(f"read {np.asarray(run(X, late))}")
        assert caught.value.ranks == (2,)
        with jaxcoll.typed_errors():
            np.testing.assert_array_equal(run(X, ON_TIME), X.transpose(1, 0, 2))


def test_a_late_rank_fails_a_run_whose_gpus_nobody_would_wait_for(mesh):
    """It has no loop, and no call that can raise."""
    with jaxcoll.configure(transport="direct"):
        run = sharded(lambda x: exchanges(nap(exchanges(x, 1), 2), 2), mesh)
        settle(run, X)
        raises = pytest.raises(jaxcoll.CollectiveTimeoutError)
        with jaxcoll.configure(timeout=0.5), raises as caught, jaxcoll.typed_errors():
            pytest.fail(f"read {np.asarray(run(X).addressable_data(0))}")
        assert caught.value.ranks == (2,)
        with jaxcoll.typed_errors():
            np.testing.assert_array_equal(run(3 * X), 3 * X.transpose(1, 0, 2))


@contextlib.contextmanager
def rank_2_is_late(mesh, calls):
    """Yields a function to call, in which the others queue `calls` and then time out."""

    def program(x, steps):
        x = dawdle(exchanges(x, 2), steps)
        return jax.lax.fori_loop(0, calls // 2, lambda _, x: exchanges(x, 2), x)

    run = sharded(program, mesh)
    settle(run, X, ON_TIME)
    raises, late = pytest.raises(jaxcoll.CollectiveTimeoutError), late_by(LATE)
    with jaxcoll.configure(timeout=1), raises as caught, jaxcoll.typed_errors():
        yield lambda: run(X, late).block_until_ready()
    assert caught.value.ranks == (2,)
    with jaxcoll.typed_errors():
        np.testing.assert_array_equal(run(X, ON_TIME), X)


@pytest.mark.parametrize("transport", ["direct", "nccl"])
def test_ranks_that_are_blocked_by_full_queues_name_the_one_that_is_late(mesh, transport):
    with jaxcoll.configure(transport=transport), rank_2_is_late(mesh, calls=4000) as run:
        run()


@pytest.mark.parametrize("transport", ["direct", "nccl"])
def test_a_timeout_in_one_subgroup_does_not_stall_the_other_later(mesh, transport):
    def program(x, steps):
        x = dawdle(exchanges(x, 2), steps[0])
        return jax.lax.fori_loop(0, 50, lambda _, x: exchanges(x, 2), x)

    grid, spec = (
        jax.sharding.Mesh(mesh.devices.reshape(2, 2), ("rows", AXIS)),
        jax.P(("rows", AXIS)),
    )
    run = jax.jit(jax.shard_map(program, mesh=grid, in_specs=spec, out_specs=spec, check_vma=False))
    x = X.reshape(8, -1)
    with jaxcoll.configure(transport=transport):
        settle(run, x, ON_TIME)
        raises = pytest.raises(jaxcoll.CollectiveTimeoutError)
        with jaxcoll.configure(timeout=1), raises, jaxcoll.typed_errors():
            run(x, late_by(LATE)).block_until_ready()
        with jaxcoll.typed_errors():
            for _ in range(10):
                np.testing.assert_array_equal(run(x, ON_TIME), x)


def load_and_unload_a_module():
    """As JAX does for a program. It waits for kernels with the driver and Python locked."""
    cuda, context, module = ctypes.PyDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    code = b".version 7.0\n.target sm_50\n.address_size 64\n.visible .entry nothing() { ret; }"
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuModuleLoadData(ctypes.byref(module), code) == 0
    assert cuda.cuModuleUnload(module) == 0


@pytest.mark.parametrize("transport", ["direct", "nccl"])
def test_an_abort_ends_the_kernels_that_a_locked_driver_waits_for(mesh, transport):
    with jaxcoll.configure(transport=transport), rank_2_is_late(mesh, calls=4) as run:
        loader = threading.Timer(0.4, load_and_unload_a_module)
        loader.start()
        try:
            run()
        finally:
            loader.join()


@pytest.fixture
def routed(mesh):
    """A program whose alltoallv is launched before the host has seen its counts."""

    def program(x, counts, steps):
        x = dawdle(jaxcoll.alltoall(x, AXIS, 0, 0), steps)
        return jaxcoll.alltoallv(x, counts, AXIS, capacity=4, fill_value=-1)

    def assert_works():
        with jaxcoll.typed_errors():
            rows, counts = run(X, FILLS_TWO, ON_TIME)
        sent = X.transpose(1, 0, 2)
        np.testing.assert_array_equal(rows[0], sent[:, 0])
        np.testing.assert_array_equal(rows[1:3], -1)
        np.testing.assert_array_equal(rows[3], [*sent[0, 1:], sent[1, 1]])
        np.testing.assert_array_equal(counts, FILLS_TWO.T)

    with jaxcoll.configure(transport="direct"):
        run = sharded(program, mesh)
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
    with jaxcoll.configure(timeout=1), raises as caught, jaxcoll.typed_errors():
        routed(X, FILLS_TWO, late_by(LATE))
    assert caught.value.ranks == (2,)


@pytest.mark.parametrize("transport", ["direct", "nccl"])
def test_calls_left_by_a_foreign_error_are_not_matched_with_later_ones(mesh, transport):
    def refuse(x, fails):
        if fails:
            raise RuntimeError("not ours")
        return x

    def program(x, fails):
        return exchanges(jax.pure_callback(refuse, jax.typeof(x), exchanges(x, 1), fails), 2)

    with jaxcoll.configure(transport=transport, timeout=2):
        run, nobody = sharded(program, mesh), np.zeros(4, bool)
        settle(run, X, nobody)
        # JAX raises the lowest rank's error.
        with pytest.raises(jaxcoll.AbortedError, match="position 2"), jaxcoll.typed_errors():
            run(X, RANK_2).block_until_ready()
        with jaxcoll.configure(timeout=20):
            np.testing.assert_array_equal(run(3 * X, nobody), 3 * X.transpose(1, 0, 2))
