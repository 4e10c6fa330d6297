"""examples/train_moe.py, run as a user runs it."""

import os
import pathlib
import re
import subprocess
import sys

SCRIPT = pathlib.Path(__file__).parents[1] / "examples" / "train_moe.py"


def train(*arguments):
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, SCRIPT, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=110)


def test_model_learns_a_text_and_matches_one_device(tmp_path):
    (tmp_path / "text").write_text("Größe zählt nicht: every rank gets the cause. " * 20)
    done = train(tmp_path / "text", "--steps", "40")
    assert done.returncode == 0, done.stderr
    first, last = re.findall(r"(?m)^ +\d+ +(\d+\.\d+) +[\d.]+ ((?: +\d+%){8})$", done.stdout)
    assert float(first[0]) > 5 and float(last[0]) < 1.5
    assert abs(sum(map(int, last[1].replace("%", "").split())) - 100) <= 4
    assert "losses match those on one device" in done.stdout


def test_text_that_is_too_short_is_refused(tmp_path):
    (tmp_path / "text").write_text("Short.")
    done = train(tmp_path / "text")
    assert done.returncode == 2
    assert "has 6 bytes; it needs more than 32" in done.stderr
