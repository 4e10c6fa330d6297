"""The Communicator class, with threads of this process as its ranks."""

import copy
import gc
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxcoll
from jaxcoll import AbortedError, CollectiveTimeoutError, Communicator, MismatchError, UsageError

from .forks import raises


@pytest.fixture(autouse=True)
def cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def alone(**options):
    return Communicator(jaxcoll.unique_id(), 1, 0, **options)


def on_ranks(function, *overrides):
    """`function(comm)` on a rank for each dict of arguments. Gives results or exceptions."""
    common = {"unique_id": jaxcoll.unique_id(), "nranks": len(overrides), "timeout": 20}

    def run(rank):
        arguments = common | {"rank": rank, "device": jax.devices("cpu")[rank]} | overrides[rank]
        try:
            with Communicator(**arguments) as comm:
                return function(comm)
        except jaxcoll.CollectiveError as error:
            return error

    with ThreadPoolExecutor(len(overrides)) as pool:
        return list(pool.map(run, range(len(overrides))))


def test_ring_ids_are_the_lowest_free_and_find_their_communicator():
    with alone() as first, alone(ring_id=2, name="two") as second, alone() as third:
        assert [comm.ring_id for comm in (first, second, third)] == [0, 2, 1]
        assert jaxcoll.get_communicator(2) is jaxcoll.get_communicator("two") is second
        assert (second.rank, second.size, second.transport) == (0, 1, "host")
        assert (first.name, first.parent_ranks, first.device) == (None, None, jax.devices("cpu")[0])
        first.close()
        with raises(UsageError, r"name 0\. This process has ring 2 \('two'\), ring 1"):
            jaxcoll.get_communicator(0)
        with raises(AbortedError, "has been closed"):
            first.barrier()
        with alone() as fourth:
            assert fourth.ring_id == 0


@pytest.mark.parametrize(
    ("odd", "kind", "message"),
    [
        ({"rank": 3}, UsageError, "rank=3 is out of range for nranks=3"),
        ({"rank": 0}, UsageError, "rank 0 is taken twice"),
        ({"rank": "2"}, UsageError, "rank='2' must be an integer"),
        ({"nranks": 4}, MismatchError, "nranks=4"),
        ({"ring_id": 7}, UsageError, "ring_id=7 is in use"),
        ({"ring_id": -1}, UsageError, "ring_id=-1 must be"),
        ({"name": "taken"}, UsageError, "name='taken' is in use"),
        ({"device": 99}, UsageError, "device=99 is not a device"),
        ({"device": "gpu"}, UsageError, "device='gpu' is not a device"),
        ({"timeout": -1}, UsageError, "timeout=-1 is not a positive"),
    ],
)
def test_a_bad_argument_raises_on_every_rank(odd, kind, message):
    with alone(ring_id=7, name="taken"):
        for error in on_ranks(repr, {}, {}, odd):
            assert type(error) is kind and message in str(error)
        with alone() as comm:
            assert comm.ring_id == 0


def test_a_rank_that_never_joins_is_named():
    for error in on_ranks(repr, {"nranks": 3, "timeout": 0.3}, {"nranks": 3}):
        assert type(error) is CollectiveTimeoutError and error.ranks == (2,)


def test_bad_ids():
    good = jaxcoll.unique_id()
    damaged = good[:20] + bytes([good[20] ^ 1]) + good[21:]
    for bad, message in [(b"", "empty"), (good[:-1], "bytes, not"), (damaged, "damaged")]:
        with raises(UsageError, message):
            Communicator(bad, 1, 0)
    with raises(UsageError, "must be bytes, not str"):
        Communicator(good.hex(), 1, 0)
    Communicator(bytearray(good), 1, 0).close()
    with raises(UsageError, "a new id"):
        Communicator(good, 1, 0)
    for host, message in [("0.0.0.0", "wildcard"), (3, "as a string")]:
        with raises(UsageError, message):
            jaxcoll.unique_id(host)


def test_split_orders_by_key_and_a_bad_colour_raises_everywhere():
    def body(comm):
        with raises(UsageError, "color='red' must be an integer", ranks=[1]):
            comm.split("red" if comm.rank == 1 else 0)
        part = comm.split(None if comm.rank == 1 else 5, -comm.rank, name=f"part{comm.rank}")
        if part is None:
            return None
        with part:
            assert jaxcoll.get_communicator(part.name) is part
            return part.parent_ranks, part._share(bytes([comm.rank]))

    expected = ((2, 0), [b"\2", b"\0"])
    assert on_ranks(body, {}, {}, {}) == [expected, None, expected]


def test_host_calls_are_refused_under_jit_and_show_in_the_history():
    with alone(name="kept") as comm:
        with raises(UsageError, r"jaxcoll.barrier\(x, comm\)"):
            jax.jit(comm.barrier)()
        with pytest.raises(TypeError, match="get_communicator"):
            copy.deepcopy(comm)
        jaxcoll.allreduce(np.ones(3, np.float32), comm)
        comm.barrier()
    calls = [call for call in jaxcoll.history() if call.group == "'kept'"]
    assert [(call.number, call.op, call.state) for call in calls] == [
        (1, "allreduce", "done"),
        (2, "comm.barrier()", "done"),
    ]
    assert all(call.source.startswith("test_communicator.py:") for call in calls)


def test_a_ring_id_serves_again_after_abort_but_an_old_program_does_not():
    old = alone(ring_id=3)
    program = jax.jit(lambda x: jaxcoll.allreduce(x, old))
    assert program(1.0) == 1
    old.abort()
    with raises(AbortedError, "rank 0 aborted"):
        program(1.0)
    with alone(ring_id=3) as new:
        with raises(AbortedError, "trace it again"):
            program(1.0)
        assert jax.jit(lambda x: jaxcoll.allreduce(x, new))(2.0) == 2


def test_set_up_is_logged(caplog):
    with caplog.at_level(logging.DEBUG, "jaxcoll"), alone(name="logged"):
        deadline = time.monotonic() + 10
        while "'logged'" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)
    assert "'logged': rank 0 of 1 on CPU device 0, 1 host, transport host" in caplog.text


def test_calls_show_by_name_in_the_profiler(tmp_path):
    with alone() as comm:
        step = jax.jit(lambda x: jaxcoll.allgather(jaxcoll.allreduce(x, comm), comm))
        step(np.ones(4)).block_until_ready()
        with jax.profiler.trace(tmp_path):
            step(np.ones(4)).block_until_ready()
    [path] = tmp_path.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    names = {event.name for plane in planes for line in plane.lines for event in line.events}
    for op in ("allreduce", "allgather"):
        assert any(op in name for name in names), names


def holdings():
    gc.collect()
    time.sleep(1.5)  # Background threads end a moment after their work.
    with open("/proc/self/statm") as statm:
        resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return np.array(
        [len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), resident]
    )


def test_a_thousand_communicators_leak_nothing_even_if_they_are_kept():
    def cycle(count):
        made = []
        for i in range(count):
            made.append(comm := alone())
            comm.barrier()
            comm.abort() if i % 2 else comm.close()
        comm.close()
        return made

    cycle(50)
    before = holdings()
    kept = cycle(1000)
    threads, descriptors, resident = holdings() - before
    assert len(kept) == 1000 and threads <= 0 and descriptors <= 0 and resident < 4 << 20


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", ["communicator", "mesh"])
def test_a_thousand_programs_leak_no_more_than_programs_without_calls(kind):
    mesh = jax.make_mesh(
        (2,), ("i",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )

    def growth(op, count):
        before = holdings()
        for i in range(count):
            if kind == "mesh":
                program = jax.shard_map(
                    lambda x: op(x, "i"), mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")
                )
            else:
                program = lambda x: op(x, comm)  # noqa: E731
            jax.jit(program)(np.ones(2 * i + 2, np.float32)).block_until_ready()
            if i % 50 == 49:
                jax.clear_caches()
        return holdings() - before

    with alone() as comm:
        growth(jaxcoll.allreduce, 300)
        *_, plain = growth(lambda x, group: x + 1, 1000)
        threads, descriptors, resident = growth(jaxcoll.allreduce, 1000)
    assert threads <= 0 and descriptors <= 0 and resident < max(plain, 0) + (4 << 20)
