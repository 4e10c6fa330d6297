"""Random programs with one fault each, through JAX. tests/cc/campaign_test.cc is the long form.

CAMPAIGN_RUNS and CAMPAIGN_SEED choose the runs.
"""

import os
import random
import signal
import threading

import jax
import numpy as np
import pytest

import jaxcoll
from jaxcoll import CapacityError, CollectiveTimeoutError, MismatchError, PeerLostError, UsageError

from .forks import PLATFORMS, raises, run, short_timeout

MISTAKES = {
    "size": ("allgather", MismatchError),
    "shape": ("alltoall", MismatchError),
    "dtype": ("allreduce", MismatchError),
    "root": ("broadcast", MismatchError),
    "op": ("allgather", MismatchError),
    "negative": ("alltoallv", UsageError),
    "overflow": ("alltoallv", CapacityError),
}
ENDINGS = ["kill", "freeze", "skip"]
FIRST = int(os.environ.get("CAMPAIGN_SEED", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("CAMPAIGN_RUNS", 3)))


def call(comm, op, width, mistake=None):
    """Makes one call, and checks its result."""
    n, rank = comm.size, comm.rank
    data = np.arange(n * n * 2 * width, dtype=np.int32).reshape(n, n, 2, width)
    x = {
        "size": data[rank, :, :1],
        "shape": data[rank].reshape(n, 1, -1),
        "dtype": data[rank].view(np.float32),
    }.get(mistake, data[rank])
    if op == "broadcast":
        result, expected = jaxcoll.broadcast(x, comm, root=int(mistake == "root")), data[0]
    elif op == "allreduce" or mistake == "op":
        result, expected = jaxcoll.allreduce(x, comm), data.sum(0, np.int32)
    elif op == "allgather":
        result, expected = jaxcoll.allgather(x, comm), data
    elif op == "alltoall":
        result, expected = jaxcoll.alltoall(x, comm, 0, 0), data[:, rank]
    else:
        counts = jax.numpy.full(n, -1 if mistake == "negative" else 1)
        result, _ = jaxcoll.alltoallv(x, counts, comm, capacity=n - (mistake == "overflow"))
        expected = data[:, rank]
    result = np.asarray(result)
    # On a GPU, this is what tells the result of an aborted call from a good one.
    jaxcoll.check()
    np.testing.assert_array_equal(result, expected)


def play(seed, victim, ending):
    comm = jaxcoll.init()
    rng = random.Random(seed)
    width = rng.choice([3, 50_000])
    for mistake in rng.sample(sorted(MISTAKES), 3):
        op, kind = MISTAKES[mistake]
        culprit = rng.randrange(comm.size)
        tie = comm.size == 2 and kind is MismatchError
        with raises(kind, "still usable", ranks=None if tie else [culprit]):
            call(comm, op, width, mistake if comm.rank == culprit else None)
        call(comm, op, width)

    if ending == "skip":
        if comm.rank != victim:
            with raises(PeerLostError, "without making this call", ranks=[victim]):
                call(comm, op, width)
        return
    if comm.rank == victim:
        number = signal.SIGKILL if ending == "kill" else signal.SIGSTOP
        threading.Timer(rng.uniform(0.05, 0.1), os.kill, (os.getpid(), number)).start()
    with short_timeout(comm):
        with raises(PeerLostError if ending == "kill" else CollectiveTimeoutError, None, [victim]):
            while True:
                call(comm, op, width)
        smaller = comm.shrink()
    assert smaller.size == comm.size - 1
    call(smaller, "allreduce", width)


@pytest.mark.faults
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("platform", PLATFORMS)
def test_every_fault_is_named_and_the_rest_go_on(platform, seed):
    rng = random.Random(seed)
    size, ending = rng.randint(2, 4), ENDINGS[seed % len(ENDINGS)]
    victim = rng.randrange(size)
    lost = [] if ending == "skip" else [victim]
    run(play, size, seed, victim, ending, platform=platform, lost=lost)
