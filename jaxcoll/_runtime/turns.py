"""Tells each communicator which thread makes its calls, and when this rank has given calls up.

The ranks compare both in every call: see cc/control/steps.h. XLA may run a handler on any thread,
so the programs of one communicator take turns, and each is announced before it is dispatched.
"""

import dataclasses
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from jaxcoll import _core
from jaxcoll._errors import UsageError
from jaxcoll._jax import ordered_effects, runs
from jaxcoll._runtime import failures
from jaxcoll._runtime.ordering import DeviceOrder

T = TypeVar("T")
_SHOWN_CHARACTERS = 160


@dataclasses.dataclass(frozen=True, order=True)
class Use(runs.Mark):
    """A program's calls on one communicator."""

    serial: int
    calls: int = 1  # 0 if that is not known.

    def __reduce__(self) -> Any:
        raise UsageError(
            "a program with calls on a communicator cannot be serialized, since no other process "
            "has that communicator. Use JAX's compilation cache, or a mesh axis as the group."
        )


@dataclasses.dataclass(frozen=True)
class _Dispatched:
    """A program that a GPU may still be running."""

    token: Any
    calls: int
    thread: threading.Thread


@dataclasses.dataclass(eq=False)
class _Turn:
    core: _core.Communicator
    stand_in: threading.Thread | None
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)
    # These need the lock.
    holders: int = 0
    last: _Dispatched | None = None

    def take(self, thread: threading.Thread) -> bool:
        """Waits for the program before. False in its callback, which counts as a part of it."""
        last = self.last
        if is_foreign(thread) and (self.holders or (last and not _is_over(last))):
            return False
        self.lock.acquire()
        self.holders += 1
        try:
            self._settle(thread)
        except BaseException:
            self.release()
            raise
        return True

    def release(self) -> None:
        self.holders -= 1
        self.lock.release()

    def _settle(self, thread: threading.Thread) -> None:
        if (last := self.last) is None:
            return
        # The thread has made the program's calls itself, and may run ahead of the rest.
        made = last.thread is thread and self.core.calls_of_program
        if not made or _is_over(last):
            try:
                with failures.discreetly():
                    last.token.block_until_ready()
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                self.core.fail_program(last.calls, _brief(error))
        self.last = None


class _Attempts(threading.local):
    """They nest, as an op does in a jitted function. One failure must count once."""

    touched: set[int] | None = None  # The communicators of the innermost.
    told: set[int] | None = None  # Those that know of a failure in the outermost.


_turns: dict[int, _Turn] = {}
_attempts = _Attempts()
# For each jitted function, by its id: the communicators that it has been traced with.
_known: dict[int, set[int]] = {}


def add(core: _core.Communicator, stand_in: threading.Thread | None) -> None:
    """Where ranks are threads of one process, each has a `stand_in` for the main thread."""
    _install()
    _turns[core.serial] = _Turn(core, stand_in)
    if stand_in is None:
        core.watch_for_cycles()


def remove(core: _core.Communicator) -> None:
    del _turns[core.serial]


@functools.cache
def _install() -> None:
    runs.around_jit(attempt)
    runs.around_execution(_execute)
    _core.set_census(_census)


def touch(serial: int) -> None:
    """Says that the attempts under way are to make a call on this communicator."""
    if (touched := _attempts.touched) is not None:
        touched.add(serial)


def attempt(function: Any, go_on: Callable[[], T]) -> T:
    """If `go_on` raises, it has abandoned the calls that it touched, or `function` did before."""
    outer = _attempts.touched
    touched = _attempts.touched = set(_known.get(id(function), ()))
    if outer is None:
        _attempts.told = set()
    try:
        return go_on()
    except BaseException as error:
        for serial in sorted(touched):
            _abandon(serial, error)
        raise
    finally:
        _attempts.touched = outer
        if outer is None:
            _attempts.told = None
        else:
            outer |= touched
        if touched and function is not None:
            _remember(function, touched)


def _remember(function: Any, serials: set[int]) -> None:
    if id(function) not in _known:
        weakref.finalize(function, _known.pop, id(function), None)
    _known[id(function)] = serials & _turns.keys()


def _is_news(serial: int) -> bool:
    if (told := _attempts.told) is None:
        return True
    news = serial not in told
    told.add(serial)
    return news


def _abandon(serial: int, error: BaseException) -> None:
    if (turn := _turns.get(serial)) is None or not _is_news(serial):
        return
    taken = turn.take(threading.current_thread())
    try:
        turn.core.abandon(_brief(error))
    finally:
        if taken:
            turn.release()


def dispatch(uses: Sequence[Use], go_on: Callable[[], T], effect: DeviceOrder | None = None) -> T:
    """Runs a program in its turn. With an `effect`, it may outlast `go_on`. `uses` are in order."""
    thread = threading.current_thread()
    repeats = isinstance(sys.exception(), runs.InvalidValue)
    taken: list[tuple[Use, _Turn]] = []
    try:
        for use in uses:
            # The handler refuses a communicator that has been closed.
            if (turn := _turns.get(use.serial)) and turn.take(thread):
                taken.append((use, turn))
                caller = threading.main_thread() if thread is turn.stand_in else thread
                turn.core.begin_program(caller.name, repeats)
        result = go_on()
        if effect is not None:
            for use, turn in taken:
                turn.last = _Dispatched(ordered_effects.last_token(effect), use.calls, thread)
        return result
    except BaseException as error:
        for use, turn in taken:
            turn.last = None
            if _is_news(use.serial):
                turn.core.fail_program(use.calls, _brief(error))
        raise
    finally:
        for _, turn in taken:
            turn.release()


def _execute(marks: list[Any], effects: list[Any], go_on: Callable[[], T]) -> T:
    uses = sorted(mark for mark in marks if isinstance(mark, Use))
    effect = next((one for one in effects if isinstance(one, DeviceOrder)), None)
    if effect is None or effect.device.platform != "cpu":
        return dispatch(uses, go_on, effect)

    # XLA:CPU would raise here or leave the error in the results, by what else the device is doing.
    # One rank could then dispatch further calls that another never reaches.
    def to_the_end() -> T:
        results = go_on()
        ordered_effects.finish_last_program(effect)
        return results

    return dispatch(uses, to_the_end)


def _is_over(program: _Dispatched) -> bool:
    with failures.discreetly():
        return ordered_effects.is_ready(program.token)


def is_foreign(thread: threading.Thread) -> bool:
    """Whether Python has not started it, as with XLA's."""
    return thread.name.startswith("Dummy-")


def _census() -> list[str]:
    names = [thread.name for thread in threading.enumerate() if not is_foreign(thread)]
    return [name for name in names if name != "jaxcoll-log"]


def _brief(error: BaseException) -> str:
    if isinstance(error, runs.InvalidValue):
        return "a NaN or an infinity, for which jax_debug_nans or jax_debug_infs repeats a function"
    lines = str(error).strip().splitlines() or [""]
    line = lines[-1] if "Traceback" in lines[0] else lines[0]
    # It goes into another error, whose end `diagnose` finds by these words.
    line = line.partition("[ranks at fault")[0].encode(errors="replace").decode()
    return f"{type(error).__name__}: {line[:_SHOWN_CHARACTERS]}"
