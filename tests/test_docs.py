"""Runs the examples of the manual and the docstrings. BUILD.md has their conventions."""

import ast
import dataclasses
import doctest
import os
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcoll

ROOT = pathlib.Path(__file__).parents[1]
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
# An example, with the note before it and the output after it.
EXAMPLE = re.compile(
    r"(?:^<!-- ([^\n]*) -->\n+)?^```(python|pycon|py)\n(.*?)^```$(?:\n+^```text\n(.*?)^```$)?",
    re.MULTILINE | re.DOTALL,
)
NOTES = ("ranks:", "pytest", "not run:")
SEPARATOR = "--- the next example ---"


@dataclasses.dataclass
class Example:
    line: int
    note: str
    language: str
    code: str
    output: str | None


def examples(page):
    text = page.read_text()
    found = [
        Example(text.count("\n", 0, match.start(3)) + 1, match[1] or "", *match.groups()[1:])
        for match in EXAMPLE.finditer(text)
    ]
    assert len(found) == len(re.findall(r"(?m)^ *```py", text)), f"{page}: an example is indented"
    return found


def where(predicate):
    """The examples that satisfy `predicate`, as `(page, examples)`."""
    pages = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
    chosen = [(page, list(filter(predicate, examples(page)))) for page in pages]
    return [pytest.param(*own, id=str(own[0].relative_to(ROOT))) for own in chosen if own[1]]


def run_python(folder, *arguments, devices):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment.pop("JAXCOLL_TRANSPORT", None)
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_output(page, example, expected, actual):
    matches = doctest.OutputChecker().check_output(expected, actual, FLAGS)
    assert matches, f"{page.name}:{example.line} shows\n{expected}\nbut prints\n{actual}"


@pytest.mark.parametrize(
    ("page", "found"),
    where(lambda e: e.language != "pycon" and not e.note.startswith(NOTES)),
)
def test_examples_of_a_page_run_in_order(page, found, tmp_path):
    script = ""
    for example in found:
        # At the page's own line numbers, which tracebacks and jaxcoll's messages then give.
        script += "\n" * (example.line - 1 - script.count("\n"))
        script += f"{example.code}print({SEPARATOR!r})\n"
    (tmp_path / "example.py").write_text(script)
    outputs = run_python(tmp_path, "example.py", devices=4).split(SEPARATOR + "\n")
    for example, output in zip(found, outputs[:-1], strict=True):
        if example.output is not None:
            check_output(page, example, example.output, output)


@pytest.mark.parametrize(("page", "found"), where(lambda e: e.note.startswith("ranks:")))
def test_scripts_of_a_page_run_under_the_launcher(page, found, tmp_path):
    def in_order(text):
        return "\n".join(sorted(text.splitlines()))

    for example in found:
        (tmp_path / "example.py").write_text(example.code)
        ranks = example.note.removeprefix("ranks:").strip()
        output = run_python(tmp_path, "-m", "jaxcoll", "run", "-n", ranks, "example.py", devices=1)
        if example.output is not None:
            check_output(page, example, in_order(example.output), in_order(output))


@pytest.mark.parametrize(("page", "found"), where(lambda e: e.note == "pytest"))
def test_tests_of_a_page_pass(page, found, tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["jaxcoll.testing"]')
    for example in found:
        (tmp_path / f"test_line_{example.line}.py").write_text(example.code)
    assert f" {len(found)} passed in " in run_python(tmp_path, "-m", "pytest", devices=4)


@pytest.mark.parametrize(("page", "found"), where(lambda e: e.note.startswith("not run:")))
def test_fragments_of_a_page_use_names_that_exist(page, found):
    for example in found:
        for node in ast.walk(ast.parse(example.code)):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "jaxcoll":
                assert hasattr(jaxcoll, node.attr), f"{page.name}:{example.line}: {node.attr}"


def doctests():
    texts = {}
    for path in sorted(ROOT.glob("jaxcoll/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                name = f"{path.relative_to(ROOT)}:{getattr(node, 'lineno', 1)}"
                texts[name] = ast.get_docstring(node) or ""
    for own in where(lambda example: example.language == "pycon"):
        texts[own.id] = "\n".join(example.code for example in own.values[1])
    return [pytest.param(text, id=name) for name, text in texts.items() if ">>>" in text]


@pytest.mark.devices(4)
@pytest.mark.parametrize("text", doctests())
def test_doctest(text, mesh, request):
    names = dict(jax=jax, jnp=jnp, lax=lax, np=np, P=jax.P, jaxcoll=jaxcoll, mesh=mesh)
    test = doctest.DocTestParser().get_doctest(text, names, request.node.name, None, 0)
    assert doctest.DocTestRunner(optionflags=FLAGS, verbose=False).run(test).failed == 0
