"""Makes rank 2 late by the clock. A callback would make the program's calls wait."""

import ctypes
import functools
import pathlib
import subprocess
import tempfile

import jax
import numpy as np

from .common import RANK_2

STEP = 0.05  # Seconds.


@functools.cache
def _target():
    source = pathlib.Path(__file__).with_name("nap.cc")
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/nap.so"
        options = ["-std=c++17", "-shared", "-fPIC", "-isystem", jax.ffi.include_dir()]
        subprocess.run(["c++", *options, source, "-o", library], check=True)
        handler = ctypes.CDLL(library).Nap
    jax.ffi.register_ffi_target("nap", jax.ffi.pycapsule(handler), platform="CUDA")
    return "nap"


def nap(x, seconds):
    """`x`, which rank 2 has that much later."""
    call = jax.ffi.ffi_call(_target(), jax.typeof(x), input_output_aliases={0: 0})
    return call(x, seconds=np.float64(seconds))


def dawdle(x, steps):
    """`x`, after as many naps as the run is given."""
    return jax.lax.fori_loop(0, steps, lambda _, x: nap(x, STEP), x)


def late_by(seconds):
    """The ranks' steps for `dawdle`."""
    return RANK_2 * np.int32(round(seconds / STEP))
