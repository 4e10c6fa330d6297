"""Who is measured inside a JAX program: jaxcoll's transports, lax, and a plain copy."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
from jax import lax

import jaxcoll

from . import lax_variants
from .workloads import AXIS, Step, Workload

OURS = ("auto", "nccl", "direct", "host", "xla")
COMMUNICATOR = "+communicator"
ENABLE = "enable"  # In whole steps only: the program that is written with lax, taken over.
LATE = "auto+late"  # In whole steps only: with `late_errors`.
# What follows a transport's name, and the settings that it changes. The rest keep their defaults.
_SUFFIXES = {
    "": {},
    "+uncaptured": {"command_buffers": "off"},
    COMMUNICATOR: {},
}
_COLLECTIVE = (
    r" (all-reduce|all-gather|(ragged-)?all-to-all|reduce-scatter|collective-\w+)(-start)?\("
)


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    step: Callable[[Workload], Step | None]  # None if it does not have the op.
    instruction: str  # A pattern that the compiled program has at least once for each call.
    settings: dict[str, str] = dataclasses.field(default_factory=dict)
    compiler_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    communicator: jaxcoll.Communicator | None = None  # Its group, if that is not the mesh.

    def lower(self, function: Any, *arguments: Any) -> jax.stages.Lowered:
        """jaxcoll reads its settings while a call is traced."""
        with jaxcoll.configure(**self.settings):
            return function.lower(*arguments)

    def on(self, communicator: jaxcoll.Communicator) -> Self:
        step = functools.partial(_jaxcoll_step, group=communicator)
        return dataclasses.replace(self, step=step, communicator=communicator)


def _jaxcoll_step(workload: Workload, group: str | jaxcoll.Communicator = AXIS) -> Step:
    op, options = getattr(jaxcoll, workload.op), workload.options
    if workload.counts is not None:
        return lambda x, counts: op(x, counts, group, **options)
    return lambda x, _: (op(x, group, **options), None)


def _copy_step(workload: Workload) -> Step:
    """Reads and writes every byte once. The barrier keeps XLA from fusing the chain."""
    return lambda x, _: (lax.optimization_barrier(x + 1), None)


COPY = Contender("copy", _copy_step, r" fusion\(")
_IN_JAX = {
    name: Contender(
        name, functools.partial(lax_variants.step, name), _COLLECTIVE, {}, variant.options
    )
    for name, variant in lax_variants.VARIANTS.items()
} | {
    transport + suffix: Contender(
        transport + suffix,
        _jaxcoll_step,
        _COLLECTIVE if transport == "xla" else 'custom_call_target="jaxcoll_',
        {"transport": transport, **settings},
    )
    for transport in OURS
    for suffix, settings in _SUFFIXES.items()
    if (transport, suffix) != ("xla", COMMUNICATOR)
}
KNOWN = (*_IN_JAX, ENABLE, LATE, "cupy", "copy")


def defaults(platform: str, processes: bool) -> list[str]:
    if platform == "cpu":
        return ["lax", "host", *["host+communicator"] * processes, ENABLE, "copy"]
    peers = [name for name, variant in lax_variants.VARIANTS.items() if not variant.may_hang]
    if processes:
        ours = ["auto", "nccl", "auto+communicator", "nccl+communicator"]
        return [*peers, *ours, LATE, ENABLE, "copy"]
    ours = ["auto", "nccl", "direct", "direct+uncaptured"]
    return [*peers, *ours, ENABLE, "cupy", "copy"]


def in_jax(name: str) -> Contender | None:
    """The contender of this name, unless it is one that runs outside JAX or only copies."""
    return _IN_JAX.get(name)
