"""Program order for calls on communicators, whose ranks may run different programs.

Within a program an ordered effect keeps each call and its place. A GPU runs programs in the order
of their dispatch, and on CPU each ends within its own. None inherits the error of the one before:
whether a rank has seen that by then depends on timing, and all ranks must make the same calls.
"""

import atexit
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Effect

from jaxcoll import _log
from jaxcoll._jax import ordered_effects, runs
from jaxcoll._runtime import failures


@dataclasses.dataclass(frozen=True)
class DeviceOrder(Effect):
    """One for each device, so that calls on different communicators keep their order too."""

    device: jax.Device

    def __str__(self) -> str:
        return f"jaxcoll[{self.device}]"


@functools.cache
def install() -> None:
    """Runs before any call is traced, for the first one may be in a backward rule."""
    ordered_effects.declare(DeviceOrder)
    # Before JAX's own wait, which would print an error that the program has dealt with.
    atexit.register(wait)


@functools.cache
def spare_later_callbacks() -> None:
    """Keeps a failed run from failing all later ones that have an ordered callback."""

    def drop(effects: list[Any], waits: bool, may_go: Callable[[Exception], bool]) -> None:
        with failures.discreetly():
            for effect in effects:
                ordered_effects.drop_failed_token(effect, waits, may_go)

    def execute(marks: list[Any], effects: list[Any], go_on: Callable[[], Any]) -> Any:
        theirs = [effect for effect in effects if not isinstance(effect, DeviceOrder)]
        if not (theirs and any(isinstance(mark, runs.Mark) for mark in marks)):
            return go_on()
        if theirs == list(effects):
            # A mesh's program need not wait, and its callback may be waiting for this thread.
            drop(theirs, waits=False, may_go=failures.is_ours)
            return go_on()
        try:
            return go_on()
        finally:
            drop(theirs, waits=True, may_go=lambda _: True)  # Our own token reports any error.

    runs.around_execution(execute)


def _wait_for(effect: Any) -> None:
    try:
        with failures.discreetly():
            ordered_effects.finish_last_program(effect)
    except jax.errors.JaxRuntimeError as error:
        if not failures.is_ours(error):
            raise
        if failures.is_unreported(error):
            _log.logger.error("an earlier program failed, and this thread goes on: %s", error)


def wait() -> None:
    """Waits for this thread's programs that use communicators. Their errors are not raised."""
    for effect in ordered_effects.pending_effects(DeviceOrder):
        _wait_for(effect)
