"""Ranks as CPU processes that mpiexec starts, each in a network namespace of its own."""

import pools

from . import _processes


def start(devices):
    return _processes.start("mpi", len(devices), launcher=pools.mpiexec_on_hosts(len(devices)))
