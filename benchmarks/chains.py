"""Programs that make one call many times, so that starting a program does not count."""

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from .contenders import AXIS, Contender, Step
from .workloads import Link, Workload, on_cpu

_KEPT_BYTES = 2**32  # The most that a chain's kept results take on one device.


def sharded(function: Callable[..., Any], mesh: Mesh) -> Any:
    specs = {"in_specs": P(AXIS), "out_specs": P(AXIS)}
    return jax.jit(jax.shard_map(function, mesh=mesh, check_vma=False, **specs))


def place(tree: Any, mesh: Mesh) -> Any:
    """Gives each device its part of arrays whose first axis is the rank."""
    joined = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)
    return jax.device_put(joined, NamedSharding(mesh, P(AXIS)))


def arguments(workload: Workload, mesh: Mesh) -> tuple[Any, Any]:
    return place((workload.operands, workload.counts), mesh)


def length(workload: Workload, contender: str = "") -> int:
    """Odd, because two exchanges in a row give the operand back and would prove nothing."""
    # lax's alltoallv takes milliseconds, and XLA keeps buffers for each call in the chain.
    slow = on_cpu() or (workload.op == "alltoallv" and contender.startswith("lax"))
    calls = 101 if workload.bytes <= 2**21 else 9 if slow else 51
    if workload.is_tree:
        calls = min(calls, 51)  # Each leaf costs compile time.
    if workload.link is Link.BARRIER:
        calls = min(calls, max(3, _KEPT_BYTES // workload.bytes))
    return (min(calls, workload.longest_chain()) - 1) | 1


def chain(step: Step, workload: Workload, calls: int) -> Step:
    """Unrolled, since a loop adds kernels of its own. The link is the same for all contenders."""
    link = workload.link

    def with_first(x: jax.Array, value: jax.Array) -> jax.Array:
        update = value.astype(x.dtype).reshape((1,) * x.ndim)
        return lax.dynamic_update_slice(x, update, (0,) * x.ndim)

    @jax.jit  # Traced and lowered once.
    def linked(x: Any, counts: Any) -> tuple[Any, Any]:
        y, counts = step(x, counts)
        if link is Link.FED_OPERAND:
            return with_first(x, lax.optimization_barrier(y).ravel()[-1]), counts
        if link is Link.MARKED_RESULT:
            return with_first(y, lax.axis_index(AXIS)), counts
        return jax.tree.map(lambda a, b: a.reshape(b.shape), y, x), counts

    def program(x: Any, counts: Any) -> tuple[Any, Any]:
        for _ in range(calls - 1):
            x, counts = linked(x, counts)
        return step(x, counts)

    @jax.jit
    def behind_barrier(x: Any) -> tuple[Any, Any]:
        return lax.optimization_barrier((x, step(x, None)[0]))

    def program_that_keeps_results(x: Any, _: None) -> tuple[Any, Any]:
        kept = []
        for _call in range(calls):
            x, y = behind_barrier(x)
            kept.append(y)
        # One more barrier, so that reading them is fused at the end.
        *earlier, last = lax.optimization_barrier(kept)
        return last, jnp.stack([lax.slice(y, (0,) * y.ndim, (1,) * y.ndim) for y in earlier])

    def program_on_a_tree(x: Any, _: None) -> tuple[Any, None]:
        # Cut and joined here, or handing all the leaves to the program would be most of its time.
        leaves, _counts = program(lax.optimization_barrier(jnp.unstack(x)), None)
        return jnp.stack(lax.optimization_barrier(leaves)), None

    if workload.is_tree:
        return program_on_a_tree
    return program_that_keeps_results if link is Link.BARRIER else program


def compile_chain(lowered: jax.stages.Lowered, contender: Contender, calls: int) -> Any:
    compiled = lowered.compile(compiler_options=contender.compiler_options or None)
    found = len(re.findall(contender.instruction, compiled.as_text()))
    if found < calls:
        raise AssertionError(f"the compiler left {found} of the chain's {calls} calls")
    return compiled


def copy_workload(size: int, n: int) -> Workload:
    shape = (max(1, size // 4),)
    return Workload("copy", size, n, shape, Link.RESULT, lambda x: x + np.float32(1))
