"""Who is measured inside a JAX program: jaxcoll's transports, lax, and a plain copy."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxcoll

from .workloads import Workload, on_cpu

AXIS = "devices"

# step(x, counts) gives the result, and the counts for the next call.
Step = Callable[[Any, jax.Array | None], tuple[Any, jax.Array | None]]

# XLA's default list, and its collectives.
_CAPTURE = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,COLLECTIVES",
    "xla_gpu_graph_min_graph_size": 1,
}


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    step: Callable[[Workload], Step | None]  # None if it does not have the op.
    instruction: str  # A pattern that the compiled program has at least once for each call.
    settings: dict[str, str] = dataclasses.field(default_factory=dict)
    compiler_options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def lower(self, function: Any, *arguments: Any) -> jax.stages.Lowered:
        """jaxcoll reads its settings while a call is traced."""
        if self.settings:
            jaxcoll.configure(**self.settings)
        return function.lower(*arguments)


def _jaxcoll_step(workload: Workload) -> Step:
    op, options = getattr(jaxcoll, workload.op), workload.options
    if workload.counts is not None:
        return lambda x, counts: op(x, counts, AXIS, **options)
    return lambda x, _: (op(x, AXIS, **options), None)


def ragged_exchange(x: jax.Array, counts: jax.Array, capacity: int) -> tuple[jax.Array, jax.Array]:
    """alltoallv in lax. One all_gather tells every rank all sizes and offsets."""
    rank, everyone = lax.axis_index(AXIS), lax.all_gather(counts, AXIS)
    places, received = (everyone.cumsum(0) - everyone)[rank], everyone[:, rank]
    output = jnp.zeros((capacity, *x.shape[1:]), x.dtype)
    starts = counts.cumsum() - counts
    rows = lax.ragged_all_to_all(x, output, starts, counts, places, received, axis_name=AXIS)
    return rows, received


def _lax_step(workload: Workload) -> Step | None:
    options = workload.options
    if workload.is_tree:
        return None  # A collective for each leaf: their chain takes minutes to compile.
    if options.get("on_overflow") == "raise":
        return None  # It would be the same program as for "drop".
    if workload.op == "alltoallv":
        if on_cpu():
            return None  # XLA has no ragged_all_to_all there.
        return lambda x, counts: ragged_exchange(x, counts, len(x))
    op = {
        "broadcast": lambda x: lax.psum(jnp.where(lax.axis_index(AXIS) == 0, x, 0), AXIS),
        "allgather": lambda x: lax.all_gather(x, AXIS, **options),
        "alltoall": lambda x: lax.all_to_all(x, AXIS, **options),
        "allreduce": lambda x: lax.psum(x, AXIS),
        "reducescatter": lambda x: lax.psum_scatter(x, AXIS, **options),
    }[workload.op]
    return lambda x, _: (op(x), None)


def _pbroadcast_step(workload: Workload) -> Step | None:
    return (
        (lambda x, _: (lax.pbroadcast(x, (AXIS,), 0), None)) if workload.op == "broadcast" else None
    )


def copy_step(workload: Workload) -> Step:
    """Reads and writes every byte once. The barrier keeps XLA from fusing the chain."""
    return lambda x, _: (lax.optimization_barrier(x + 1), None)


def _ours(name: str) -> Contender:
    transport, *variants = name.split("+")
    settings = {
        "transport": transport,
        "command_buffers": "on" if "buffers" in variants else "off",
        "checks": "off" if "unchecked" in variants else os.environ.get("JAXCOLL_CHECKS", "on"),
    }

    def step(workload: Workload) -> Step | None:
        captured = workload.options.get("on_overflow") != "raise"
        return _jaxcoll_step(workload) if captured or "buffers" not in variants else None

    instruction = _COLLECTIVE if transport == "xla" else 'custom_call_target="jaxcoll_'
    return Contender(name, step, instruction, settings)


_COLLECTIVE = (
    r" (all-reduce|all-gather|(ragged-)?all-to-all|reduce-scatter|collective-\w+)(-start)?\("
)
COPY = Contender("copy", copy_step, r" fusion\(")
_PEERS = {
    "lax": Contender("lax", _lax_step, _COLLECTIVE),
    "lax+buffers": Contender("lax+buffers", _lax_step, _COLLECTIVE, compiler_options=_CAPTURE),
    "lax+pbroadcast": Contender("lax+pbroadcast", _pbroadcast_step, _COLLECTIVE),
}
DEFAULTS = {
    "cpu": ["lax", "host", "host+unchecked", "copy"],
    "gpu": [
        *_PEERS,
        "nccl",
        "direct",
        "direct+buffers",
        "direct+unchecked",
        "auto",
        "cupy",
        "copy",
    ],
}
OURS = ("auto", "nccl", "direct", "host", "xla")
KNOWN = (
    *_PEERS,
    *(name + variant for name in OURS for variant in ("", "+buffers", "+unchecked")),
    "cupy",
    "copy",
)


def in_jax(name: str) -> Contender | None:
    """The contender of this name, unless it is one that runs outside JAX or only copies."""
    return _ours(name) if name.partition("+")[0] in OURS else _PEERS.get(name)
