"""What the ops lower to, and how their programs are cached and run."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxcoll
from conformance import catalog
from conformance.cases import assert_same, numbers

from .programs import per_device, stacked

AXIS = "devices"


def lowered_text(mesh, platform, spec):
    """Of every op and its gradient."""
    calls = catalog.one_of_each(mesh.size)

    def body(xs):
        def both(call, x):
            counts = {key: value[0] for key, value in call.counts.items()}
            y, pull_back = jax.vjp(lambda x: call.data(AXIS, x, counts), x)
            return y.ravel(), pull_back(y)[0].ravel()

        return [both(*own) for own in zip(calls, xs, strict=True)]

    program = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=P(AXIS)))
    scale = mesh.size if spec else 1
    xs = [np.zeros((scale * call.shape[0], *call.shape[1:]), np.float32) for call in calls]
    with jaxcoll.configure(transport="auto"):
        return program.trace(xs).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.devices(2)
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("spec", [P(AXIS), P()], ids=["varying", "replicated"])
def test_ops_lower_to_our_custom_calls_and_no_collective_or_callback(mesh, platform, spec):
    text = lowered_text(mesh, platform, spec)
    targets = re.findall(r"custom_call @([\w.]+)", text)
    assert len(targets) >= 2 * len(catalog.OPS) - 2
    assert [target for target in targets if not target.startswith("jaxcoll_")] == []
    assert re.findall(r"stablehlo\.(?:all_\w+|reduce_scatter|collective_\w+)|callback", text) == []


@pytest.mark.devices(1)
def test_group_of_one_rank_communicates_nothing(mesh):
    def body(x):
        calls = [call for call in catalog.one_of_each(1) if not call.counts]
        return [call(AXIS, x[: call.shape[0]], {}) for call in calls]

    assert "custom_call @jaxcoll_" not in per_device(body, mesh).lower(np.ones((1, 2, 3))).as_text()


@pytest.mark.faults
@pytest.mark.devices(2)
def test_pytree_is_one_call_and_an_unused_call_is_removed(mesh):
    def body(x):
        jaxcoll.broadcast(x, AXIS)
        return jaxcoll.allgather({"a": x, "b": [x.astype(np.int8), x[0]]}, AXIS)

    text = per_device(body, mesh).lower(np.ones((2, 3), np.float32)).compile().as_text()
    assert len(re.findall('custom_call_target="jaxcoll_(?:mesh|captured)', text)) == 1


def test_a_result_may_replace_its_operand_in_a_larger_array(mesh):
    n = mesh.size

    def update(i, x):
        return x.at[i].set(jaxcoll.alltoall(x[i], AXIS, 0, 0))

    x = np.arange(n * 3 * n * 64, dtype=np.float32).reshape(n, 3, n, 64)
    run = per_device(lambda x: jax.lax.fori_loop(0, 3, update, x), mesh)
    for _ in range(3):
        np.testing.assert_array_equal(run(x), x.swapaxes(0, 2))


def test_threads_that_run_the_same_and_different_programs(mesh):
    n = mesh.size

    def make(calls):
        def body(xs, counts):
            return [call(AXIS, *own) for call, *own in zip(calls, xs, counts, strict=True)]

        return calls, per_device(body, mesh)

    programs = [make(catalog.one_of_each(n)[start::2]) for start in (0, 1)]

    def work(thread):
        calls, program = programs[thread % 2]
        counts = [stacked(call.counts_by_rank(n)) for call in calls]
        for turn in range(15):
            xs = [numbers(n, call.shape, seed=100 * thread + turn) for call in calls]
            expected = [stacked(call.expect(x)) for call, x in zip(calls, xs, strict=True)]
            assert_same(program(list(map(np.stack, xs)), counts), expected)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_many_runs_queued_without_waiting(mesh):
    n = mesh.size
    shift = per_device(lambda x: jaxcoll.permute(x, AXIS, catalog.ring(n)) + 1, mesh)
    x = start = np.stack(numbers(n, (5,)))
    independent = []
    for i in range(301):
        x = shift(x)
        independent.append(shift(start + i))
    assert_same(x, np.roll(start, 301, 0) + 301)
    assert_same(independent, [np.roll(start, 1, 0) + i + 1 for i in range(301)])


CACHED = """
import json, sys
import jax, numpy as np
import jaxcoll

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
mesh = jax.sharding.Mesh(np.array(jax.devices(sys.argv[2])[:2]), ("i",))

@jax.jit
@jax.shard_map(mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
def program(x, counts):
    rows, _ = jaxcoll.alltoallv(x, counts, "i", capacity=3, on_overflow="drop")
    return rows + jaxcoll.broadcast(x, "i", root=1)

result = program(np.arange(6, dtype=np.int32), np.int32([1, 2, 1, 0])).tolist()
print(json.dumps([result, "/jax/compilation_cache/cache_hits" in events]))
"""


@pytest.mark.devices(2)
def test_program_from_the_persistent_cache_runs_in_a_new_process(mesh, tmp_path):
    command = [sys.executable, "-c", CACHED, tmp_path, mesh.devices[0].platform]
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    for hit in (False, True):
        output = subprocess.check_output(command, env=environment, timeout=100)
        assert json.loads(output) == [[3, 7, 5, 4, 6, 5], hit]
