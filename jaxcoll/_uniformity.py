"""Whether all devices of a mesh program are sure to make the same calls in the same order.

If so, their agreement is settled when the program is compiled, and GPU ranks may run ahead of each
other. They can part ways in a `cond` or a `while_loop`, or when only some of them raise.
"""

import weakref
from collections.abc import Callable
from typing import Any

from jaxcoll import _jax_compat
from jaxcoll._jax_compat import Primitive
from jaxcoll._wire import Rows, Slices

# For each collective's primitive, the `wire` that it was defined with.
wires: dict[Primitive, Callable[..., dict[str, Any]]] = {}

_verdicts: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def program_is_uniform(devices: int) -> bool:
    """In a lowering rule, of the whole program, which runs on that many devices."""
    _, jaxpr, _ = _jax_compat.program_being_lowered()
    if jaxpr not in _verdicts:
        _verdicts[jaxpr] = _is_uniform(jaxpr, devices, conditional=False, seen=set())
    return _verdicts[jaxpr]


def _is_uniform(jaxpr: Any, devices: int, conditional: bool, seen: set[tuple[int, bool]]) -> bool:
    if (id(jaxpr), conditional) in seen:
        return True
    seen.add((id(jaxpr), conditional))
    for equation in jaxpr.eqns:
        if equation.primitive in wires and (conditional or _some_may_raise(equation, devices)):
            return False
        branches = conditional or equation.primitive.name in ("cond", "while")
        for inner in _jax_compat.jaxprs_in_params(equation.params):
            if not _is_uniform(inner, devices, branches, seen):
                return False
    return True


def _some_may_raise(equation: Any, devices: int) -> bool:
    if equation.params["call"].group.size == devices:
        return False
    avals = [variable.aval for variable in equation.invars]
    pattern = wires[equation.primitive](*avals, **equation.params)["pattern"]
    return isinstance(pattern, Rows | Slices) and (not pattern.drops or bool(pattern.alarm))
