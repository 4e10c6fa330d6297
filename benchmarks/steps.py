"""The time of a whole step with lax, with jaxcoll, and with no communication."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcoll

from . import chains, contenders, lax_variants, models
from .contenders import Contender
from .models import Collectives
from .timing import Session, Trial
from .workloads import AXIS

OPS = tuple(models.MODELS)
ALONE = "no communication"
_IN_FLIGHT = 3
_TOLERANCE = 0.04  # Sums in bfloat16 depend on their order.
_OPTIONS = {"cpu": {}, "gpu": {"xla_gpu_enable_latency_hiding_scheduler": True}}

_LAX = Collectives(lambda x: lax.psum(x, AXIS), lambda x: lax.all_gather(x, AXIS, tiled=True))
_OURS = Collectives(
    lambda x: jaxcoll.allreduce(x, AXIS), lambda x: jaxcoll.allgather(x, AXIS, tiled=True)
)
_ALONE = Collectives(lambda x: x, lambda x: jnp.concatenate([x] * lax.axis_size(AXIS)))


def _entrants(op: str, names: list[str]) -> Iterator[tuple[str, Contender, Collectives]]:
    """lax is always the first, since it gives the reference."""
    plain = contenders.in_jax("lax")
    yield "lax", plain, _LAX
    for contender in filter(None, map(contenders.in_jax, names)):
        variant = lax_variants.VARIANTS.get(contender.name)
        if variant is None:
            if not contender.name.endswith(contenders.COMMUNICATOR):
                yield contender.name, contender, _OURS
        elif op == "decode" and variant.options and variant.serves("allreduce", 0):
            yield contender.name, contender, _LAX  # The options are for small calls.
    if contenders.LATE in names:
        yield contenders.LATE, dataclasses.replace(plain, settings={"late_errors": "on"}), _OURS
    if contenders.ENABLE in names:
        yield contenders.ENABLE, plain, _LAX
    yield ALONE, plain, _ALONE


@contextlib.contextmanager
def _enabled() -> Iterator[None]:
    jaxcoll.enable()
    try:
        yield
    finally:
        jaxcoll.disable()


def _check_taken_over(compiled: jax.stages.Compiled) -> None:
    table = jaxcoll.explain(compiled)
    if {row.runner for row in table} != {"jaxcoll"}:
        raise RuntimeError(f"not all collectives were taken over:\n{table}")


def _dispatch(compiled: Callable[..., Any], arguments: Any) -> list[Any]:
    return [compiled(*arguments) for _ in range(_IN_FLIGHT)]


def _verify(actual: list[np.ndarray], expected: list[np.ndarray] | None) -> None:
    """With nothing to compare with, a result must at least be finite and not all zeros."""
    for index, part in enumerate(actual):
        part = part.astype(np.float32)
        if not (np.isfinite(part).all() and part.any()):
            raise AssertionError("WRONG RESULT: it is zero or not finite")
        if expected is not None:
            wanted = expected[index].astype(np.float32)
            error = np.sqrt(np.square(part - wanted).sum() / np.square(wanted).sum())
            if not error <= _TOLERANCE:
                raise AssertionError(f"WRONG RESULT: {error:.1%} away from lax's")


def _measure(session: Session, op: str) -> None:
    model, mesh = models.make(op, session.platform), session.mesh
    arguments = jax.block_until_ready(chains.sharded(model.arguments, mesh)())
    trials = []
    # One after another: processes share the tuning of products, and wait for each other's part.
    for name, contender, collectives in _entrants(op, session.contenders):
        with session.attempt("steps", op, 0, name):
            program = chains.sharded(functools.partial(model.step, collectives), mesh)
            options = _OPTIONS[session.platform] | contender.compiler_options
            with _enabled() if name == contenders.ENABLE else contextlib.nullcontext():
                compiled = contender.lower(program, *arguments).compile(options or None)
            if name == contenders.ENABLE:
                _check_taken_over(compiled)
            run = functools.partial(_dispatch, compiled, arguments)
            trials.append(Trial(op, 0, name, run, _IN_FLIGHT))

    reference = None
    for trial in session.survivors("steps", trials):
        with session.attempt("steps", op, 0, trial.contender):
            session.job.barrier()
            last = jax.block_until_ready(trial.run())[-1]
            jaxcoll.check()
            result = [part for leaf in jax.tree.leaves(last) for part in chains.fetch(leaf)]
            if reference is None and trial.contender != "lax":
                raise RuntimeError("lax has given no result to compare with")
            _verify(result, None if trial.contender == ALONE else reference)
            reference = reference or result
    session.time("steps", trials)


def run(session: Session) -> Iterator[None]:
    for op in session.select(OPS):
        _measure(session, op)
        yield
