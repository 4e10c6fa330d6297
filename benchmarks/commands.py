"""The suites that are programs of their own, since their ranks are processes."""

import importlib.util
import os
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from . import results
from .results import Row
from .timing import Session

_ROOT = pathlib.Path(__file__).parents[1]
_SECONDS = 900
_PATH = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])


def _has(session: Session, suite: str, programs: list[str], modules: list[str]) -> bool:
    missing = [name for name in programs if not shutil.which(name, path=_PATH)]
    missing += [name for name in modules if not importlib.util.find_spec(name)]
    if missing:
        session.rows.append(Row(suite, suite, 0, "set-up", failure=f"needs {', '.join(missing)}"))
    return not missing


def _output(*command: str) -> str:
    environment = {**os.environ, "PATH": _PATH, "JAX_PLATFORMS": "cpu", "JAXCOLL_TRANSPORT": "auto"}
    done = subprocess.run(
        command, cwd=_ROOT, env=environment, capture_output=True, text=True, timeout=_SECONDS
    )
    if done.returncode:
        raise RuntimeError((done.stdout + done.stderr)[-400:])
    return done.stdout


def processes(session: Session) -> Iterator[None]:
    if _has(session, "processes", ["mpiexec"], ["mpi4py", "mpi4jax"]):
        attempt = session.attempt("processes", "processes", 0, "host", 2 * _SECONDS)
        with attempt, tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "processes.json")
            options = [f"--rounds={session.rounds}", f"--out={path}"]
            _output("mpiexec", "-n", "2", sys.executable, "-m", "benchmarks.processes", *options)
            session.rows += results.load(path)[1]
    yield


def agreement(session: Session) -> Iterator[None]:
    if _has(session, "agreement", ["cmake", "ninja"], []):
        with session.attempt("agreement", "agreement", 0, "host", 2 * _SECONDS):
            session.rows += _agreement_rows(_output("benchmarks/agreement/run"))
    yield


def _agreement_rows(report: str) -> list[Row]:
    rows = []
    for ranks, hosts, time, frames in re.findall(r"\| (\d+) \| (\d+) \| (\S+) \| (\S+) \|", report):
        op = f"{ranks} ranks on {hosts} simulated hosts" if int(hosts) > 1 else f"{ranks} ranks"
        rows.append(Row("agreement", op, 0, "host", float(time)))
        if int(hosts) > 1:
            rows.append(Row("agreement", f"{op}: frames", 0, "host", float(frames), "frames"))
    [(ranks, time)] = re.findall(r"(\d+) ranks join in (\S+) ms", report)
    return [*rows, Row("agreement", f"{ranks} ranks join", 0, "host", float(time), "ms")]
