"""Sees to it that a run with calls fails on all its devices, or on none.

A GPU program ends with one more call, which judges the run. On CPU the gates (hlo/) do
that, and the devices must only be told of a callback that raises.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxcoll import _core, _jax
from jaxcoll._jax import programs, runs, versions
from jaxcoll._joining import process_meshes, tuning
from jaxcoll._lowering import merging, overlap, targets
from jaxcoll._lowering.custom_call import SCALAR, custom_call, position
from jaxcoll._lowering.program import Program, current_program, while_lowering
from jaxcoll._lowering.survey import Surveyor
from jaxcoll._runtime.ordering import DeviceOrder

# Of each MLIR module that has been lowered since `install`.
fingerprints = weakref.WeakKeyDictionary[Any, int]()


@functools.cache
def install() -> None:
    """Runs when a call is first traced, and so before one is lowered. `enable` runs it too."""
    programs.around_lowering(_lower_program)
    tuning.install()


def raise_at_dispatch() -> None:
    """Has a run of several processes raise in the same place in each: the call that starts it.

    XLA:CPU would raise there or leave the error in the results, by what else the device is doing.
    One process could then dispatch further steps that another never reaches.
    """
    runs.await_spanning_cpu_runs(targets.GATE)


def _lower_program(
    name: str, jaxpr: Any, devices: Sequence[jax.Device], platforms: Sequence[str], lower: Any
) -> Any:
    surveyor = Surveyor()
    jaxpr = merging.merged(jaxpr, surveyor)
    on_gpu = {"cuda", "gpu"} & set(platforms)
    jaxpr = overlap.marked(jaxpr, surveyor) if on_gpu else jaxpr
    program = Program(name, surveyor.survey(jaxpr), devices)
    with while_lowering(program):
        lowered = lower(_with_end(jaxpr, surveyor) if on_gpu and program.survey.calls else jaxpr)
    if program.survey.calls and not on_gpu:
        lowered.host_callbacks[:] = watch(lowered.host_callbacks, name, program.fingerprint)
    fingerprints[lowered.module] = program.fingerprint
    return lowered


def _with_end(jaxpr: Any, surveyor: Surveyor) -> Any:
    """The judge comes after every result that a call has a part in."""
    touched: set[int] = set()
    for equation in jaxpr.eqns:
        if surveyor.has_calls(equation) or touched.intersection(map(id, equation.invars)):
            touched.update(map(id, equation.outvars))
    results = [v for v in jaxpr.outvars if id(v) in touched and isinstance(v.aval, ShapedArray)]
    effects = {effect for effect in jaxpr.effects if isinstance(effect, DeviceOrder)}
    return programs.pass_through(jaxpr, results, _end_p, effects)


def watch(callbacks: Sequence[Any], name: str, fingerprint: int) -> list[Any]:
    """A CPU program's callbacks, which now end its run on all devices if they raise."""
    return [f if isinstance(f, _Watched) else _Watched(f, name, fingerprint) for f in callbacks]


@dataclasses.dataclass(frozen=True)
class _Watched:
    callback: Callable[..., Any]
    name: str
    fingerprint: int

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self.callback(*arguments)
        except BaseException as error:
            why = f"a callback of {self.name} raised {type(error).__name__} on a device: {error}"
            _core.abandon_runs(self.fingerprint, why)
            raise


def attributes_of(program: Program) -> dict[str, Any]:
    survey = program.survey
    groups = {call.group for call in survey.calls}
    # The group () needs no `shard_map`.
    positions = int(any(group.same_program for group in groups))
    counts = len(groups) == 1 and not survey.conditional and "message" not in survey.features
    return {
        "description": f"the end of {program.name}",
        "source": survey.calls[0].source,
        "program_name": program.name,
        "fingerprint": program.fingerprint,
        "order": int(program.order),
        "watched": int("callback" in survey.features),
        "loops": int("while" in survey.features),
        "lockstep": int("divergence" not in survey.features),
        "late_errors": int(all(group.late_errors for group in groups)),
        "calls": survey.count if counts and survey.count < 2**31 else 0,
        "positions": survey.mesh.size if survey.mesh is not None else positions,
        **process_meshes.attributes(program.devices, "cuda"),
    }


def _judge(ctx: Any, tokens: Sequence[Any], anchor: Any) -> Sequence[Any]:
    attributes = attributes_of(current_program())
    types = [_jax.token_type] * len(tokens) + [SCALAR] * 2
    operands = [*tokens, anchor, position(ctx)]
    return custom_call(
        ctx, targets.JUDGE, operands, types, [SCALAR], attributes, has_side_effect=True
    )


def _pass(ctx: Any, *results: Any) -> Sequence[Any]:
    ctx.set_tokens_out(ctx.tokens_in)
    return results


def _end(ctx: Any, *results: Any) -> Sequence[Any]:
    program = current_program()
    if not program.needs_judge:
        return _pass(ctx, *results)
    *passed, anchor = stablehlo.OptimizationBarrierOp(
        [*results, mlir.ir_constant(np.uint32(0))]
    ).results
    mesh = program.survey.mesh
    if mesh is None or mesh.size == 1:
        _judge(ctx, [token for _, token in ctx.tokens_in.items()], anchor)
        return _pass(ctx, *passed)

    has_streams = "compute_on" in program.survey.features and versions.at_least(0, 11)
    if has_streams or "divergence" in program.survey.features:
        from jaxcoll._lowering.hlo import passes  # Importing protobuf takes a while.

        passes.install("cuda")

    def on_each_device(anchor: Array) -> list[Array]:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            judge = jax.shard_map(
                _judge_p.bind, in_specs=jax.P(), out_specs=jax.P(), check_vma=False
            )
            return [judge(anchor)]

    _jax.trace_into(ctx, on_each_device, [SCALAR], [SCALAR], anchor)
    return _pass(ctx, *passed)


_end_p = Primitive("jaxcoll_end")
_end_p.multiple_results = True
mlir.register_lowering(_end_p, _pass)
mlir.register_lowering(_end_p, _end, "cuda")

_judge_p = Primitive("jaxcoll_judge")
_judge_p.def_abstract_eval(lambda anchor: anchor)
mlir.register_lowering(_judge_p, lambda ctx, anchor: _judge(ctx, [], anchor))
