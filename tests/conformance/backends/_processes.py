"""Ranks as processes with a communicator, which stay alive from test to test."""

import collections
import contextlib
import functools
import itertools

import jax
import numpy as np

import jaxcoll
from pools import SharedPool

from . import Ranks

KEPT_PROGRAMS = 16
_programs = collections.OrderedDict()  # In a rank: the jitted functions, by their number.


def _attempt(comm, transport, number, function, inputs, x64):
    assert comm.transport == transport
    program = _programs.pop(number, None) or jax.jit(functools.partial(function, comm))
    _programs[number] = program
    if len(_programs) > KEPT_PROGRAMS:
        _programs.popitem(last=False)
    try:
        with jax.enable_x64(x64), jaxcoll.typed_errors():
            return jax.tree.map(np.asarray, program(*jax.device_put(inputs, comm.device)))
    except jaxcoll.CollectiveError as error:
        return error


class ProcessRanks(Ranks):
    kind = "communicator"

    def __init__(self, pool, transport):
        self.size = pool.size
        self._pool, self._transport = pool, transport
        numbers = itertools.count()
        self._number = functools.lru_cache(KEPT_PROGRAMS)(lambda function: next(numbers))

    def attempt(self, function, inputs, *, x64=False):
        functions = [function] * self.size if callable(function) else function
        arguments = [
            (self._transport, self._number(own), own, own_inputs, x64)
            for own, own_inputs in zip(functions, inputs, strict=True)
        ]
        return self._pool.run(_attempt, arguments)


@contextlib.contextmanager
def start(transport, size, **options):
    with contextlib.closing(SharedPool(size, **options)) as pool:
        yield ProcessRanks(pool, transport)
