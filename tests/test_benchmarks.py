"""The benchmarks run, and refuse results that they should not trust. No time is judged here."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

import jaxcoll
from benchmarks import contenders, sweep, targets
from benchmarks.results import Row
from benchmarks.timing import Session

ROOT = pathlib.Path(__file__).parents[1]


def benchmarks(*arguments):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.check_output(command, cwd=ROOT, env=environment, text=True, timeout=110)


def test_run_gives_tables_json_and_a_plot_that_can_be_drawn_again(tmp_path):
    options = (
        "--suites calls,main,layouts,layer --ops allgather,alltoallv --contenders lax,host,copy"
    )
    output = benchmarks(*options.split(), "--sizes=8KiB", "--rounds=2", "--out", tmp_path)
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [row for row in rows if row["failure"]] == []
    assert {row["suite"] for row in rows} == {"calls", "main", "layouts", "layer"}
    assert "speed-up over lax" in output

    again = benchmarks("--replay", tmp_path / "results.json", "--out", tmp_path / "again")
    assert again.split("\nsuite ")[1].split("The plot")[0] in output
    assert (tmp_path / "again/results.png").read_bytes() == (tmp_path / "results.png").read_bytes()


def wrong_root(workload):
    return lambda x, _: (jaxcoll.broadcast(x, "devices", root=1), None)


@pytest.mark.devices(2)
@pytest.mark.parametrize(
    ("step", "instruction", "failure"),
    [
        (wrong_root, "custom-call|all-reduce", "WRONG RESULT"),
        (lambda workload: lambda x, _: (x, None), "all-reduce", "left 0 of the chain's 101 calls"),
    ],
    ids=["wrong", "optimized away"],
)
def test_bad_contender_is_reported_and_the_others_are_timed(
    mesh, monkeypatch, step, instruction, failure
):
    bad = contenders.Contender("bad", step, instruction)
    monkeypatch.setitem(contenders._PEERS, "bad", bad)
    session = Session(mesh, ["broadcast"], [8192], ["bad", "lax"], rounds=2, patience=100)
    list(sweep.main_ops(session))
    rejected, timed = session.rows
    assert (rejected.contender, rejected.value) == ("bad", None)
    assert failure in rejected.failure
    assert timed.contender == "lax" and timed.value > 0


def test_targets_compare_with_the_best_of_lax():
    def row(contender, value):
        return Row("main", "allgather", 8192, contender, value)

    rows = [row("lax", 40), row("lax+buffers", 30), row("direct", 20), row("nccl", 36)]
    verdicts = {v.contender: (v.value, v.met) for v in targets.judge(rows)}
    assert verdicts == {"direct": (1.5, True), "nccl": (1.2, False)}
