"""What a lowering rule knows of the whole program around its call."""

import contextlib
import contextvars
import dataclasses
import enum
import functools
import hashlib
from collections.abc import Iterator, Sequence

import jax

from jaxcoll._lowering.survey import Survey


class Order(enum.IntEnum):
    """As in cc/control/launch.h."""

    UNIFORM = 0
    COMPARED = 1
    OPEN = 2


@dataclasses.dataclass(eq=False)
class Program:
    name: str
    survey: Survey
    devices: Sequence[jax.Device]  # By position. Empty unless JAX says.
    # Whether a call has been lowered that the end of its run must judge.
    needs_judge: bool = False

    @property
    def spans_processes(self) -> bool:
        return len({device.process_index for device in self.devices}) > 1

    @functools.cached_property
    def order(self) -> Order:
        survey = self.survey
        if not survey.conditional:
            return Order.UNIFORM
        groups = {call.group for call in survey.calls}
        if any(group.command_buffers is True for group in groups):
            return Order.COMPARED
        # Kernels of different groups cannot tell that they wait for each other.
        alone = len(groups) == 1 and "callback" not in survey.features
        return Order.COMPARED if alone else Order.OPEN

    @functools.cached_property
    def fingerprint(self) -> int:
        """Equal in processes that run the same program.

        On CPU some of them may print. On GPUs, XLA could then put their calls in another order.
        """
        on_gpu = any(device.platform == "gpu" for device in self.devices[:1])
        prints = on_gpu and "callback" in self.survey.features
        text = f"{self.name} {self.order} {prints}".encode() + self.survey.digest
        return int.from_bytes(hashlib.blake2b(text, digest_size=7).digest())


_current: contextvars.ContextVar[Program] = contextvars.ContextVar("program")


@contextlib.contextmanager
def while_lowering(program: Program) -> Iterator[None]:
    token = _current.set(program)
    try:
        yield
    finally:
        _current.reset(token)


def current_program() -> Program:
    """In a lowering rule."""
    return _current.get()
