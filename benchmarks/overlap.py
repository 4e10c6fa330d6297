"""Shows in a profile that a collective on its own stream runs beside independent compute.

Run it on GPUs with `python -m benchmarks.overlap`.
"""

import gzip
import json
import pathlib
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compute_on import compute_on

import jaxcoll

from .chains import sharded
from .workloads import AXIS


def _exchange(x: jax.Array) -> jax.Array:
    return jaxcoll.alltoall(x, AXIS, 0, 0, tiled=True)


def _products(w: jax.Array) -> jax.Array:
    for _ in range(4):
        w = w @ w
    return w


def _on_stream(function: Callable[..., Any], stream: str) -> Callable[..., Any]:
    device = jax.memory.Space.Device
    return compute_on(function, compute_type=f"gpu_stream:{stream}", out_memory_spaces=device)


def _kernels(run: Callable[[], Any]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, create_perfetto_trace=True):
            jax.block_until_ready(run())
        (path,) = pathlib.Path(folder).rglob("perfetto_trace.json.gz")
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    linked = [event for event in events if "correlation_id" in event.get("args", {})]
    kernels = [event for event in linked if "kernel_details" in event["args"]]
    # Each device has its own launching thread, even where several share a GPU.
    threads = {e["args"]["correlation_id"]: e["tid"] for e in linked if e not in kernels}
    return [kernel | {"device": threads[kernel["args"]["correlation_id"]]} for kernel in kernels]


def _report(title: str, kernels: list[dict[str, Any]]) -> None:
    ours = [kernel for kernel in kernels if kernel["name"].startswith("jaxcoll_")]
    others = [kernel for kernel in kernels if kernel not in ours]
    streams = {kernel["tid"] for kernel in ours} - {kernel["tid"] for kernel in others}
    span = max(k["ts"] + k["dur"] for k in kernels) - min(k["ts"] for k in kernels)
    shared = sum(
        max(0, min(a["ts"] + a["dur"], b["ts"] + b["dur"]) - max(a["ts"], b["ts"]))
        for a in ours
        for b in others
        if a["device"] == b["device"]
    )
    print(
        f"{title}: {len(ours)} kernels of jaxcoll, on {len(streams)} streams that compute does not "
        f"use. They took {sum(k['dur'] for k in ours):.0f} us, {shared:.0f} us of it beside their "
        f"own device's compute. First kernel to last: {span:.0f} us."
    )


def main() -> None:
    if jax.default_backend() != "gpu":
        sys.exit("This needs GPUs.")
    mesh = jax.sharding.Mesh(np.array(jax.devices()), (AXIS,))
    n, placement = mesh.size, jax.NamedSharding(mesh, jax.P(AXIS))
    x = jax.device_put(np.arange(n * n << 24, dtype=np.int32), placement)
    w = jax.device_put(np.zeros((n * 4096, 4096), jnp.bfloat16), placement)
    aside = _on_stream(_exchange, "collective")
    for title, exchange, compute in [
        ("as jaxcoll places it", _exchange, _products),
        ("on its own stream", aside, _products),
        ("the compute on another too", aside, _on_stream(_products, "1")),
    ]:
        program = sharded(lambda x, w, f=exchange, g=compute: (f(x), g(w)), mesh)
        expected = np.asarray(x).reshape(n, n, -1).transpose(1, 0, 2).ravel()
        np.testing.assert_array_equal(program(x, w)[0], expected)
        jax.block_until_ready(program(x, w))  # A program's first two runs are slower.
        # Several runs, so that the GPU is the limit and not the host.
        _report(title, _kernels(lambda program=program: [program(x, w) for _ in range(10)]))


if __name__ == "__main__":
    main()
