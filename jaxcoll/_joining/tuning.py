"""Keeps a process from waiting for ever in XLA's compiler for GPUs.

The processes of a program share out the tuning of its kernels, and each waits for the others'
parts. If they compile another program, or none, that wait outlasts the job. So they meet first.
Where that fails each tunes by itself, and the run then finds out whether their programs differ.
"""

import functools
import hashlib
import re
from typing import Any

import jax

from jaxcoll import _config, _jax, _log
from jaxcoll._jax import programs

_SHARES = "xla_gpu_shard_autotuning"
# A process that is only late should still share, or it may round differently from the others.
_MOST_SECONDS = 60
# XLA shares between programs that differ only in these.
_FLOATS = re.compile(r"dense<[^>]*> : (?=tensor<(?:\d+x)*b?f\d)")


@functools.cache
def install() -> None:
    programs.around_compilation(_compile)


def _compile(name: str, module: Any, options: dict[str, Any], go_on: Any) -> Any:
    devices, chosen = list(options["device_list"] or ()), options["compiler_options_kvs"]
    processes = tuple(sorted({device.process_index for device in devices}))
    spans = len(processes) > 1 and jax.distributed.is_initialized()
    if spans and _shares_tuning(devices[0]) and _SHARES not in dict(chosen):
        text = module.operation.get_asm(enable_debug_info=False)
        # A call of ours, or the mark of `enable`.
        if "jaxcoll_" in text and not _all_compile(name, _digest(text, processes), processes):
            options["compiler_options_kvs"] = (*chosen, (_SHARES, False))
    return go_on(**options)


def _shares_tuning(device: jax.Device) -> bool:
    return device.platform == "gpu"


def _digest(text: str, processes: tuple[int, ...]) -> str:
    return hashlib.blake2b(f"{processes}{_FLOATS.sub('', text)}".encode()).hexdigest()[:32]


@functools.cache  # The parts stay in the store, for a process that compiles a program again.
def _all_compile(name: str, digest: str, processes: tuple[int, ...]) -> bool:
    """All get one answer, since a barrier that has failed fails those that come later."""
    # The others may be in a run, which must not time out meanwhile.
    seconds = min(_MOST_SECONDS, _config.settings().timeout / 4)
    try:
        _jax.distributed_state().client.wait_at_barrier(
            f"jaxcoll/tuning/{digest}", int(1000 * seconds) + 1, processes
        )
    except jax.errors.JaxRuntimeError:
        _log.logger.warning(
            "not all processes began to compile %s within %g s, so each tunes its kernels by "
            "itself. Unless one is only late, they run different programs or trace this one "
            "differently, as when only one of them prints in it.",
            name,
            seconds,
        )
        return False
    return True
