"""The error classes."""

from collections.abc import Iterable


class CollectiveError(Exception):
    """The base of jaxcoll's errors. `ranks` holds the ranks at fault, if any are known."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class UsageError(CollectiveError, ValueError):
    """A bad argument."""


class MismatchError(CollectiveError):
    """Ranks disagree on the op, dtype, shape, root, reduction or counts."""


class CapacityError(CollectiveError):
    """More rows arrive than `capacity`."""


class CollectiveTimeoutError(CollectiveError):
    """A rank did not arrive in time."""


class PeerLostError(CollectiveError):
    """A rank's process ended."""


class AbortedError(CollectiveError):
    """The communicator was aborted or closed."""


# In the order of `Code` in cc/core/status.h, from 1.
CLASSES = (
    UsageError,
    MismatchError,
    CapacityError,
    CollectiveTimeoutError,
    PeerLostError,
    AbortedError,
    CollectiveError,
)
for _kind in CLASSES:
    _kind.__module__ = "jaxcoll"  # As tracebacks name it.
