"""Calls meet only if they are of one step, from one origin, and no wait in vain lasts."""

import logging.handlers
import subprocess
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import jaxcoll

from .common import assert_errors, error_of

BIG = 1 << 18  # Elements. A program of this size runs asynchronously.
ASTRAY = "out of step"


def outcome(function, *arguments, **options):
    """The first number of the result, or jaxcoll's error, or the name of another."""
    try:
        return float(np.ravel(function(*arguments, **options))[0])
    except Exception as error:
        return jaxcoll.diagnose(error) or type(error).__name__


def recover(comm):
    assert comm.resync(comm.rank) == comm.size - 1
    assert jaxcoll.allreduce(comm.rank, comm) == sum(range(comm.size))


def on_threads(**functions):
    """Runs each on a thread of its name, and gives their results."""
    results = {}

    def work(name):
        results[name] = functions[name]()

    threads = [threading.Thread(target=work, args=(name,), name=name) for name in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_extra_step_does_not_meet_another_line(trio, wrap):
    def rank(comm):
        loss = wrap(lambda x: jaxcoll.allreduce(x, comm, op="mean"))
        accuracy = wrap(lambda x: jaxcoll.allreduce(x, comm, op="mean"))
        results = []
        for _ in range(2):
            results += [outcome(loss, 3.0 * comm.rank) for _ in range(2 if comm.rank else 3)]
            results.append(outcome(accuracy, 99.0))
        recover(comm)
        return results, outcome(loss, 6.0 * comm.rank)

    line = rank.__code__.co_firstlineno
    for results, afterwards in trio.run(rank):
        assert (results[:2], afterwards) == ([3, 3], 6)
        origins = f":{line + 1})", f":{line + 2})"
        assert_errors(results[2:], jaxcoll.MismatchError, *origins, "name=", "comm.resync")
        assert results[2].ranks == (0,)


@pytest.mark.parametrize("compiled", [False, True])
def test_rank_that_skips_the_end_of_a_step_is_not_left_a_step_ahead(trio, compiled):
    def rank(comm):
        def step(x, skips):
            total = jaxcoll.allreduce(x, comm)
            if not skips:
                jaxcoll.allgather(x, comm)
            return total

        step = jax.jit(step, static_argnums=1) if compiled else step
        fault = (1, 0 if compiled else 1)
        results = [outcome(step, 10.0**i, (comm.rank, i) == fault) for i in range(5)]
        recover(comm)
        return results

    for results in trio.run(rank):
        assert all(y == 3 * 10**i for i, y in enumerate(results) if isinstance(y, float))
        assert_errors(results[2:], jaxcoll.MismatchError, ASTRAY)


def test_ranks_with_lines_of_their_own_meet(trio):
    def rank(comm):
        results = []
        for step in range(3):
            if comm.rank == 0:
                results.append(float(jaxcoll.broadcast(step + 1.0, comm)))
                comm.barrier()
            else:
                results.append(float(jaxcoll.broadcast(0.0, comm)))
                comm.barrier()
        return results

    assert trio.run(rank) == [[1, 2, 3]] * 3


@pytest.mark.parametrize("name", [None, "weights"])
def test_ranks_that_swap_lines_need_a_name(trio, name):
    def rank(comm):
        def share(root):
            if comm.rank == root:
                return jaxcoll.replicate(np.float32(root + 1), comm, root=root, name=name)
            return jaxcoll.replicate(None, comm, root=root, name=name)

        results = [outcome(share, root) for root in range(2)]
        recover(comm)
        return results

    first, second = zip(*trio.run(rank), strict=True)
    assert first == (1, 1, 1)
    if name:
        assert second == (2, 2, 2)
    else:
        assert_errors(second, jaxcoll.MismatchError, ASTRAY)


def test_files_of_one_name_in_two_packages_are_two_origins(trio):
    def rank(comm):
        def load(package):
            module = {"__package__": package, "jaxcoll": jaxcoll}
            exec(compile("f = lambda *a: jaxcoll.allreduce(*a)", "util.py", "exec"), module)
            return module["f"]

        train, evaluate = load("train"), load("evaluate")
        results = [outcome(f, 1.0, comm) for f in (train, train if comm.rank else evaluate)]
        recover(comm)
        return results

    first, second = zip(*trio.run(rank), strict=True)
    assert first == (3, 3, 3)
    assert_errors(second, jaxcoll.MismatchError, ASTRAY)


def test_names_are_compared_with_checks_off(trio):
    def rank(comm):
        previous = jaxcoll.configure(checks="off")
        try:
            unique_id = jaxcoll.replicate(None if comm.rank else jaxcoll.unique_id(), comm)
            own = jaxcoll.Communicator(unique_id, 3, comm.rank, device=comm.device)
        finally:
            jaxcoll.configure(**previous)
        with own:
            named = outcome(jaxcoll.allreduce, 1.0, own, name=["a", "a", "b"][comm.rank])
            unnamed = outcome(jaxcoll.allreduce, 1.0, own, name=["c", "c", None][comm.rank])
            barrier = error_of(own.barrier, name=["d", "d", "e"][comm.rank])
            assert jaxcoll.allreduce(own.rank, own, name="loss") == 3
            assert jaxcoll.history()[-1].description.endswith("name='loss'")
            # Rank 2 has missed this one, so its call is not the others' second.
            return named, unnamed, barrier, outcome(jaxcoll.allreduce, 1.0, own, name="a")

    named, unnamed, barrier, late = zip(*trio.run(rank), strict=True)
    assert_errors(named, jaxcoll.MismatchError, "name='a'", "name='b'", "still usable")
    assert_errors(unnamed, jaxcoll.MismatchError, "name='c'", "rank 2 differs")
    assert_errors(barrier, jaxcoll.MismatchError, "name='d'", "name='e'")
    assert_errors(late, jaxcoll.MismatchError, ASTRAY)


def test_names_are_compared_on_a_mesh_and_show_in_profiles(mesh):
    def program(names):
        def local(x):
            branches = [lambda x, n=n: jaxcoll.allgather(x, "devices", name=n) for n in names]
            return jax.lax.switch(jax.lax.axis_index("devices") % len(names), branches, x)

        specs = jax.P("devices")
        return jax.jit(jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=specs))

    x = jnp.arange(float(mesh.size))
    lines = program(["tokens"]).lower(x).compile().as_text().splitlines()
    assert any("custom-call" in line and "/tokens/" in line for line in lines)
    assert_errors([error_of(program(["a", "b"]), x)], jaxcoll.MismatchError, "name='a'", "name='b'")


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_racing_threads_never_mix_their_sums(trio, wrap):
    def rank(comm):
        total = wrap(lambda x: jaxcoll.allreduce(x, comm))
        assert total(jnp.ones(BIG))[0] == 3

        def sums(value, delay):
            time.sleep(delay)
            return [outcome(total, jnp.full(BIG, value)) for _ in range(5)]

        late = 0.3 * (comm.rank == 0)
        results = on_threads(a=lambda: sums(1.0, late), b=lambda: sums(100.0, 0.3 - late))
        recover(comm)
        return results["a"] + results["b"]

    errors = [error for results in trio.run(rank) for error in results]
    assert_errors(errors, jaxcoll.MismatchError, "thread 'a'", "thread 'b'", "comm.split")


def test_thread_of_another_name_joins_a_named_call_or_a_message(trio):
    def rank(comm):
        def work():
            got = jaxcoll.exchange({(comm.rank + 1) % 3: 1.0}, {(comm.rank - 1) % 3: 0.0}, comm)
            return float(jaxcoll.allreduce(comm.rank + sum(got.values()), comm, name="joint"))

        return work() if comm.rank else on_threads(helper=work)["helper"]

    assert trio.run(rank) == [6] * 3


def test_threads_with_communicators_of_their_own_may_cross(trio):
    if trio.run(lambda comm: comm.device.platform) != ["cpu"] * 3:
        pytest.skip("a GPU runs the calls of all threads one after another")

    def rank(comm):
        with comm.split(0) as first, comm.split(0) as second:

            def total(own, value, delay):
                time.sleep(delay)
                return outcome(jaxcoll.allreduce, value + comm.rank, own)

            late = 2.5 * (comm.rank == 0)
            return on_threads(
                a=lambda: total(first, 1.0, late), b=lambda: total(second, 100.0, 2.5 - late)
            )

    assert trio.run(rank) == [{"a": 6, "b": 303}] * 3


def faulty_step(comm, fault):
    """A step that sums its value, and that fails if it is told to."""

    def raise_if(bad):
        if bad:
            raise OSError("the disk is full")
        return np.float32(0)

    zero = jax.ShapeDtypeStruct((), np.float32)

    @jax.jit
    def with_callback(x, bad):
        if fault == "between":
            jaxcoll.barrier(None, comm)
            return jaxcoll.allreduce(x + io_callback(raise_if, zero, bad, ordered=True), comm)
        return jaxcoll.allreduce(x + jax.pure_callback(raise_if, zero, bad), comm)

    @jax.jit
    def product(x, w):
        return jaxcoll.allreduce(x * w, comm)

    def reduce(x, op):
        return jaxcoll.allreduce(x, comm, op=op)

    traced = jax.jit(reduce, static_argnums=1)

    def step(value, bad):
        x = jnp.full(BIG if fault == "unread callback" else 2, value, np.float32)
        if fault in ("eager", "tracing"):
            return (reduce if fault == "eager" else traced)(x, "summ" if bad else "sum")
        if fault == "shapes":
            return product(x, jnp.ones(3 if bad else 2))
        if fault == "deleted":
            w = jnp.ones(2)
            if bad:
                w.delete()
            return product(x, w)
        result = with_callback(x, bad)
        return 0 if bad and fault == "unread callback" else result

    return step


FAULTS = {
    "eager": "UsageError",
    "tracing": "UsageError",
    "shapes": "TypeError",
    "deleted": "deleted",
    "callback": "the disk is full",
    "unread callback": "the disk is full",
    "between": "the disk is full",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_rank_that_abandons_a_call_is_found_and_stays_found(trio, fault):
    def rank(comm):
        step = faulty_step(comm, fault)
        results = [outcome(step, 10**i, (comm.rank, i) == (1, 1)) for i in range(6)]
        resumed = comm.resync(3 + (comm.rank == 1))
        return results, outcome(step, 10**resumed, False)

    results, resumed = zip(*trio.run(rank), strict=True)
    assert [own[0] for own in results] == [3] * 3
    assert resumed == (30000,) * 3
    # The rank's next program may raise the callback's error once more.
    errors = results[0][1:] + results[1][3:] + results[2][1:]
    assert_errors(errors, jaxcoll.MismatchError, ASTRAY, FAULTS[fault], "comm.resync")
    assert not isinstance(results[1][2], float)
    assert {error.ranks for error in errors} == {(1,)}


@pytest.mark.parametrize("fault", ["eager", "tracing", "shapes", "deleted", "callback"])
def test_ranks_that_fail_alike_stay_in_step(trio, fault):
    def rank(comm):
        step = faulty_step(comm, fault)
        return [outcome(step, 10**i + comm.rank, i == 1) for i in range(4)]

    for results in trio.run(rank):
        assert not isinstance(results[1], float)
        assert (results[0], results[3]) == (6, 3003)


def test_ranks_that_abandon_different_numbers_of_calls_are_found(trio):
    def rank(comm):
        step = faulty_step(comm, "eager")
        results = [outcome(step, 10**i, i < 1 + (comm.rank == 2)) for i in range(3)]
        recover(comm)
        return results[-1]

    assert_errors(trio.run(rank), jaxcoll.MismatchError, ASTRAY)


def test_resync_fails_the_calls_of_ranks_that_are_yet_to_call_it(trio):
    def rank(comm):
        errors = []
        if comm.rank == 1:
            errors = [error_of(jaxcoll.allreduce, 1.0, comm) for _ in range(2)]
        if comm.rank == 2:
            errors = [error_of(jaxcoll.recv, 1.0, comm, 0)]
        recover(comm)
        return errors

    _, collective, message = trio.run(rank)
    assert_errors(collective + message, jaxcoll.MismatchError, ASTRAY, "comm.resync()")


@pytest.mark.parametrize("check", ["debug_nans", "debug_infs"])
@pytest.mark.parametrize("who", ["one", "all", "one before"])
def test_function_that_jax_repeats_meets_no_other_step(trio, check, who):
    def rank(comm):
        @jax.jit
        def step(x, before, after):
            top = 0.0 if check == "debug_nans" else 1.0
            first = top / before
            return jaxcoll.allreduce(x + first, comm) - 3 * top, top / after

        def total(i):
            before = float(i > 0 or (who, comm.rank) != ("one before", 1))
            after = float(i > 0 or (who == "one" and comm.rank != 1))
            with getattr(jax, check)(True):
                return step(*jnp.float32([10**i, before, after]))[0]

        results = [outcome(total, i) for i in range(3)]
        recover(comm)
        return results

    results = trio.run(rank)
    if who == "all":
        assert results == [["FloatingPointError", 30, 300]] * 3
    else:
        errors = [error for own in results for error in own[1:]]
        assert_errors(errors, jaxcoll.MismatchError, ASTRAY)
    if who == "one":
        assert (results[0][0], results[2][0]) == (3, 3)
        assert "jax_debug_nans" in str(results[0][1])


def test_eager_call_whose_result_is_nan_is_not_repeated(trio):
    def rank(comm):
        comm.barrier()
        with jax.debug_nans(True):
            nan = [np.inf, -np.inf, 0][comm.rank]
            results = [outcome(jaxcoll.allreduce, np.float32(x), comm) for x in (1, nan, 2, nan, 3)]
        return results, jaxcoll.history()[-6].op

    expected = [3, "FloatingPointError", 6, "FloatingPointError", 9]
    assert trio.run(rank) == [(expected, "comm.barrier()")] * 3


def test_failed_pair_that_ends_a_program_on_some_ranks_is_found(trio):
    def rank(comm):
        @jax.jit
        def step(x, message):
            if comm.rank < 2:
                jaxcoll.exchange({1 - comm.rank: message}, {1 - comm.rank: message}, comm)
            return jaxcoll.allreduce(x, comm)

        results = [outcome(step, 10.0**i, jnp.ones(1 + comm.rank * (i == 0))) for i in range(3)]
        recover(comm)
        return results

    results = trio.run(rank)
    assert_errors([results[0][0], results[1][0]], jaxcoll.MismatchError, "which expects")
    assert_errors(results[0][1:] + results[1][1:] + results[2], jaxcoll.MismatchError, ASTRAY)


def test_message_of_a_later_step_is_refused_and_all_learn_of_it(trio):
    def rank(comm):
        def step(i):
            if comm.rank == 0:
                return jaxcoll.send(10.0**i, comm, 1, tag=0 if i else "x") or 0
            return jaxcoll.recv(0.0, comm, 0)

        steps = [range(3), range(2), []][comm.rank]
        results = [outcome(step, i) for i in steps][-2:]
        results.append(outcome(jaxcoll.allreduce, 1.0, comm))
        recover(comm)
        return results

    errors = [error for results in trio.run(rank) for error in results]
    assert len(errors) == 7
    assert_errors(errors, jaxcoll.MismatchError, ASTRAY, "comm.resync")


def test_failure_in_a_part_that_ends_a_program_is_found_in_the_whole(trio):
    def rank(comm):
        with comm.split(comm.rank // 2) as part:

            @jax.jit
            def step(x, count):
                jaxcoll.alltoallv(jnp.ones(4), jnp.full(part.size, count), part, capacity=2)
                return jaxcoll.allreduce(x, comm)

            results = [outcome(step, 10.0**i, 1 + (i == 1)) for i in range(4)]
            assert jaxcoll.allreduce(1, part) == part.size
        recover(comm)
        return results

    results = trio.run(rank)
    assert [own[0] for own in results] == [3] * 3
    assert_errors([results[0][1], results[1][1]], jaxcoll.CapacityError)
    assert_errors(results[0][2:] + results[1][2:] + results[2][1:], jaxcoll.MismatchError, ASTRAY)


@pytest.mark.parametrize("kind", ["collectives", "compiled", "messages", "ring of pairs"])
def test_ranks_that_wait_on_different_communicators_name_both_calls(trio, kind):
    def rank(comm):
        if kind == "ring of pairs":
            parts = [comm.split(0 if (comm.rank - i) % 3 < 2 else None) for i in range(3)]
            own = parts[comm.rank]
        else:
            parts = [comm.split(0, name=name) for name in ("left", "right")]
            own = parts[comm.rank // 2]

        def call(x):
            if kind == "messages":
                return jaxcoll.recv(x, own, (comm.rank + 1) % 3)
            return (jaxcoll.allgather if comm.rank == 2 else jaxcoll.allreduce)(x, own)

        error = error_of(jax.jit(call) if kind == "compiled" else call, jnp.ones(BIG))
        comm.barrier()
        for part in filter(None, parts):
            part.close()
        return error

    names = {
        "ring of pairs": ["allgather", "allreduce"],
        "messages": ["'left'", "'right'", "recv"],
    }.get(kind, ["'left'", "'right'", "allgather", "allreduce"])
    assert_errors(trio.run(rank), jaxcoll.MismatchError, "different communicators", *names)


def test_cycle_that_another_thread_can_break_is_only_logged(trio):
    def rank(comm):
        log = logging.handlers.BufferingHandler(10)
        logging.getLogger("jaxcoll").addHandler(log)
        with comm.split(0, name="left") as left, comm.split(0, name="right") as right:

            def join_in():
                deadline = time.monotonic() + 30
                while not log.buffer and time.monotonic() < deadline:
                    time.sleep(0.1)
                jaxcoll.allreduce(1.0, left, name="a")

            helper = threading.Thread(target=join_in, name="helper")
            if comm.rank == 2:
                helper.start()
            else:
                assert jaxcoll.allreduce(1.0, left, name="a") == 3
            assert jaxcoll.allreduce(10.0, right, name="b") == 30
            if comm.rank == 2:
                helper.join()
        logging.getLogger("jaxcoll").removeHandler(log)
        return [record.getMessage() for record in log.buffer]

    [warning] = trio.run(rank)[2]
    assert all(part in warning for part in ("unless another thread", "'left'", "'right'"))


def test_communicators_that_were_dropped_but_not_closed_warn_at_exit():
    script = """if True:
        import jaxcoll
        comm = jaxcoll.Communicator(jaxcoll.unique_id(), 1, 0)
        held, closed = comm.split(0), comm.split(0)
        closed.close()
        comm.split(0, name="found by name")
        for _ in range(3):
            jaxcoll.allreduce(1, comm.split(0))
        """
    command = [sys.executable, "-W", "default::ResourceWarning", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, check=True)
    assert "ResourceWarning: jaxcoll: 3 of the communicators from split were dropped" in done.stderr
