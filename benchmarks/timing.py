"""Timing by turns, so that a change in the machine's speed falls on all contenders alike."""

import contextlib
import dataclasses
import faulthandler
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh

import jaxcoll

from .results import Row, size_text


@dataclasses.dataclass
class Trial:
    op: str
    bytes: int
    contender: str
    run: Callable[[], Any]
    calls: int = 1  # In one run.
    bus_bytes: float | None = None


@dataclasses.dataclass
class Session:
    """What every suite is given."""

    mesh: Mesh
    ops: list[str] | None
    sizes: list[int] | None
    contenders: list[str]
    rounds: int
    patience: float
    rows: list[Row] = dataclasses.field(default_factory=list)

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform

    def select(self, ops: tuple[str, ...]) -> list[str]:
        """Those of `ops` that were asked for, by name or by the part before the slash."""
        if self.ops is None:
            return list(ops)
        return [op for op in ops if op in self.ops or op.partition("/")[0] in self.ops]

    @contextlib.contextmanager
    def attempt(
        self, suite: str, op: str, size: int, contender: str, patience: float | None = None
    ) -> Iterator[None]:
        """Records a failure, and goes on. A peer that hangs cannot be stopped, and ends the run."""
        patience = patience or self.patience
        stuck = f"{contender} has not finished {op} at {size_text(size)} in {patience:g} s."
        notice = threading.Timer(patience, print, [stuck], {"file": sys.__stderr__})
        notice.start()
        # This one needs no GIL, which the peer may hold.
        faulthandler.dump_traceback_later(patience + 1, exit=True, file=sys.__stderr__)
        try:
            yield
        except Exception as error:
            cause = jaxcoll.diagnose(error) or error
            failure = f"{type(cause).__name__}: {' '.join(str(cause).split())[:400]}"
            self.rows.append(Row(suite, op, size, contender, failure=failure))
            with contextlib.suppress(jaxcoll.CollectiveError):
                jaxcoll.check()  # Or what is pending would be blamed on the next contender.
        finally:
            notice.cancel()
            faulthandler.cancel_dump_traceback_later()

    def time(self, suite: str, trials: list[Trial]) -> None:
        samples: dict[int, list[float]] = {i: [] for i in range(len(trials))}
        order = random.Random(0)
        for _ in range(self.rounds + 1):
            for i in order.sample(list(samples), len(samples)):
                trial, earlier = trials[i], samples.pop(i)
                with self.attempt(suite, trial.op, trial.bytes, trial.contender):
                    start = time.perf_counter()
                    result = jax.block_until_ready(trial.run())
                    elapsed = time.perf_counter() - start
                    del result
                    samples[i] = [*earlier, elapsed / trial.calls * 1e6]
        for i in sorted(samples):
            trial, times = trials[i], samples[i][1:]  # The first round only warms up.
            low, median, high = statistics.quantiles(times, method="inclusive")
            row = Row(suite, trial.op, trial.bytes, trial.contender, median)
            row.spread = (high - low) / median
            row.bus_gb_s = trial.bus_bytes and trial.bus_bytes / median / 1e3
            self.rows.append(row)
