"""Ranks as CPU processes of this machine."""

from . import _processes


def start(devices):
    return _processes.start("host", len(devices))
