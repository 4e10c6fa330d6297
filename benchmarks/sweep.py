"""The time of one call within a program, for each op, size and contender."""

import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax

import jaxcoll

from . import chains, contenders, outside_jax, workloads
from .timing import Session, Trial

SIZES = {"cpu": [2**13, 2**20, 2**24], "gpu": [2**13, 2**20, 2**26]}


def main_ops(session: Session) -> Iterator[None]:
    for size in session.sizes or SIZES[session.platform]:
        _measure(session, "main", session.select(workloads.MAIN), size, session.contenders)
        yield


def reductions(session: Session) -> Iterator[None]:
    names = [name for name in session.contenders if name != "copy"]
    for size in session.sizes or SIZES[session.platform]:
        _measure(session, "reductions", session.select(workloads.REDUCTIONS), size, names)
        yield


def layouts(session: Session) -> Iterator[None]:
    """Harder forms of the main ops, each beside its plain form."""
    plain = ("lax", *contenders.OURS)
    names = [name for name in session.contenders if name.removesuffix("+buffers") in plain]
    trees = tuple(op for op in workloads.LAYOUTS if "-lea" in op)
    arrays = ("allgather", "alltoall", *(op for op in workloads.LAYOUTS if op not in trees))
    for ops, default in [(trees, 100 * 2**10), (arrays, SIZES[session.platform][-1])]:
        for size in session.sizes or [default]:
            _measure(session, "layouts", session.select(ops), size, names)
            yield


def _measure(session: Session, suite: str, ops: list[str], size: int, names: list[str]) -> None:
    mesh, n = session.mesh, session.mesh.size
    loads = [workloads.make(op, size, n) for op in ops]
    entries = [
        (workload, contender)
        for workload in loads
        for contender in filter(None, map(contenders.in_jax, names))
    ]
    copy = chains.copy_workload(size, n) if loads and "copy" in names else None
    if copy and session.platform != "cpu":
        entries.append((copy, contenders.COPY))

    trials = []
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        used = list(dict.fromkeys(workload for workload, _ in entries))
        placed = dict(zip(used, pool.map(lambda w: chains.arguments(w, mesh), used), strict=True))
        chained = {(w, chains.length(w, contender.name)) for w, contender in entries}
        expected = {(w, calls): pool.submit(w.expect, calls) for w, calls in chained}

        programs = []
        for workload, contender in entries:
            if (step := contender.step(workload)) is None:
                continue
            with session.attempt(suite, workload.name, size, contender.name):
                calls = chains.length(workload, contender.name)
                program = chains.sharded(chains.chain(step, workload, calls), mesh)
                lowered = contender.lower(program, *placed[workload])
                compiled = pool.submit(chains.compile_chain, lowered, contender, calls)
                programs.append((workload, contender.name, calls, compiled))
        # A compiler that tunes on the GPU must not meet a collective that waits there.
        for *_, compiled in programs:
            compiled.exception()

        results = []
        for workload, name, calls, compiled in programs:
            with session.attempt(suite, workload.name, size, name):
                run = functools.partial(compiled.result(), *placed[workload])
                result = jax.block_until_ready(run())[0]
                jaxcoll.check()
                bus_bytes = None if workload is copy else workload.bus_bytes
                trial = Trial(workload.name, size, name, run, calls, bus_bytes)
                results.append((trial, workload, result))
        # Nor must a copy to the host, for which CUDA may wait until the GPU is idle.
        verdicts = [
            (t, pool.submit(w.verify, y, expected[w, t.calls].result())) for t, w, y in results
        ]
        results.clear()
        for trial, verdict in verdicts:
            with session.attempt(suite, trial.op, size, trial.contender):
                verdict.result()
                trials.append(trial)

    for workload in loads if "cupy" in names else []:
        with session.attempt(suite, workload.name, size, "cupy"):
            devices, calls = tuple(mesh.devices.flat), chains.length(workload)
            trials += filter(None, [outside_jax.cupy_nccl(workload, devices, calls)])
    if copy and session.platform == "cpu":
        for fresh in (True, False):
            trials.append(outside_jax.threaded_copy(copy, chains.length(copy), fresh=fresh))

    trials.sort(key=lambda trial: [*ops, "copy"].index(trial.op))
    session.time(suite, trials)
    jaxcoll.check()
