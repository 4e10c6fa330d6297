"""Ranks as the devices of a mesh that spans processes, which stay alive from test to test."""

import contextlib
import math
import os
import sys
import types
from unittest import mock

import jax
import numpy as np
import pytest

from jaxcoll._joining import tuning
from jaxcoll._launch import spawned_rank
from jaxcoll._launch.placement import usable_gpus
from pools import SharedPool, reserved_port

from . import Ranks
from ._mesh import Program
from ._processes import kept_program, numbering

_SERVE = "import sys; from {module} import serve; serve(*{options!r}, sys.argv[1])"


def serve(coordinator, platform, devices_each, shared, pool_address):
    """The main function of a process."""
    index, count = int(os.environ["JAXCOLL_RANK"]), int(os.environ["JAXCOLL_NRANKS"])
    gpus = None
    if platform == "gpu":
        first = 0 if shared else index * devices_each
        gpus = list(range(first, first + devices_each))
    if shared and "NCCL_MULTI_RANK_GPU_ENABLE" not in os.environ:
        # NCCL then refuses two ranks on one GPU, unless it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"jaxcoll-process-{index}", NCCL_SOCKET_IFNAME="lo")
    jax.config.update("jax_num_cpu_devices", devices_each)
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        local_device_ids=gpus,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )
    assert (jax.default_backend(), jax.device_count()) == (platform, count * devices_each)
    tuning._MOST_SECONDS = 1.5  # Many tests give the processes different programs.

    # A job that uses only meshes has no communicator, and its mesh must work without one.
    no_world = types.SimpleNamespace(rank=index, abort=lambda: None)
    with mock.patch.object(spawned_rank, "init", lambda: no_world):
        spawned_rank.serve(pool_address)


def _mesh_devices(ranks_each):
    """Every other process starts at its second device, so that no rank follows from an ordinal."""
    devices = []
    for index, count in enumerate(ranks_each):
        own = jax.local_devices(index)
        devices += [own[(index + i) % len(own)] for i in range(count)]
    return devices


def _attempt(no_world, ranks_each, number, function, inputs, x64, context):
    program = kept_program(number, lambda: Program(_mesh_devices(ranks_each), function))
    return program.attempt(inputs, x64, context)


class ProcessMeshRanks(Ranks):
    kind = "mesh"

    def __init__(self, pool, size):
        self.size = size
        self._pool, self._number = pool, numbering()
        self._ranks_by_process = np.array_split(np.arange(size), pool.size)

    def attempt_once(self, function, inputs, x64):
        function = function if callable(function) else tuple(function)
        ranks_each, number = list(map(len, self._ranks_by_process)), self._number(function)
        arguments = [
            (ranks_each, number, function, [inputs[rank] for rank in ranks], x64, self.context)
            for ranks in self._ranks_by_process
        ]
        return [outcome for own in self._pool.run(_attempt, arguments) for outcome in own]


@contextlib.contextmanager
def start(size, platform, devices_each):
    """There are at least two processes, even if some of their devices then stay out of the mesh."""
    if size < 2:
        pytest.skip("needs 2 ranks to span processes")
    processes, shared = max(2, math.ceil(size / devices_each)), False
    if platform == "gpu":
        if jax.default_backend() != "gpu" or jax.local_device_count() < devices_each:
            pytest.skip("needs a GPU" if devices_each == 1 else f"needs {devices_each} GPUs")
        # By CUDA's count: one GPU may be shown to JAX as several.
        shared = len(usable_gpus()) < processes * devices_each
    platforms = "cuda,cpu" if platform == "gpu" else "cpu"

    with reserved_port() as port:
        options = (f"127.0.0.1:{port}", platform, devices_each, shared)
        code = _SERVE.format(module=__name__, options=options)

        def rewrite(command):
            return ["env", f"JAX_PLATFORMS={platforms}", sys.executable, "-c", code, command[-1]]

        # A pool of CPU ranks hides no GPU from them.
        with contextlib.closing(SharedPool(processes, "cpu", rewrite=rewrite)) as pool:
            yield ProcessMeshRanks(pool, size)
