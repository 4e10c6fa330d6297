"""Ways to start rank processes. Many tests share them, since each takes a second to start."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

from jaxcoll._spawn import Pool

HOSTS = os.path.join(os.path.dirname(__file__), "hosts")


class SharedPool:
    """A `Pool` that starts when it is first used, and again after a failure."""

    def __init__(self, size, platform="cpu", launcher=()):
        self.size = size
        self._start = lambda: Pool(size, platform, timeout=100, launcher=launcher)
        self._pool = None

    def run(self, function, arguments=None):
        self._pool = self._pool or self._start()
        try:
            return self._pool.run(function, arguments)
        except BaseException:
            self.close()
            raise

    def close(self):
        if self._pool:
            self._pool.close()
        self._pool = None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def mpiexec(size, *options, transport="mpi"):
    """The start of a command that runs `size` ranks."""
    program = shutil.which("mpiexec", path=os.path.dirname(sys.executable))
    if not program:
        pytest.skip("needs MPI: pip install mpich")
    variables = [
        "OMPI_ALLOW_RUN_AS_ROOT=1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
        "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe",
    ]
    return ["env", f"JAXCOLL_TRANSPORT={transport}", *variables, program, *options, "-n", str(size)]


def mpiexec_on_hosts(size):
    """The same with a network namespace for each rank, and with the transport left to jaxcoll."""
    if subprocess.run([HOSTS, "network", "true"], capture_output=True).returncode:
        pytest.skip("needs `ip`, and leave to make user and network namespaces")
    return [HOSTS, "network", *mpiexec(size, transport="auto"), HOSTS, "host"]
