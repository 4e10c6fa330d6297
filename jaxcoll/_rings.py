"""The ring ids and names of this process's communicators. Any thread."""

import atexit
import dataclasses
import functools
import itertools
import os
import threading
from typing import Any

from jaxcoll import _core, _ordering
from jaxcoll._errors import UsageError


@dataclasses.dataclass(eq=False)
class Ring:
    """Taken before joining, so that two threads cannot take the same."""

    ring_id: int
    name: str | None
    owner: Any = None  # The Communicator, once it has joined.
    core: _core.Communicator | None = None
    aborted: bool = False

    @property
    def label(self) -> str:
        return f"ring {self.ring_id}" if self.name is None else repr(self.name)


_lock = threading.RLock()
_rings: dict[int, Ring] = {}
# The rings' threads do not exist in a child, which must neither use them nor say that they close.
os.register_at_fork(after_in_child=_rings.clear)


def take(ring_id: int | None, name: str | None) -> Ring:
    """A communicator that has ended gives way, and is closed."""
    _close_at_exit()
    with _lock:
        if ring_id is None:
            ring_id = next(i for i in itertools.count() if i not in _rings or _rings[i].aborted)
        rivals = [
            ring
            for ring in _rings.values()
            if ring.ring_id == ring_id or (name is not None and ring.name == name)
        ]
        for ring in rivals:
            if ring.core is None or not ring.core.ended:
                what = f"ring_id={ring_id}" if ring.ring_id == ring_id else f"name={name!r}"
                raise UsageError(
                    f"{what} is in use in this process. Close that communicator, or choose another."
                )
        for ring in rivals:
            del _rings[ring.ring_id]
        taken = _rings[ring_id] = Ring(ring_id, name)
    for ring in rivals:
        assert ring.core is not None
        ring.core.close(False)
    return taken


def holds(ring: Ring) -> bool:
    return _rings.get(ring.ring_id) is ring


def release(ring: Ring) -> None:
    with _lock:
        if holds(ring):
            del _rings[ring.ring_id]
        ring.owner = None


def in_use() -> list[Ring]:
    with _lock:
        return [ring for ring in _rings.values() if ring.owner is not None and not ring.aborted]


@functools.cache
def _close_at_exit() -> None:
    @atexit.register
    def close_all() -> None:
        try:
            if _rings:
                _ordering.wait()
        finally:
            for ring in list(_rings.values()):
                if ring.core is not None:
                    ring.core.close(True)
                release(ring)
