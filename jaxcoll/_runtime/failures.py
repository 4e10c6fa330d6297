"""Keeps track of run-time failures, which cross XLA as text, and turns them into typed errors.

A failure is *seen* once the program has got any exception that holds it, and *reported* once it has
got the typed error.
"""

import contextlib
import contextvars
import functools
import os
import re
import threading
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxcoll import _core, _errors, _jax
from jaxcoll._errors import CollectiveError
from jaxcoll._runtime import abridged

# The format of Status::ToString.
_FAILURE = re.compile(r"jaxcoll\.(\w+Error): (.*?) \[ranks at fault: (none|[-\d, ]+)\]", re.DOTALL)
_ENDED = "The communicator has ended."  # From Team::EndIn.
_KEPT_FAILURES = 64

NEVER_SEEN = (
    "A program failed, and nothing read its result. If that is meant to happen, catch the error "
    "from jaxcoll.check()."
)

# Reentrant, since a finaliser that reads a failed result may run at any point.
_lock = threading.RLock()
_unreported: list[str] = []
_unseen: list[str] = []
_seen_endings: set[str] = set()
_watching = False
_discreet = contextvars.ContextVar("discreet", default=False)


def watch() -> None:
    """Runs before this process makes a call."""
    global _watching
    with _lock:
        _watching = True
        _watch_exceptions()


@functools.cache
def _watch_exceptions() -> None:
    _core.watch_exceptions(jax.errors.JaxRuntimeError, _see)
    os.register_at_fork(after_in_child=_start_afresh)


def _start_afresh() -> None:
    """A child has neither its parent's failures nor the threads that would end a wait."""
    global _lock, _watching
    _lock, _watching = threading.RLock(), False
    forget()


def _identity(failure: str) -> str:
    """Each call on a communicator that has ended repeats one cause, in words of its own."""
    match = _FAILURE.search(failure)
    if match is None:
        return failure
    return f"{match[1]} {match[3]} {_ENDED}" if _ENDED in match[2] else match[0]


def _see(text: str) -> None:
    if _discreet.get():
        return
    seen = {_identity(match[0]) for match in _FAILURE.finditer(text)}
    with _lock:
        # Programs that are queued behind this one have yet to fail.
        _seen_endings.update(identity for identity in seen if identity.endswith(_ENDED))
        _collect()
        _unseen[:] = [failure for failure in _unseen if _identity(failure) not in seen]


def note_new_communicator() -> None:
    """It may end just as an earlier one did, and that is another failure."""
    with _lock:
        _collect()
        _seen_endings.clear()


@contextlib.contextmanager
def discreetly() -> Iterator[None]:
    """For a wait of jaxcoll's own, whose failure the program does not get to see."""
    token = _discreet.set(True)
    try:
        yield
    finally:
        _discreet.reset(token)


def parse(text: str) -> CollectiveError | None:
    """The typed error that `text` holds, which now counts as reported."""
    match = _FAILURE.search(text)
    if match is None or not hasattr(_errors, match[1]):
        return None
    _report(match[0])
    ranks: list[int] = []
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", match[3]):
        ranks += range(int(first), int(last or first) + 1)
    return _typed(getattr(_errors, match[1]), match[2], ranks)


def from_core(code: int, message: str, ranks: list[int], text: str) -> CollectiveError:
    """For a call that does not cross XLA. `text` is the same failure as it would have crossed."""
    _report(text)
    return _typed(_errors.CLASSES[code - 1], message, ranks)


def _report(failure: str) -> None:
    with _lock:
        _collect()
        _see(failure)
        _unreported[:] = [other for other in _unreported if other != failure]


def _typed(kind: type[CollectiveError], message: str, ranks: list[int]) -> CollectiveError:
    place = abridged.locate(message) if kind is _errors.MismatchError else ""
    return kind(message + place, ranks)


def is_ours(error: BaseException) -> bool:
    """Unlike `diagnose`, it leaves the failure for `check` to report."""
    return _FAILURE.search(str(error)) is not None


def is_unreported(error: BaseException) -> bool:
    """Whether it holds a failure that `check` is yet to raise. It leaves that so."""
    match = _FAILURE.search(str(error))
    with _lock:
        _collect()
        return match is not None and match[0] in _unreported


def _collect() -> None:
    for failure in _core.take_failures():
        _unreported.append(failure)
        if _identity(failure) not in _seen_endings:
            _unseen.append(failure)
    del _unreported[:-_KEPT_FAILURES], _unseen[:-_KEPT_FAILURES]


def diagnose(exception: BaseException) -> CollectiveError | None:
    """The typed error behind an exception that JAX raised, or None if it is not jaxcoll's."""
    if isinstance(exception, CollectiveError):
        return exception
    error = parse(str(exception))
    if error is not None:
        error.__cause__ = exception
    return error


@functools.cache
def _fences() -> list[Callable[[], jax.Array]]:
    """Empty programs, which JAX queues behind those that the same devices are running."""
    fences: list[Callable[[], jax.Array]] = []
    queues = _jax.live_local_devices()
    # XLA:CPU queues the programs of one device apart from those of several.
    queues += [[d] for own in queues if len(own) > 1 for d in own if d.platform == "cpu"]
    for devices in queues:
        mesh = jax.sharding.Mesh(np.array(devices), ("all",))
        with jax.disable_jit(False), jax.set_mesh(mesh):
            zero = jax.jit(lambda: np.int32(0), out_shardings=jax.NamedSharding(mesh, jax.P()))
            fences.append(zero.lower().compile())
    return fences


def _pass_fence(fence: Callable[[], jax.Array]) -> None:
    fence().block_until_ready()


def _waits() -> list[Callable[[], object]]:
    waits: list[Callable[[], object]] = [jax.effects_barrier]
    if _jax.live_local_devices():
        waits += [functools.partial(_pass_fence, fence) for fence in _fences()]
    return [*waits, _core.note_postponed]


def _wait_for_pending_work() -> None:
    for wait in _waits():
        try:
            with discreetly():
                wait()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            # Ours are raised from the record, once each.
            if not is_ours(error):
                raise


def _first_of(failures: list[str]) -> CollectiveError | None:
    errors = [error for error in map(parse, failures) if error is not None]
    for later in errors[1:]:
        errors[0].add_note(f"Failed later: jaxcoll.{type(later).__name__}: {later}")
    return errors[0] if errors else None


def _raise_unreported(known: list[str]) -> None:
    with _lock:
        _collect()
        fresh = [failure for failure in _unreported if failure not in known]
    if error := _first_of(fresh):
        raise error


def unseen() -> list[str]:
    """The failures so far that the program knows nothing of."""
    with _lock:
        _collect()
        return list(_unseen)


def await_unseen() -> list[str]:
    """As `unseen`, once pending work has ended. Errors that are not jaxcoll's are left to JAX."""
    for wait in _waits() if _watching else []:
        with discreetly(), contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
            wait()
    return unseen()


def raise_unseen() -> None:
    """Waits for pending work, and raises the typed error of what has failed unseen."""
    if error := _first_of(await_unseen()):
        error.add_note(NEVER_SEEN)
        raise error


def forget() -> None:
    """Counts every failure so far as reported."""
    with _lock:
        _collect()
        _unreported.clear()
        _unseen.clear()
        _seen_endings.clear()


def check() -> None:
    """Waits for pending work, and raises the typed error of a call that has failed.

    It finds failures whose results were never read. It raises each at most once, and none that
    `diagnose` or `typed_errors` has seen. Of several it raises the first, with the others as notes.
    """
    _wait_for_pending_work()
    _raise_unreported([])


@contextlib.contextmanager
def typed_errors() -> Iterator[None]:
    """Raises jaxcoll's typed errors in place of JAX's, and calls `check` on leaving.

    Failures from before the block are left alone.
    """
    with _lock:
        _collect()
        earlier = list(_unreported)
    try:
        yield
    except Exception as exception:
        error = diagnose(exception)
        if error is None or error is exception:
            raise
        raise error from exception
    _wait_for_pending_work()
    _raise_unreported(earlier)
