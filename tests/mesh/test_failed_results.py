"""No way of reading gives a result of a failed call, under default settings."""

import threading

import jax
import numpy as np
import pytest
from jax.experimental import io_callback

import jaxcoll
from conformance.cases import assert_same
from jaxcoll._jax import versions

from .programs import per_device

pytestmark = [pytest.mark.faults, pytest.mark.devices(4)]

AXIS = "devices"
X = np.arange(4 * 4 * 8, dtype=np.float32).reshape(4, 4, 8)


def exchange(x, counts):
    return jaxcoll.alltoallv(x, counts, AXIS, capacity=4)[0]


def dispatch(x, ids):
    options = {"num_experts": 4, "rank_capacity": 4, "on_overflow": "drop"}
    return jaxcoll.moe.dispatch(x, ids[:, None], AXIS, **options)[0]


def changed(values, index, value):
    values = values.copy()
    values[index] = value
    return values


# With its good argument, each op sends row j of every rank to rank j.
ONES, IDS = np.ones((4, 4), np.int32), np.tile(np.arange(4, dtype=np.int32), (4, 1))
FAULTS = {
    "overflow": (exchange, ONES, changed(ONES, 1, [1, 1, 2, 0]), jaxcoll.CapacityError),
    "bad expert id": (dispatch, IDS, changed(IDS, (1, 2), 4), jaxcoll.UsageError),
}
READS = {
    "block_until_ready": jax.block_until_ready,
    "asarray": np.asarray,
    "device_get": jax.device_get,
    **{f"shard {i}": lambda y, i=i: np.asarray(y.addressable_data(i)) for i in range(4)},
    "a later program": lambda y: np.asarray(y + 1),
}


class Step:
    def __init__(self, mesh, op, good, bad, kind):
        self._program = per_device(lambda x, how: 2 * op(x, how), mesh)
        self._good, self._bad, self._kind = good, bad, kind

    def succeed(self, x):
        result = self._program(x, self._good)
        assert_same(result, 2 * x.swapaxes(0, 1))
        return result

    def fail(self, read):
        with pytest.raises(Exception) as caught:
            read(self._program(X, self._bad))
        assert type(jaxcoll.diagnose(caught.value)) is self._kind, caught.value


@pytest.fixture(params=FAULTS.values(), ids=FAULTS)
def step(request, mesh):
    return Step(mesh, *request.param)


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_reading_raises_in_the_first_run_and_in_later_ones(step, read):
    # From its third run on, a program on GPUs may be captured.
    for run in range(3):
        step.fail(read)
        step.succeed(X + run)


def test_a_failed_run_does_not_fail_later_ones_through_an_ordered_callback(mesh):
    seen, program = [], per_device(exchange, mesh)

    @jax.jit
    def logged(x, counts):
        y = program(x, counts)
        io_callback(lambda total: seen.append(float(total)), None, y.sum(), ordered=True)
        return y

    for run in range(3):
        with pytest.raises(jaxcoll.CapacityError), jaxcoll.typed_errors():
            logged(X, FAULTS["overflow"][2]).block_until_ready()
        assert_same(logged(X + run, ONES), (X + run).swapaxes(0, 1))
    jax.effects_barrier()
    assert seen == [(X + run).sum() for run in range(3)]


@pytest.mark.skipif(versions.at_least(0, 11), reason="JAX itself waits for such a program")
def test_an_ordered_callback_may_wait_for_the_thread_that_has_called_its_program(mesh):
    if mesh.devices[0].platform != "cpu":
        pytest.skip("a GPU's callback runs within the call")
    called, program, seen = threading.Event(), per_device(exchange, mesh), []

    @jax.jit
    def fed(x, counts):
        io_callback(lambda: seen.append(called.wait(10)), None, ordered=True)
        return program(x, counts)

    result = fed(X, ONES)
    called.set()
    assert_same(result, X.swapaxes(0, 1))
    jax.effects_barrier()
    assert seen == [True]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_orbax_save_raises_and_leaves_the_last_checkpoint_whole(step, tmp_path, asynchronous):
    ocp = pytest.importorskip("orbax.checkpoint")
    options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=asynchronous)

    def save(number, result):
        with ocp.CheckpointManager(tmp_path, options=options) as manager:
            manager.save(number, args=ocp.args.StandardSave({"result": result}))

    for run in range(3):
        good = step.succeed(X + run)
    save(1, good)
    step.fail(lambda result: save(2, result))
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        assert manager.all_steps() == [1]
        restored = manager.restore(1, args=ocp.args.StandardRestore({"result": good}))
    assert_same(restored["result"], 2 * (X + 2).swapaxes(0, 1))
