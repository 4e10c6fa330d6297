"""Marks a GPU program's large calls that have matrix products to run beside.

Such a call goes on XLA's stream for collectives, and XLA's scheduler starts it early and awaits it
late. Any other stays on the main stream, where it can be captured and may take more of the GPU.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from jaxcoll._jax import versions
from jaxcoll._lowering import carriers
from jaxcoll._lowering.custom_call import CustomCall, is_fully_manual, tensor
from jaxcoll._lowering.patterns import nbytes
from jaxcoll._lowering.survey import Surveyor, call_of, rewriter

# Up to here, a `direct` call takes about as long as changing streams.
BRIEF_BYTES = 1 << 20
STREAM = ("_xla_stream_annotation", "collective")
# With less to hide it, a call loses more by having few multiprocessors, and no capture.
_FLOPS_A_BYTE = 500
# XLA schedules their bodies by themselves.
_CLOSED = ("scan", "while", "cond")


def marked(jaxpr: Any, surveyor: Surveyor) -> Any:
    """The same object if no call is to overlap."""
    survey = surveyor.survey(jaxpr)
    # There the host waits for calls, or the user has chosen their streams, or their capture.
    is_plain = not (survey.conditional or survey.features & {"callback", "compute_on", "while"})
    groups = {call.group for call in survey.calls}
    wanted = all(group.same_program and group.command_buffers is not True for group in groups)
    if not (survey.flops and is_plain and wanted and versions.at_least(0, 11)):
        return jaxpr

    def mark(jaxpr: Any, outside: int) -> Any:
        if not surveyor.survey(jaxpr).calls:
            return jaxpr
        equations = list(jaxpr.eqns)
        for i, flops in _independent(equations, surveyor).items():
            equation, flops = equations[i], flops + outside
            if call := call_of(equation):
                sides = equation.invars, equation.outvars
                size = max(
                    sum(nbytes(carriers.carrier(v.aval, None)) for v in side) for side in sides
                )
                if size > BRIEF_BYTES and flops >= _FLOPS_A_BYTE * size:
                    params = equation.params | {"call": dataclasses.replace(call, overlaps=True)}
                    equations[i] = equation.replace(params=params)
                continue
            if equation.primitive.name == "shard_map":
                flops //= equation.params["mesh"].size
            flops *= equation.primitive.name not in _CLOSED
            # Few different values, so that a function that is called often is still lowered once.
            inherited = 1 << flops.bit_length() >> 1
            equations[i] = within(equation, inherited)
        changed = any(new is not old for new, old in zip(equations, jaxpr.eqns, strict=True))
        return jaxpr.replace(eqns=equations) if changed else jaxpr

    within = rewriter(mark)
    return mark(jaxpr, 0)


def goes_aside(custom_call: CustomCall, ctx: Any) -> bool:
    # jax 0.11 awaits a call with several results at once, whatever could run beside it.
    gains = len(custom_call.result_types) == 1 or versions.at_least(0, 12)
    return custom_call.transfer.call.overlaps and gains and is_fully_manual(ctx)


def build_aside(custom_call: CustomCall, ctx: Any, target: str) -> Sequence[Any]:
    """As `CustomCall.build`, in a function of its own that has the stream.

    XLA cannot fuse slices into that. With fences in its place, the call would be awaited at once.
    """
    dialect: Any = func  # Its stubs lack these constructors.
    module, results = ctx.module_context, list(map(tensor, custom_call.result_types))
    signature = ir.FunctionType.get([value.type for value in custom_call.operands], results)
    function = dialect.FuncOp("jaxcoll_aside", signature, visibility="private", ip=module.ip)
    module.symbol_table.insert(function)
    with ir.InsertionPoint(body := function.add_entry_block()):
        inner = dataclasses.replace(custom_call, operands=list(body.arguments))
        func.return_(list(inner.build(ctx, target)))
    call = dialect.CallOp(function, list(custom_call.operands))
    marks = dict([STREAM], inlineable="false")
    call.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(
        {key: ir.StringAttr.get(value) for key, value in marks.items()}
    )
    return list(call.results)


def _independent(equations: list[Any], surveyor: Surveyor) -> dict[int, int]:
    """For each equation with calls: the work of those that neither feed it nor need it."""
    work = list(map(surveyor.flops_of, equations))
    # Sets of equations are bits.
    products = sum(1 << i for i, flops in enumerate(work) if flops)
    related = [0] * len(equations)
    for forward in (True, False):
        reached: dict[int, int] = {}
        for i in range(len(equations))[:: 1 if forward else -1]:
            sides = equations[i].invars, equations[i].outvars
            known, onward = sides if forward else sides[::-1]
            own = functools.reduce(int.__or__, (reached.get(id(v), 0) for v in known), 1 << i)
            reached |= {id(v): reached.get(id(v), 0) | own for v in onward}
            related[i] |= own

    @functools.cache
    def total(free: int) -> int:
        return sum(flops for flops, bit in zip(work, f"{free:b}"[::-1], strict=False) if bit == "1")

    calls = (i for i, equation in enumerate(equations) if surveyor.has_calls(equation))
    return {i: total(products & ~related[i]) for i in calls}
