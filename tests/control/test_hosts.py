"""Several hosts, as network namespaces. Each rank runs one of this module's functions."""

import os
import subprocess
import sys

import numpy as np
import pytest

import jaxcoll
from jaxcoll import PeerLostError, UsageError
from pools import HOSTS, mpiexec_on_hosts

from .forks import raises
from .test_launchers import srun_variables

pytestmark = pytest.mark.faults


def run_on_hosts(launcher, function, **variables):
    code = f"import {__name__} as tests; tests.{function.__name__}()"
    variables |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [*launcher, sys.executable, "-c", code],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=100,
    )
    return sorted(line for line in done.stdout.splitlines() if line.endswith("passed")), done.stderr


def passed(rank):
    print(f"{rank} passed\n", end="", flush=True)


def without_mpi():
    with raises(UsageError, r"local to another host.*unique_id\(host="):
        jaxcoll.Communicator(bytes.fromhex(os.environ["LOCAL_ID"]), 2, 0)
    with raises(UsageError, "host='10.77.0.99' cannot be used"):
        jaxcoll.unique_id("10.77.0.99")
    with raises(UsageError, "making the communicator 'world'.*MPI"):
        jaxcoll.init(timeout=60)
    passed(os.environ["SLURM_PROCID"])


def test_hosts_find_each_other_but_cpu_ranks_are_told_that_they_need_mpi(tmp_path):
    if subprocess.run([HOSTS, "network", "true"], capture_output=True).returncode:
        pytest.skip("needs `ip`, and leave to make user and network namespaces")
    each = (
        'for i in 0 1; do PMI_RANK=$i SLURM_PROCID=$i "$0" host env -u PMI_RANK "$@" & done; wait'
    )
    variables = srun_variables(tmp_path, 0, 2) | {"LOCAL_ID": jaxcoll.unique_id().hex()}
    lines, errors = run_on_hosts(
        [HOSTS, "network", "sh", "-c", each, HOSTS], without_mpi, **variables
    )
    assert lines == ["0 passed", "1 passed"], errors


def with_a_cut_link():
    from mpi4py import MPI

    rank = MPI.COMM_WORLD.rank
    with jaxcoll.Communicator.from_mpi(MPI.COMM_WORLD.Split(0, -rank), timeout=60) as backwards:
        assert (backwards.rank, backwards.transport) == (2 - rank, "mpi")
        assert jaxcoll.allgather(np.int32(rank), backwards).tolist() == [2, 1, 0]

    MPI.COMM_WORLD.Barrier()
    comm = jaxcoll.Communicator.from_mpi(MPI.COMM_WORLD, timeout=4)
    if rank == 2:
        subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
    with raises(PeerLostError, "is lost", ranks=[0 if rank == 2 else 2]):
        comm.barrier()
    if rank == 2:
        subprocess.run(["ip", "link", "set", "eth0", "up"], check=True)
    else:
        with comm.shrink() as smaller:
            assert jaxcoll.allreduce(np.int32(rank + 1), smaller) == 3
    passed(rank)


def test_a_host_whose_link_is_cut_is_lost_and_the_others_shrink():
    pytest.importorskip("mpi4py")
    lines, errors = run_on_hosts(mpiexec_on_hosts(3), with_a_cut_link)
    assert lines == ["0 passed", "1 passed", "2 passed"], errors
