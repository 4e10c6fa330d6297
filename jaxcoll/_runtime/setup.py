"""Connects the C++ core to JAX and to this process."""

import functools
import glob
import os
import signal
import site
import sys

import jax

from jaxcoll import _config, _core, _jax, _log
from jaxcoll._runtime import failures, ordering

# Where NVIDIA's wheels put each library, below a folder of `sys.path`.
_WHEEL_LIBRARIES = {
    "NCCL": "nvidia/nccl/lib/libnccl.so.2",
    "NVRTC": "nvidia/*/lib/libnvrtc.so.[0-9][0-9]",
}
_MPI_LIBRARIES = {"MPICH": "libmpi.so.12", "Open MPI": "libmpi.so.40"}


def register() -> None:
    """Tells JAX of the handlers, which a serialized executable needs before our code runs."""
    _jax.take_cpu_types_first()
    for name, platform, handlers, states in _core.targets():
        for i, state in enumerate(states):
            jax.ffi.register_ffi_type(f"{name}_state_{i}", state, platform=platform)
        jax.ffi.register_ffi_target(name, handlers, platform=platform)


def is_cuda(device: jax.Device) -> bool:
    return "cuda" in device.client.platform_version


@functools.cache
def _prepare_gpus() -> None:
    _core.set_gpu_environment(*_config.gpu_environment())
    for key, pattern in _WHEEL_LIBRARIES.items():
        patterns = [os.path.join(glob.escape(folder), pattern) for folder in sys.path]
        _core.set_library_paths(key, [path for one in patterns for path in glob.glob(one)])
    _order_nccl_launches()


def _order_nccl_launches() -> None:
    """Our NCCL kernels can run beside XLA's, and NCCL is safe with that only if it orders them."""
    gpus = list(filter(is_cuda, jax.local_devices()))
    # It keeps one order for each GPU, in which ranks that share one would wait behind each other.
    if gpus and len(gpus) <= len(_core.visible_gpu_facts()):
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
        # With that, threads that launch on different communicators at once would else fail.
        os.environ.setdefault("NCCL_LAUNCH_RACE_FATAL", "0")


def prepare(platform: str) -> None:
    """Readies the process for calls on "cpu" or "cuda". Importing jaxcoll does none of this."""
    _config.settings()
    _log.start()
    failures.watch()
    ordering.spare_later_callbacks()
    if platform == "cuda":
        _prepare_gpus()
    # A program with a handler of its own decides by itself what Ctrl-C means.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        _core.watch_interrupts()


@functools.cache
def locate_mpi() -> None:
    """Tells the mpi transport where to look, if the process has loaded no MPI by then.

    The cluster's own library, on LD_LIBRARY_PATH, comes before a wheel's or conda's.
    """
    _core.choose_mpi_library(_config.variable("mpi_library") or "")
    folders = [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    folders += [os.path.join(prefix, "lib") for prefix in (sys.prefix, site.getuserbase())]
    for key, name in _MPI_LIBRARIES.items():
        paths = [os.path.join(folder, name) for folder in folders]
        _core.set_library_paths(key, [path for path in paths if os.path.exists(path)])
