"""Joins a mesh's independent small sums into one call, as XLA does with its own.

A sum waits, with all that reads it, until another call needs one of them. What a process only
prints never ends that wait, so CPU processes that differ in this still make the same calls.
"""

import dataclasses
from typing import Any

import jax

from jaxcoll import _jax
from jaxcoll._lowering.patterns import nbytes
from jaxcoll._lowering.survey import Surveyor, rewriter

# Up to here a call's fixed cost counts for much.
_SMALL_BYTES = 1 << 20
# The operands that wait take memory.
_MOST_BYTES = 32 << 20


def merged(jaxpr: Any, surveyor: Surveyor) -> Any:
    """The same object if there is nothing to join."""

    def merge(jaxpr: Any) -> Any:
        if not surveyor.survey(jaxpr).calls:
            return jaxpr
        queue = _Queue()
        for equation in jaxpr.eqns:
            has_calls = surveyor.has_calls(equation)
            queue.add(within(equation) if has_calls else equation, has_calls)
        queue.flush()
        if len(queue.order) == len(jaxpr.eqns):
            # Nothing was joined here, so nothing need move.
            queue.order = queue.given
        unchanged = list(map(id, queue.order)) == list(map(id, jaxpr.eqns))
        return jaxpr if unchanged else jaxpr.replace(eqns=queue.order)

    within = rewriter(merge)
    return merge(jaxpr)


class _Queue:
    def __init__(self) -> None:
        self.given: list[Any] = []
        self.order: list[Any] = []
        self._sums: dict[Any, list[Any]] = {}
        self._bytes = 0
        self._readers: list[Any] = []
        self._awaited: set[Any] = set()  # The ids of the values that wait, and their effects.

    def add(self, equation: Any, has_calls: bool) -> None:
        self.given.append(equation)
        # Reads and writes of a mutable array keep their order, as do ordered callbacks.
        effects = _jax.ordered_effects_of(equation)
        arrays = [v for v in equation.invars if isinstance(v.aval, jax.ref.AbstractRef)]
        waits = not self._awaited.isdisjoint([*map(id, equation.invars), *effects])
        size = _size_of_small_sum(equation)
        if has_calls and (waits or self._bytes + (size or 0) > _MOST_BYTES):
            self.flush()
            waits = False
        if size is not None:
            call = equation.params["call"]
            key = call.group, call.roles, equation.params["op"]
            self._sums.setdefault(key, []).append(equation)
            self._bytes += size
        elif waits:
            self._readers.append(equation)
        else:
            return self.order.append(equation)
        self._awaited.update(map(id, [*equation.outvars, *arrays]), effects)

    def flush(self) -> None:
        self.order += [*map(_joined, self._sums.values()), *self._readers]
        self._sums, self._bytes, self._readers, self._awaited = {}, 0, [], set()


def _size_of_small_sum(equation: Any) -> int | None:
    """A call with a name or a stream of its own stays by itself."""
    if equation.primitive.name != "jaxcoll_allreduce":
        return None
    call, avals = equation.params["call"], [v.aval for v in equation.invars]
    if not call.group.same_program or call.name or _jax.names_a_stream(equation):
        return None
    size = sum(map(nbytes, avals))
    return size if size <= _SMALL_BYTES else None


def _joined(sums: list[Any]) -> Any:
    if len(sums) == 1:
        return sums[0]
    calls = [one.params["call"] for one in sums]
    trees = ", ".join(call.tree or "*" for call in calls) * any(call.tree for call in calls)
    call = dataclasses.replace(calls[0], tree=trees).derived(f"{len(sums)} calls joined")
    return sums[0].replace(
        invars=[v for one in sums for v in one.invars],
        outvars=[v for one in sums for v in one.outvars],
        params=sums[0].params | {"call": call},
    )
