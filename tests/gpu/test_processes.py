"""The direct transport between processes: whose memory it maps, and ranks that are lost."""

import ctypes
import functools
import logging
import logging.handlers
import os
import re
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcoll
from control.forks import raises

from . import jobs
from .common import AXIS, sharded

pytestmark = pytest.mark.gpu
both_kinds = pytest.mark.parametrize("kind", jobs.KINDS)

LARGE = 1 << 19  # Elements of a call whose peers use its buffers.
GIB = 1 << 30


def logged(function, member, *arguments):
    """What `function` has jaxcoll log."""
    handler, logger = logging.handlers.BufferingHandler(10_000), logging.getLogger("jaxcoll")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    if member.comm:
        member.comm = member.comm.split(0)  # Its set-up is logged too.
    function(member, *arguments)
    time.sleep(0.3)  # Messages come from a thread.
    return "\n".join(f"{record.levelname} {record.getMessage()}" for record in handler.buffer)


def logs(kind, size, function, *arguments, **options):
    return "\n".join(
        jobs.run(kind, size, functools.partial(logged, function), *arguments, **options)
    )


def values(rank, count):
    return np.arange(count, dtype=np.int32) * (rank + 1)


def assert_sums(member, count, runs=3):
    total = member.program(lambda x: x + jaxcoll.allreduce(x, member.group))
    expected = sum(values(rank, count) for rank in [member.rank, *range(member.size)])
    for step in range(runs):
        result = total(values(member.rank, count) + step)
        np.testing.assert_array_equal(result, expected + step * (member.size + 1))


def sums_while_the_pool_grows(member):
    ballast = []
    for count in [LARGE, LARGE + 64, LARGE + 128]:
        assert_sums(member, count)
        # The ranks' pools grow at different times, and the next buffers lie in the newest part.
        ballast += [jnp.zeros(LARGE + 7 * member.rank, np.int32) for _ in range(40 << member.rank)]


@both_kinds
@pytest.mark.parametrize("preallocates", ["true", "false"])
def test_peers_use_xlas_own_buffers(kind, preallocates):
    allocator = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": preallocates,
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.05",
    }
    log = logs(kind, 2, sums_while_the_pool_grows, variables=lambda rank: allocator)
    assert "transport direct" in log and "WARNING" not in log


@both_kinds
@pytest.mark.parametrize("allocator", ["platform", "cuda_async"])
def test_an_allocator_that_cannot_export_falls_back_with_a_warning(kind, allocator):
    def on_one_rank(rank):
        return {"XLA_PYTHON_CLIENT_ALLOCATOR": allocator} if rank else {}

    log = logs(kind, 2, assert_sums, LARGE, variables=on_one_rank)
    assert "WARNING" in log and "transport nccl, since other processes cannot map" in log


def gathers_a_constant(member):
    table = np.random.default_rng(0).integers(1 << 30, size=LARGE // 2, dtype=np.int32)
    run = member.program(lambda x: x + jaxcoll.allgather(table, member.group))
    for step in range(3):
        np.testing.assert_array_equal(run(np.int32(step)), [table + step] * member.size)


@both_kinds
def test_an_operand_outside_the_pool_arrives(kind):
    jobs.run(kind, 2, gathers_a_constant)


def sums_over_two_hosts(member):
    grid = jax.sharding.Mesh(member.mesh.devices.reshape(2, 2), ("across", "within"))
    spec = jax.P(grid.axis_names)

    @jax.jit
    @jax.shard_map(mesh=grid, in_specs=spec, out_specs=spec, check_vma=False)
    def total(x):
        return jaxcoll.allreduce(10 * jaxcoll.allreduce(x, "within"), "across")

    for count in [8, LARGE] * 3:
        own = jax.device_put(values(member.rank, count))
        x = jax.make_array_from_single_device_arrays(
            (4 * count,), jax.NamedSharding(grid, spec), [own]
        )
        np.testing.assert_array_equal(total(x).addressable_data(0), 100 * values(0, count))


def test_a_mesh_of_several_hosts_uses_direct_within_each():
    log = logs("mesh", 4, sums_over_two_hosts, variables=lambda r: {"NCCL_HOSTID": f"h{r // 2}"})
    chosen = sorted(re.findall(r"'(\w+)' .*, 2 GPUs: transport (\w+)", log))
    assert chosen == [("across", "nccl")] * 2 + [("within", "direct")] * 2


def gathers_beside_products(member):
    def loss(gather, weights, x):
        for weight in weights:
            x = jnp.tanh(x @ gather(weight, AXIS, tiled=True))
        return x.sum()

    def gradient(gather, weights, x):
        return jnp.stack(jax.grad(functools.partial(loss, gather))(list(weights), x))

    rng = np.random.default_rng(member.rank)
    weights, x = (rng.normal(0, 0.03, s).astype("f4") for s in [(4, 512, 1024), (4096, 1024)])
    ours = functools.partial(gradient, jaxcoll.allgather)
    compiled = sharded(ours, member.mesh).lower(member.put(weights), member.put(x)).compile()
    assert sum(row.overlaps for row in jaxcoll.explain(compiled)) >= 4
    expected = member.program(functools.partial(gradient, lax.all_gather))(weights, x)
    for run in [member.program(ours)] * 3:
        np.testing.assert_allclose(run(weights, x), expected, atol=1e-2 * abs(expected).max())


@pytest.mark.parametrize("transport", ["direct", "nccl"])
def test_calls_that_overlap_compute_give_the_gradients_of_lax(transport):
    jobs.run(
        "mesh", 2, gathers_beside_products, variables=lambda _: {"JAXCOLL_TRANSPORT": transport}
    )


def runs_different_programs(member):
    programs = [
        member.program(lambda x: jaxcoll.allreduce(x, AXIS)),
        member.program(lambda x: jaxcoll.broadcast(x, AXIS)),
    ]
    x = values(member.rank, 8)
    for program in programs * 3:
        program(x)
    with raises(jaxcoll.MismatchError, r"(?s)different programs.*allreduce.*broadcast", [2]):
        programs[member.rank == 2](x)
    np.testing.assert_array_equal(programs[0](x), 6 * values(0, 8))


def test_processes_that_run_different_programs_raise_and_go_on():
    jobs.run("mesh", 3, runs_different_programs)


def loses_rank_1(member, how, count):
    loop = member.program(
        lambda x: lax.scan(
            lambda x, _: (jaxcoll.allreduce(x, member.group, op="max"), None), x, length=50
        )[0]
    )
    x = values(member.rank, count)
    for _ in range(3):
        np.testing.assert_array_equal(loop(x), values(member.size - 1, count))
    if member.rank == 1:
        threading.Timer(0.3, os.kill, (os.getpid(), how)).start()
    kind = jaxcoll.PeerLostError if how == signal.SIGKILL else jaxcoll.CollectiveTimeoutError
    patience = member.comm._timeout_of(4) if member.comm else jaxcoll.configure(timeout=4)
    with patience:
        with raises(kind, "rank 1", ranks=[1]):
            while True:
                start = time.monotonic()
                np.testing.assert_array_equal(loop(x), values(member.size - 1, count))
        waited = time.monotonic() - start
        smaller = member.comm and member.comm.shrink()
    if smaller:
        assert smaller.transport == "direct"
        assert_sums(jobs.Member(smaller.rank, smaller.size, comm=smaller), count)
    return waited


@both_kinds
@pytest.mark.parametrize(("size", "count"), [(2, 8), (4, LARGE), (8, 8)])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_rank_that_is_lost_in_mid_run_is_named_and_no_result_is_wrong(kind, size, count, how):
    waits = jobs.run(kind, size, loses_rank_1, how, count, lost=[1])
    assert max(waits) < 30  # Half of the timeout that a job starts with.


def overflows_late(member):
    def exchange(x, counts):
        return jaxcoll.alltoallv(x, counts, member.group, capacity=member.size)[0]

    route, fits = member.program(exchange), np.ones(member.size, np.int32)
    x = values(member.rank, 2 * member.size)
    for find in [lambda: route(x, fits), jaxcoll.check] * 2:
        route(x, 2 * fits)
        with raises(jaxcoll.CapacityError, "receives 4 rows"):
            find()
        np.testing.assert_array_equal(route(x, fits), member.rank * np.arange(1, member.size + 1))


@both_kinds
def test_a_late_error_comes_with_the_next_call_or_check(kind):
    jobs.run(kind, 2, overflows_late, variables=lambda rank: {"JAXCOLL_LATE_ERRORS": "on"})


def free_bytes():
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
    return free.value


def outlives_a_peer(member, release):
    assert_sums(member, LARGE)
    pool = int(
        jaxcoll.broadcast(member.comm.device.memory_stats()["pool_bytes"] // GIB, member.comm)
    )
    if member.rank == 0:
        os._exit(0)
    with raises(jaxcoll.PeerLostError, "rank 0"):
        member.comm.barrier()
    time.sleep(2)  # The driver frees what nobody else holds.
    before = free_bytes()
    getattr(member.comm, release)()
    deadline = time.monotonic() + 10
    while free_bytes() - before < pool * GIB / 2 and time.monotonic() < deadline:
        time.sleep(0.05)
    return (free_bytes() - before) / (pool * GIB)


@pytest.mark.parametrize("release", ["close", "shrink"])
def test_a_dead_peers_pool_is_released(release):
    def on_one_gpu(rank):
        large = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.2"}
        return {"CUDA_VISIBLE_DEVICES": "0"} | ({} if rank else large)

    [freed] = jobs.run("communicator", 2, outlives_a_peer, release, variables=on_one_gpu, lost=[0])
    assert freed >= 0.5
