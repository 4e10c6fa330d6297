"""Ranks as GPU processes, which share the GPUs if there are too few."""

import pytest

from jaxcoll._placement import usable_gpus

from . import _processes


def start(devices):
    gpus = len(usable_gpus())
    if not gpus:
        pytest.skip("needs a GPU")
    platform = "gpu" if gpus >= len(devices) else "shared-gpu"
    return _processes.start("nccl", len(devices), platform=platform)
