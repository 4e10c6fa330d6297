"""Ranks as CPU processes that mpiexec starts, on the mpi transport."""

import pools

from . import _processes


def start(devices):
    return _processes.start("mpi", len(devices), launcher=pools.mpiexec(len(devices)))
