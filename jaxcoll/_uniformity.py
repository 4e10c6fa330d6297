"""Whether all devices of a mesh program are sure to make the same calls in the same order.

If so, their agreement is settled when the program is compiled, and GPU ranks may run ahead of each
other. They can part ways in a `cond` or a `while_loop`, or when only some of them raise.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

from jaxcoll import _jax_compat
from jaxcoll._call import Call
from jaxcoll._jax_compat import Primitive
from jaxcoll._wire import Rows, Slices, Tokens

# For each collective's primitive, the `wire` that it was defined with.
wires: dict[Primitive, Callable[..., dict[str, Any]]] = {}


@dataclasses.dataclass
class Survey:
    uniform: bool = True
    in_branches: set[Call] = dataclasses.field(default_factory=set)  # The calls under a `cond`.


_surveys: weakref.WeakKeyDictionary[Any, Survey] = weakref.WeakKeyDictionary()


def survey(devices: int) -> Survey:
    """In a lowering rule, of the whole program, which runs on that many devices."""
    _, program, _ = _jax_compat.program_being_lowered()
    if program in _surveys:
        return _surveys[program]
    result = Survey()

    @functools.cache
    def visit(jaxpr: Any, around: frozenset[str]) -> None:
        for equation in jaxpr.eqns:
            if equation.primitive in wires:
                result.uniform &= not around and not _some_may_raise(equation, devices)
                if "cond" in around:
                    result.in_branches.add(equation.params["call"])
            for inner in _jax_compat.jaxprs_in_params(equation.params):
                visit(inner, around | ({equation.primitive.name} & {"cond", "while"}))

    visit(program, frozenset())
    _surveys[program] = result
    return result


def _some_may_raise(equation: Any, devices: int) -> bool:
    if equation.params["call"].group.size == devices:
        return False
    avals = [variable.aval for variable in equation.invars]
    pattern = wires[equation.primitive](*avals, **equation.params)["pattern"]
    if isinstance(pattern, Tokens):
        return bool(pattern.alarm)
    return isinstance(pattern, Rows | Slices) and (not pattern.drops or bool(pattern.alarm))
