"""One process of a `jax.distributed` job whose mesh spans it. Prints the checks that passed.

Arguments: the coordinator's address, the number of processes, this one's index, the platform, and
its number of CPU devices.
"""

import contextlib
import functools
import gc
import os
import sys
import time
from collections import OrderedDict
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jaxcoll
from jaxcoll._jax import gloo_pairs_by_run
from jaxcoll._joining import tuning
from jaxcoll._runtime import failures

address, processes, index, platform, devices = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", int(devices))
jax.distributed.initialize(address, int(processes), int(index), local_device_ids=[0])
jaxcoll.configure(timeout=40)
tuning._MOST_SECONDS = 2

DEVICES = np.array(jax.devices(platform))
N = len(DEVICES)
LINE = jax.sharding.Mesh(DEVICES[::-1], ("i",))
LOCAL = jax.sharding.Mesh([d for d in LINE.devices if d.process_index == int(index)], ("j",))
X = np.arange(N * N * 3, dtype=np.float32).reshape(N, N, 3)


def program(function, mesh=LINE):
    """Takes arrays whose first axis is the device. Gives only local results."""
    spec = P(mesh.axis_names)

    def body(*blocks):
        return function(*(block[0] for block in blocks))[None]

    compiled = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec))

    def run(*arrays):
        sharding = jax.NamedSharding(mesh, spec)
        placed = [jax.make_array_from_callback(a.shape, sharding, a.__getitem__) for a in arrays]
        shards = compiled(*placed).block_until_ready().addressable_shards
        return {shard.index[0].start: np.asarray(shard.data)[0] for shard in shards}

    return run


def expect(results, expected):
    assert results
    for position, result in results.items():
        np.testing.assert_array_equal(result, expected[position])


def values_and_gradients():
    def there_and_back(x):
        rows, counts = jaxcoll.alltoallv(x, [1] * N, "i", capacity=N + 2)
        back, _ = jaxcoll.alltoallv(rows * rows, counts, "i", capacity=N)
        return back.sum()

    expect(program(lambda x: jaxcoll.alltoall(x, "i", 0, 0))(X), X.transpose(1, 0, 2))
    expect(program(lambda x: jaxcoll.allgather(x, "i", axis=-1))(X), [X.transpose(1, 2, 0)] * N)
    expect(program(lambda x: x + jaxcoll.broadcast(x, "i", root=1))(X), X + X[1])
    expect(program(jax.grad(there_and_back))(X), 2 * X)


def equal_calls_reached_in_different_orders():
    @jax.jit
    def total(x):
        return jaxcoll.allreduce(x, "i")

    def delayed(x, steps):
        busy = lax.fori_loop(0, steps, lambda _, a: jnp.sin(a), jnp.zeros(2000) + x[0, 0])
        return x + (busy[0] > 1e9)

    def both(x):
        odd = lax.axis_index("i") % 2
        return x * 0 + total(delayed(x, 300 * odd)) - total(delayed(2 * x, 300 * (1 - odd)))

    run = program(both)
    for _ in range(10):
        expect(run(X), [-X.sum(0)] * N)


def programs_that_only_one_process_keeps():
    kept = []
    for step in range(2):
        run = program(lambda x, step=step: x * step + jaxcoll.allreduce(x, "i"))
        expect(run(X), X * step + X.sum(0))
        if jax.process_index() == 0:
            kept.append(run)
        else:
            del run
            jax.clear_caches()
            gc.collect()


def overflow_raises_everywhere():
    run = program(lambda x, counts: jaxcoll.alltoallv(x, counts, "i", capacity=N)[0])
    even, crowded = np.ones((N, N), np.int32), np.zeros((N, N), np.int32)
    crowded[:, 1] = N
    for _ in range(2):
        with pytest.raises(jaxcoll.CapacityError) as caught, jaxcoll.typed_errors():
            run(X, crowded)
        assert caught.value.ranks == (1,)
        expect(run(X, even), X.transpose(1, 0, 2))


def failure_releases_other_groups():
    for first, second in ["ab", "ba"]:

        def steps(x, counts, first=first, second=second):
            rows, _ = jaxcoll.alltoallv(x, counts, first, capacity=2 * N)
            return x * 0 + jaxcoll.allreduce(rows.sum(), second)

        run = program(steps, jax.sharding.Mesh(DEVICES.reshape(2, N // 2), ("a", "b")))
        size = 2 if first == "a" else N // 2
        good = np.zeros((N, size), np.int32)
        bad = good.copy()
        bad[0, 0] = -1
        for _ in range(2):
            start = time.monotonic()
            with pytest.raises(jaxcoll.UsageError, match="negative"), jaxcoll.typed_errors():
                run(X, bad)
            assert time.monotonic() - start < 30
            expect(run(X, good), X * 0)


def skipped_call_is_never_matched_with_the_next_run():
    def maybe(x, takes_part):
        return lax.cond(takes_part, lambda: x + jaxcoll.allreduce(x, "i"), lambda: x)

    run, everyone = program(maybe), np.ones(N, bool)
    in_first_process = np.array([device.process_index == 0 for device in LINE.devices])
    for _ in range(2):  # The first time, in the program's first run.
        with pytest.raises(jaxcoll.MismatchError, match="the end of"), jaxcoll.typed_errors():
            run(X, in_first_process)
        expect(run(10 * X, everyone), 10 * (X + X.sum(0)))
        expect(run(100 * X, everyone), 100 * (X + X.sum(0)))


def different_programs_never_meet():
    def train(x):
        return x + jaxcoll.allreduce(x, "i")

    def evaluate(x):
        return x - jaxcoll.allreduce(x, "i")

    def of_ordered_keys(keys):
        return lambda x: x + jaxcoll.allreduce(OrderedDict.fromkeys(keys, x), "i")["a"]

    def named(name):
        return lambda x: x + jaxcoll.allreduce(x, "i", name=name)

    for pair in [
        (train, evaluate),
        (of_ordered_keys("ab"), of_ordered_keys("ba")),
        (named("loss"), named("accuracy")),
    ]:
        runs = list(map(program, pair))
        differ = pytest.raises(jaxcoll.MismatchError, match="different programs")
        with differ, jaxcoll.typed_errors():
            runs[jax.process_index()](X)
        expect(runs[0](X), X + X.sum(0))


def no_process_waits_in_the_compiler_for_one_that_will_not_come():
    def product(shift=0.5, prints=False, columns=3):
        def step(x):
            if prints:
                jax.debug.callback(lambda _: None, x)
            y = jnp.dot(x[:, :columns].T, x, precision="highest")
            return y + jaxcoll.allreduce(x, "i").sum(0) + shift

        return program(step)

    def tunes_alone(run):
        with mock.patch.object(tuning._log.logger, "warning") as warning:
            run()
        return warning.called

    def differ(run):
        with pytest.raises(jaxcoll.MismatchError, match="different prog"), jaxcoll.typed_errors():
            run(X)

    first, total = jax.process_index() == 0, X.transpose(0, 2, 1) @ X + X.sum((0, 1))
    with mock.patch.object(tuning, "_shares_tuning", lambda _: True):
        with mock.patch.object(tuning, "_MOST_SECONDS", 10):
            usual, shift = product(), 1.5 + first
            assert not tunes_alone(lambda: expect(usual(X), total + 0.5))
            assert not tunes_alone(lambda: expect((product() if first else usual)(X), total + 0.5))
            assert not tunes_alone(lambda: expect(product(shift)(X), total + shift))
        assert tunes_alone(lambda: differ(product(columns=2) if first else usual)) == first
        assert tunes_alone(lambda: differ(product(columns=1 if first else 2)))
        expect(product(columns=2)(X), total[:, :2] + 0.5)
    if platform != "cpu":
        differ(product(prints=first))


def program_that_was_not_in_a_mistake_stays_in_step():
    """XLA numbers the runs of `first` and `twin` in one sequence."""

    def summing(name, factor):
        return program(lambda x: x + factor * jaxcoll.allreduce(x, "i", name=name))

    first, twin, other = summing("first", 3), summing("twin", 3), summing("other", 5)
    expect(first(X), X + 3 * X.sum(0))
    with pytest.raises(jaxcoll.MismatchError, match="different programs"), jaxcoll.typed_errors():
        [twin, other][jax.process_index()](X)
    for x in (2 * X, 3 * X):
        expect(first(x), x + 3 * x.sum(0))


def collective_of_xla_does_not_hang_after_different_programs():
    if platform != "cpu":  # The processes share a GPU, which XLA may refuse.
        return
    both = program(lambda x: x + lax.psum(x * jaxcoll.allreduce(x, "i"), "i"))
    other = program(lambda x: 7 * x + jaxcoll.allreduce(x, "i"))
    with pytest.raises(jaxcoll.MismatchError, match="different programs"), jaxcoll.typed_errors():
        [both, other][jax.process_index()](X)
    refusal = pytest.raises(jaxcoll.MismatchError, match="different numbers of times")
    with refusal if gloo_pairs_by_run() else contextlib.nullcontext(), jaxcoll.typed_errors():
        expect(both(X), X + X.sum(0) ** 2)


def collective_of_xla_does_not_hang_where_one_process_prints():
    if platform != "cpu":
        return
    mesh = jax.sharding.Mesh(DEVICES.reshape(2, -1), ("across", "within"))

    def step(x, axis):
        if jax.process_index() == 0:
            jax.debug.callback(lambda _: None, x)
        return lax.psum(x, axis) + jaxcoll.allreduce(x, "across")

    ones = np.ones(N, np.float32)
    expect(program(functools.partial(step, axis="within"), mesh)(ones), ones * (N // 2 + 2))
    refusal = pytest.raises(jaxcoll.MismatchError, match="compiled it differently")
    with refusal if gloo_pairs_by_run() else contextlib.nullcontext(), jaxcoll.typed_errors():
        expect(program(functools.partial(step, axis="across"), mesh)(ones), ones * 4)


def new_program_after_an_overflow_in_one_process():
    mesh = jax.sharding.Mesh(DEVICES.reshape(2, N // 2), ("data", "expert"))

    def with_capacity(capacity):
        def step(x, counts):
            total = jaxcoll.allreduce(x, "data")
            return x[0] * 0 + jaxcoll.alltoallv(total, counts, "expert", capacity=capacity)[0][0]

        return program(step, mesh)

    def inputs(step):
        return np.repeat([step, step * 1000], N // 2).astype(np.float32)[:, None] * np.ones(2)

    counts = np.ones((N, N // 2), np.int32)
    crowded = counts.copy()
    crowded[: N // 2] = 2 * (np.arange(N // 2) == 0)
    with pytest.raises(jaxcoll.CapacityError), jaxcoll.typed_errors():
        with_capacity(N // 2)(inputs(1), crowded)
    roomy = with_capacity(N)
    for step in (2, 3, 4):
        expect(roomy(inputs(step), counts), [1001 * step] * N)


def callback_that_raises_in_one_process():
    def checked(flag):
        if flag:
            raise KeyError("no batch")
        return np.float32(1)

    def step(x, flag):
        one = jax.pure_callback(checked, jax.ShapeDtypeStruct((), np.float32), flag)
        return x + jaxcoll.allreduce(x * one, "i")

    run = program(step)
    for scale in (10, 100):
        with pytest.raises(Exception, match=r"no batch|error of its own"):
            run(X, np.arange(N) == 0)
        expect(run(scale * X, np.zeros(N, bool)), scale * (X + X.sum(0)))
    assert not failures.unseen(), failures.unseen()


@jax.jit
@jax.shard_map(mesh=LOCAL, in_specs=P(), out_specs=P("j"), check_vma=False)
def load(x, count):
    slow = lax.fori_loop(0, 100, lambda _, x: jnp.sin(x), x).max() > 9
    counts = jnp.full(LOCAL.size, count + slow)
    return x + 0 * jaxcoll.alltoallv(x[0], counts, "j", capacity=LOCAL.size)[0][0]


def batch(value, fails):
    """XLA:CPU does not start a run whose input has failed."""
    x = np.full((1, 1 << 16), value, np.float32)
    parts = [shard.data for shard in load(x, 1 + fails).addressable_shards]
    sharding = jax.NamedSharding(LINE, P("i"))
    return jax.make_array_from_single_device_arrays((N, x.size), sharding, parts)


def compiled_sum(factor):
    def body(x):
        return factor * x + jaxcoll.allreduce(x, "i", name=f"times {factor}")

    step = jax.jit(jax.shard_map(body, mesh=LINE, in_specs=P("i"), out_specs=P("i")))
    return step.lower(batch(0, False)).compile()


def first_value(array):
    return np.asarray(array.addressable_data(0))[0, 0]


def run_that_one_process_skips_is_never_paired():
    if platform != "cpu":
        return
    for value in range(1, 9):
        fails = value in (1, 4, 6)
        if value in (1, 4):  # The program is new, and then compiled again.
            jax.clear_caches()
            step = compiled_sum(1)
        failure = pytest.raises(jax.errors.JaxRuntimeError, match=r"Capacity|a later one has begun")
        with failure if fails else contextlib.nullcontext():
            total = step(batch(value, fails and jax.process_index() == 1))
            assert first_value(total) == value * (N + 1)


def skipped_run_that_leads_to_different_programs():
    if platform != "cpu":
        return
    first, second = compiled_sum(11), compiled_sum(13)
    assert first_value(first(batch(1, False))) == N + 11
    skips = jax.process_index() == 1
    with pytest.raises(jax.errors.JaxRuntimeError, match="Capacity" if skips else "different prog"):
        first_value(first(batch(2, skips)))
    if skips:
        with pytest.raises(jax.errors.JaxRuntimeError, match="different programs"):
            first_value(second(batch(2, False)))
    with pytest.raises(jax.errors.JaxRuntimeError, match="equally often"):
        first_value(first(batch(3, False)))
    assert first_value(first(batch(4, False))) == 4 * (N + 11)


def chained_steps_fail_at_one_call_in_every_process():
    """XLA:CPU runs a small program, or one with a callback, within its dispatch if it can."""
    if platform != "cpu":
        return
    slowly = jax.jit(lambda x: x + (jnp.sin(x.sum() + jnp.arange(10**7)).max() > 9))

    def inputs(value):
        x = np.full((1, N), value, np.float32)
        parts = [jax.device_put(x, device) for device in LOCAL.devices]
        parts = list(map(slowly, parts)) if jax.process_index() else jax.block_until_ready(parts)
        return jax.make_array_from_single_device_arrays(
            (N, N), jax.NamedSharding(LINE, P("i")), parts
        )

    def add_up(x, count, large):
        if large:
            x += (jnp.full((64, 64), x[0, 0]) @ jnp.eye(64)).max() < 0
        if large and jax.process_index() == 0:
            jax.debug.callback(lambda _: None, x)
        return x + jaxcoll.alltoallv(x[0], jnp.full(N, count), "i", capacity=N)[0].sum()

    for large in (False, True):
        body = functools.partial(add_up, large=large)
        step = jax.jit(jax.shard_map(body, mesh=LINE, in_specs=(P("i"), P()), out_specs=P("i")))
        outcomes = []
        for value, count in enumerate([1, 1, -1, 1, 1, 1], 1):
            try:
                y = step(inputs(value), count)
                outcomes.append(float(first_value(step(y, 1))) / (N + 1) ** 2)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                outcomes.append(type(jaxcoll.diagnose(error)))
        assert outcomes == [1, 2, jaxcoll.UsageError, 4, 5, 6], outcomes
    jax.effects_barrier()


def different_calls_are_found_before_the_timeout():
    def diverge(x, odd):
        return x + lax.cond(
            odd, lambda: jaxcoll.broadcast(x, "i"), lambda: jaxcoll.allreduce(x, "i")
        )

    run = program(diverge)
    with pytest.raises(jaxcoll.MismatchError, match="none can go on"), jaxcoll.typed_errors():
        run(X, np.arange(N) == N - 1)
    expect(run(X, np.ones(N, bool)), X + X[0])


def lost_process_is_named():
    run = program(lambda x: jaxcoll.allgather(x, "i"))
    expect(run(X), [X] * N)
    if jax.process_index() == 1:
        print("lost_process_is_named", flush=True)
        time.sleep(0.5)
        os._exit(0)
    with pytest.raises(jaxcoll.PeerLostError) as caught, jaxcoll.typed_errors():
        run(X)
    assert [LINE.devices[rank].process_index for rank in caught.value.ranks] == [1]


for check in [
    values_and_gradients,
    equal_calls_reached_in_different_orders,
    programs_that_only_one_process_keeps,
    overflow_raises_everywhere,
    failure_releases_other_groups,
    skipped_call_is_never_matched_with_the_next_run,
    run_that_one_process_skips_is_never_paired,
    different_programs_never_meet,
    no_process_waits_in_the_compiler_for_one_that_will_not_come,
    program_that_was_not_in_a_mistake_stays_in_step,
    collective_of_xla_does_not_hang_after_different_programs,
    collective_of_xla_does_not_hang_where_one_process_prints,
    new_program_after_an_overflow_in_one_process,
    callback_that_raises_in_one_process,
    skipped_run_that_leads_to_different_programs,
    chained_steps_fail_at_one_call_in_every_process,
    different_calls_are_found_before_the_timeout,
    lost_process_is_named,
]:
    check()
    print(check.__name__, flush=True)
# JAX's own shutdown would wait for the lost process.
os._exit(0)
