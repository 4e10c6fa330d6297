"""What programs for GPUs become. XLA compiles and schedules them without one; nothing runs."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import topologies

import jaxcoll
from conformance.test_moe import traced_for_direct
from jaxcoll._jax import versions
from jaxcoll._joining import tuning
from jaxcoll._runtime import own_device

from .common import BOTH, compile_, mapped, runners

pytest.importorskip("jax_cuda13_plugin", reason="needs the dependency group cuda-compiler")
pytestmark = pytest.mark.skipif(not versions.at_least(0, 11), reason="needs jax 0.11")

H100 = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }  dnn_version_info { major: 9  minor: 7 }
gpu_device_info {
  cuda_compute_capability { major: 9 }  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  device_memory_size: 85000000000  memory_bandwidth: 3350000000000
  device_interconnect_info { active_links: 18 }
}
"""
SMALL, LARGE = (16, 8), (4 * 2048, 2048)


@pytest.fixture(scope="module")
def gpus():
    found = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x4")
    return jax.sharding.Mesh(np.reshape(found.devices, (2, 2)), BOTH)


@pytest.fixture
def build(gpus):
    """With `direct` as sure to serve as it is where there are GPUs."""

    def build(body, shape=SMALL, enabled=True, settings=(), **options):
        jaxcoll.enable() if enabled else jaxcoll.disable()
        x = jax.ShapeDtypeStruct(shape, np.float32, sharding=jax.NamedSharding(gpus, P(BOTH)))
        with jaxcoll.configure(**{"transport": "direct", **dict(settings)}):
            return compile_(mapped(body, gpus), x, **options)

    return build


def targets(compiled):
    return re.findall(r'custom_call_target="jaxcoll_(\w+)_v1"', compiled.as_text())


def judge_of(compiled):
    """Its terms, after a check that it is the only one and comes last."""
    *others, last = compiled.as_text().partition("\nENTRY")[2].partition("\n}")[0].split("\n")
    assert "jaxcoll_judge" in last
    assert not any("jaxcoll_judge" in line for line in others)
    return {name: int(value) for name, value in re.findall(r"(\w+) = (\d+) : i64", last)}


def ragged(x):
    indices = [x[0, i : i + 2].astype(int) for i in range(4)]
    return lax.ragged_all_to_all(x, 2 * x, *indices, axis_name="a")


def test_every_collective_is_taken_over(build):
    def body(x):
        return [
            lax.psum((x, x[:1].astype(jnp.bfloat16)), "a"),
            lax.all_gather((x, 2 * x[:2]), "b", axis=1, tiled=True),
            lax.psum_scatter(x, ("b", "a"), scatter_dimension=1, tiled=True),
            lax.all_to_all(x, "a", 1, 0, tiled=True),
            lax.ppermute(x, "b", [(0, 1)]),
            lax.pbroadcast(x, "a", 1),
            ragged(x),
        ]

    compiled = build(body)
    ops = "allreduce allgather reducescatter alltoall permute broadcast ragged_all_to_all"
    assert runners(rows := jaxcoll.explain(compiled)) == {(op, "jaxcoll") for op in ops.split()}
    assert {row.groups for row in rows if row.op == "broadcast"} == {((2, 0), (3, 1))}
    assert judge_of(compiled)["order"] == 0


def test_a_ragged_exchange_gets_its_indices_in_our_order_and_writes_into_its_output(build):
    def body(x):
        indices = [lax.optimization_barrier(jnp.full(2, i, jnp.int32)) for i in (11, 12, 13, 14)]
        return lax.ragged_all_to_all(x, jnp.zeros((6, 8)), *indices, axis_name="a")

    def operands(compiled, opening):
        [line] = [line for line in compiled.as_text().split("\n") if re.search(opening, line)]
        return re.search(r"(?:start|call|all)\((%.*?)\)", re.sub(r"/\*.*?\*/", "", line))[1].split(
            ", "
        ), line

    theirs, _ = operands(build(body, enabled=False), r" ragged-all-to-all(-start)?\(")
    ours, line = operands(build(body), "jaxcoll_mesh_v1")
    x, _, input_offsets, send_sizes, output_offsets, recv_sizes = theirs
    assert ours[:5] == [x, send_sizes, input_offsets, recv_sizes, output_offsets]
    assert "output_to_operand_aliasing={{}: (5, {})}" in line


def layers(x):
    """Each layer gathers its weights."""
    weights = [x[:1024] + i for i in range(3)]
    for weight in weights:
        x = jnp.tanh(x @ lax.all_gather(weight, "a", tiled=True))
    return x


def test_overlap_and_peak_memory_are_kept(build):
    options = {"compiler_options": {"xla_gpu_enable_latency_hiding_scheduler": True}}
    options["compiler_options"]["xla_gpu_all_gather_combine_threshold_bytes"] = 1
    theirs, ours = (build(layers, LARGE, enabled, **options) for enabled in (False, True))
    overlapping = [row.overlaps for row in jaxcoll.explain(theirs)]
    assert any(overlapping)
    assert [(row.overlaps, row.runner) for row in jaxcoll.explain(ours)] == [
        (one, "jaxcoll") for one in overlapping
    ]
    streams = re.findall(r'call-start\(.*_xla_stream_annotation="collective"', ours.as_text())
    assert len(streams) == sum(overlapping) == ours.as_text().count("max_sms = 16 :")
    assert set(targets(ours)) == {"mesh", "judge"}  # Calls on two streams are not captured.
    memory = [one.memory_analysis().temp_size_in_bytes for one in (theirs, ours)]
    assert memory[1] <= 1.02 * memory[0]


def test_our_own_large_calls_overlap_in_gradients_too_and_take_few_multiprocessors(build):
    def gradient(gather):
        def loss(weights, x):
            for weight in weights:
                x = jnp.tanh(x @ gather(weight, "a", tiled=True))
            return x.sum()

        return lambda x: jax.grad(loss)([x[:1024] + i for i in range(3)], x)

    ours, theirs = (
        build(gradient(gather), LARGE, enabled=False)
        for gather in (jaxcoll.allgather, lax.all_gather)
    )
    overlapping = [row.op for row in jaxcoll.explain(ours) if row.overlaps]
    assert len(overlapping) == ours.as_text().count("max_sms = 16 :")
    assert overlapping.count("allgather") >= 3  # Two forward; a gradient keeps its op's name.
    assert set(targets(ours)) == {"mesh", "judge"}
    memory = [one.memory_analysis().temp_size_in_bytes for one in (theirs, ours)]
    assert memory[1] <= 1.02 * memory[0]


@pytest.fixture
def gpu_processes(monkeypatch):
    """A process for each GPU. Only this one exists."""
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(own_device, "memory_address", lambda device: 0)
    monkeypatch.setattr(tuning, "_all_compile", lambda *_: True)
    found = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x4x1")
    with jaxcoll.configure(transport="nccl"):
        yield jax.sharding.Mesh(np.reshape(found.devices, (2, 2)), BOTH)


@pytest.mark.parametrize("devices", ["gpus", "gpu_processes"])
def test_our_own_calls_start_in_the_order_in_which_they_are_needed(request, devices):
    gpus = request.getfixturevalue(devices)

    def loss(weights, x):
        for weight in weights:
            x = jnp.tanh(x @ jaxcoll.allgather(weight, "a", tiled=True))
        return x.sum()

    def array(rows):
        sharding = jax.NamedSharding(gpus, P(BOTH))
        return jax.ShapeDtypeStruct((4 * rows, 2048), np.float32, sharding=sharding)

    step = jax.shard_map(jax.grad(loss), mesh=gpus, in_specs=P(BOTH), out_specs=P(BOTH))
    lowered = jax.jit(step).lower([array(1024)] * 6, array(4096))
    compiled = lowered.compile({"xla_gpu_enable_latency_hiding_scheduler": True})
    # Nothing can run beside the first gather, or the last gradient's sum.
    # jax 0.12 has one call in flight at a time, and makes most gathers ahead of all compute.
    overlapping = sum(row.overlaps for row in jaxcoll.explain(compiled))
    assert overlapping >= (5 if versions.at_least(0, 12) else 10)
    text = compiled.as_text()
    started = re.findall(r"(%\S+) = [^\n]* call-start\(", text)
    assert len(started) >= 2
    assert started == re.findall(r" call-done\((%[^)]+)\)", text)


@pytest.mark.parametrize(
    ("body", "settings"),
    [
        (lambda x: x @ jaxcoll.allgather(x[:1024], "a", tiled=True), {}),
        (lambda x: (x @ x, jaxcoll.allgather(x[:8], "a")), {}),
        (lambda x: (x[:8] @ x, jaxcoll.allgather(x, "a")), {}),
        (lambda x: (x @ x, jaxcoll.allgather(x[:1024], "a")), {"command_buffers": "on"}),
    ],
    ids=["nothing independent", "a small call", "a small product", "captured on request"],
)
def test_our_own_call_stays_on_the_main_stream(build, body, settings):
    text = build(body, LARGE, enabled=False, settings=settings).as_text()
    assert "_xla_stream_annotation" not in text
    assert "max_sms" not in text


def test_a_result_that_replaces_its_operand_in_an_array_has_a_buffer_of_its_own(build):
    def update(i, x):
        part = jaxcoll.alltoall(lax.dynamic_slice_in_dim(x, 512 * i, 512), "a", 0, 0, tiled=True)
        return lax.dynamic_update_slice_in_dim(x, part, 512 * i, 0)

    text = build(lambda x: lax.fori_loop(0, 4, update, x), LARGE, enabled=False).as_text()
    [holder] = [one for one in text.split("\n\n") if "alltoall float32[512,2048]" in one]
    assert "dynamic-update-slice(" not in holder


def experts(x, shared=False, **options):
    ids = lax.top_k(x[:, :8], 2)[1]

    def layer(x, weights):
        tokens, route = jaxcoll.moe.dispatch(x, ids, BOTH, num_experts=8, **options)
        y = jaxcoll.moe.combine(jnp.sin(tokens), route, weights)
        return y + (x @ jnp.tile(x, 32))[:, ::32] if shared else y

    y, pull_back = jax.vjp(layer, x, x[:, :2])
    return y if shared else pull_back(y)


def test_the_experts_rows_cross_in_four_kernels_whatever_the_options(build):
    with traced_for_direct():
        body = functools.partial(experts, align=128, wire_dtype=jnp.float8_e4m3fn)
        text = build(body, LARGE, enabled=False).as_text()
    assert text.count("pattern = 4 :") == 4
    assert "f8e4m3" not in text


def test_combine_overlaps_a_shared_expert(build):
    with traced_for_direct():
        body = functools.partial(experts, shared=True, rank_capacity=5000)
        compiled = build(body, LARGE, enabled=False, settings={"max_sms": 20})
    assert "moe.combine" in [row.op for row in jaxcoll.explain(compiled) if row.overlaps]
    assert "max_sms = 16" not in compiled.as_text()


def test_xlas_merging_is_kept(build):
    def body(x):
        return [lax.psum(jnp.sin(x + i), "a") for i in range(12)]

    assert [(row.bytes, row.runner) for row in jaxcoll.explain(build(body))] == [
        (12 * 128, "jaxcoll")
    ]


def test_a_sum_that_xla_would_make_with_a_kernel_of_its_own_is_taken_over(build):
    def body(x):
        return lax.psum(jnp.sin(x), BOTH)

    options = {"xla_gpu_experimental_use_collective_kernels": "COLLECTIVE_KERNEL_ALL_REDUCE"}
    theirs, ours = (build(body, (16, 1024), on, compiler_options=options) for on in (False, True))
    assert re.search(r"ROOT \S+ = \S+ all-reduce\(", theirs.as_text())  # That of a fusion.
    assert runners(jaxcoll.explain(ours)) == {("allreduce", "jaxcoll")}


def summed_in_a_loop(x):
    return lax.scan(lambda x, _: (lax.psum(x, "a"), None), x, length=3)[0]


def test_small_calls_are_captured_on_the_main_stream(build):
    compiled = build(lambda x: lax.psum(jnp.sin(lax.psum(jnp.cos(x), "a")), "a"))
    assert targets(compiled) == ["bind", "captured_aloof", "captured_aloof", "judge"]
    assert " copy(" not in compiled.as_text()


def test_small_calls_on_nccl_overlap_as_xlas_do(build):
    compiled = build(summed_in_a_loop, settings={"transport": "nccl"})
    [theirs] = jaxcoll.explain(build(summed_in_a_loop, enabled=False))
    assert [row.overlaps for row in jaxcoll.explain(compiled)] == [theirs.overlaps]
    assert targets(compiled) == ["mesh", "judge"]


def test_a_sum_of_a_loops_state_is_not_made_in_place(build):
    text = build(summed_in_a_loop, donate_argnums=0).as_text()
    [operand] = re.findall(r'custom-call\((%[\w.-]+), [^\n]*"allreduce float32', text)
    assert re.search(rf"{re.escape(operand)} = \S+ copy\(", text)


def test_a_branch_has_its_calls_compared_and_what_stays_xlas_gets_gates(build):
    def body(x):
        return lax.pmax(lax.cond(x[0, 0] > 0, lambda: lax.psum(x, "a"), lambda: x), "b")

    compiled = build(body)
    assert [row.runner for row in jaxcoll.explain(compiled)] == ["jaxcoll", "XLA"]
    assert (judge_of(compiled)["order"], judge_of(compiled)["lockstep"]) == (1, 0)
    assert "gate" in targets(compiled)


def test_an_open_loop_is_not_captured(build):
    compiled = build(lambda x: lax.while_loop(lambda x: x.sum() < 9, lambda x: lax.psum(x, "a"), x))
    assert judge_of(compiled)["loops"] == 1
    assert targets(compiled) == ["mesh", "judge"]


def test_our_own_calls_share_one_judge_with_those_taken_over(build):
    compiled = build(lambda x: lax.psum(jnp.sin(jaxcoll.allgather(x, "b")), "a"))
    assert runners(jaxcoll.explain(compiled)) == {
        ("allgather", "jaxcoll"),
        ("allreduce", "jaxcoll"),
    }
    assert judge_of(compiled)["order"] == 0


def test_errors_come_late_only_if_our_own_calls_allow_it_too(build):
    def body(x, own):
        with jaxcoll.configure(late_errors=own):
            return lax.psum(jnp.sin(jaxcoll.allgather(x, "b")), "a")

    for own, theirs in [(True, True), (True, False), (False, True)]:
        compiled = build(functools.partial(body, own=own), settings={"late_errors": theirs})
        assert judge_of(compiled)["late_errors"] == (own and theirs)


def test_what_our_own_calls_terms_do_not_cover_stays_xlas(build):
    def in_a_branch(x):
        x = jaxcoll.allgather(x, "b")
        return lax.cond(x[0, 0, 0] > 0, lambda: lax.psum(x, "a"), lambda: x)

    def beside_compute(x):
        return jaxcoll.allreduce(x[:1], "b"), layers(x)

    for body, shape, reason in [
        (in_a_branch, SMALL, "unchecked"),
        (beside_compute, LARGE, "captured"),
    ]:
        left = [row for row in jaxcoll.explain(build(body, shape)) if row.runner == "XLA"]
        assert left
        assert [row for row in left if reason not in row.reason] == []


def test_a_program_for_processes_that_do_not_exist_stays_xlas(caplog):
    found = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x2x2")
    spec = jax.NamedSharding(jax.sharding.Mesh(found.devices, ("a",)), P("a"))
    jaxcoll.enable()
    compiled = compile_(jnp.sum, jax.ShapeDtypeStruct(SMALL, np.float32, sharding=spec))
    assert runners(jaxcoll.explain(compiled)) == {("allreduce", "XLA")}
    assert "jax.distributed is not initialized" in caplog.text
