"""Measures jaxcoll beside its peers, on the GPUs if there are several and else on CPU devices.

Every result is verified before it is timed. A time is the median of the rounds, and its spread is
their interquartile range. The exit status is 1 if a result was wrong or a jaxcoll call failed.
"""

import argparse
import os
import pathlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

import jaxcoll
from jaxcoll._placement import usable_gpus

from . import (
    commands,
    contenders,
    expert_layer,
    memory,
    moe,
    results,
    single_calls,
    sweep,
    targets,
    workloads,
)
from .results import Row
from .timing import Session

# A suite adds to `session.rows`, and yields whenever it has some to show.
SUITES: dict[str, Callable[[Session], Iterator[None]]] = {
    "calls": single_calls.run,  # First, so that it sees the set-up.
    "main": sweep.main_ops,
    "reductions": sweep.reductions,
    "layouts": sweep.layouts,
    "memory": memory.run,
    "layer": expert_layer.run,
    "moe": moe.run,
    "processes": commands.processes,
    "agreement": commands.agreement,
}


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)

    def add_list(flag: str, known: tuple[str, ...], remark: str = "") -> None:
        def parse(text: str) -> list[str]:
            if unknown := [name for name in text.split(",") if name not in known]:
                parser.error(f"{flag}: {', '.join(unknown)} is not among {', '.join(known)}")
            return text.split(",")

        parser.add_argument(flag, type=parse, metavar="A,B", help=f"of {', '.join(known)}{remark}")

    def sizes(text: str) -> list[int]:
        try:
            return [results.parse_size(size) for size in text.split(",")]
        except ValueError as error:
            parser.error(f"--sizes: {error}")

    add_list("--suites", tuple(SUITES))
    add_list("--ops", (*workloads.MAIN, *workloads.REDUCTIONS, *workloads.LAYOUTS))
    add_list("--contenders", contenders.KNOWN, ". +buffers is with command buffers")
    parser.add_argument("--sizes", type=sizes, metavar="8KiB,1MiB", help="for each rank")
    parser.add_argument("--devices", type=int, help="default: all GPUs, or 4 CPU devices")
    parser.add_argument("--rounds", type=int, default=15, help="default: %(default)s")
    parser.add_argument(
        "--patience",
        type=float,
        default=120,
        metavar="SECONDS",
        help="end the run if one step takes longer (default: %(default)s)",
    )
    parser.add_argument(
        "--out",
        type=pathlib.Path,
        default="build/benchmarks",
        help="the folder for results.json and results.png (default: %(default)s)",
    )
    parser.add_argument(
        "--replay",
        type=pathlib.Path,
        metavar="JSON",
        help="measure nothing: print and plot an earlier run",
    )
    args = parser.parse_args()
    if args.rounds < 2 or (args.devices is not None and args.devices < 2):
        parser.error("--rounds and --devices must be at least 2")
    if args.replay and not args.replay.is_file():
        parser.error(f"--replay: there is no file {args.replay}")
    return args


def _mesh(count: int | None) -> Mesh:
    jax.config.update("jax_num_cpu_devices", count or 4)
    enough = jax.local_device_count() >= (count or 2)
    devices = jax.local_devices() if enough else jax.devices("cpu")
    jax.config.update("jax_default_device", devices[0])
    return Mesh(np.array(devices[:count]), (contenders.AXIS,))


def _tables(rows: list[Row]) -> str:
    return "\n".join(
        f"\n{suite}\n{results.table([row for row in rows if row.suite == suite])}"
        for suite in dict.fromkeys(row.suite for row in rows)
    )


def _describe(mesh: Mesh) -> str:
    device = mesh.devices.flat[0]
    if device.platform == "cpu":
        return f"{mesh.size} CPU devices on {len(os.sched_getaffinity(0))} cores"
    cards = len(usable_gpus())
    if 0 < cards < mesh.size:
        return f"{cards} x {device.device_kind}, shown as {mesh.size} devices"
    return f"{mesh.size} x {device.device_kind}"


def _measure(args: argparse.Namespace) -> tuple[dict[str, Any], list[Row]]:
    mesh = _mesh(args.devices)
    machine = {
        "devices": _describe(mesh),
        "jax": jax.__version__,
        "command": " ".join(["python -m benchmarks", *sys.argv[1:]]),
    }
    print(f"{machine['devices']}, jax {machine['jax']}", flush=True)
    jaxcoll.configure(timeout=args.patience / 4)
    names = args.contenders or contenders.DEFAULTS[mesh.devices.flat[0].platform]
    session = Session(mesh, args.ops, args.sizes, names, args.rounds, args.patience)
    for name in [name for name in SUITES if name in (args.suites or SUITES)]:
        shown, start = len(session.rows), time.perf_counter()
        for _ in SUITES[name](session):
            if new := session.rows[shown:]:
                took = time.perf_counter() - start
                print(f"{_tables(new)}\n(measured in {took:.0f} s)", flush=True)
                verdicts = list(targets.judge(session.rows))
                results.save(args.out / "results.json", machine, session.rows, verdicts)
            shown, start = len(session.rows), time.perf_counter()
    return machine, session.rows


def main() -> int:
    args = _parse()
    args.out.mkdir(parents=True, exist_ok=True)
    if args.replay:
        machine, rows = results.load(args.replay)
        print(_tables(rows))
    else:
        machine, rows = _measure(args)
    if not rows:
        sys.exit("Nothing was measured: the chosen suites have none of these ops or contenders.")
    if verdicts := list(targets.judge(rows)):
        print(f"\n{targets.table(verdicts)}")

    from . import plot  # matplotlib is slow to import.

    if plot.draw(args.out / "results.png", machine, rows):
        print(f"The plot is {args.out / 'results.png'}.")
    failed = [row for row in rows if row.failure]
    return any(
        "WRONG RESULT" in str(row.failure) or row.contender.partition("+")[0] in contenders.OURS
        for row in failed
    )


if __name__ == "__main__":
    sys.exit(int(main()))
