"""Each way to install jaxcoll gives a package that works outside the checkout.

These tests compile, and download the dependencies. Those from git install the last commit.
"""

import os
import pathlib
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

ROOT = pathlib.Path(__file__).parents[1]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    pytest.importorskip("build.__main__", reason="needs the package build")
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


def test_sdist_holds_no_build_product(dist):
    with tarfile.open(dist[0]) as sdist:
        names = [name.partition("/")[2] for name in sdist.getnames()]
    assert {"LICENSE", "CMakeLists.txt", "cc/module.cc", "examples/train_moe.py"} <= set(names)
    assert [name for name in names if re.search(r"^\.|^build/|\.so$|\.pyc$", name)] == []


def test_wheel_is_typed_and_links_only_the_c_and_cxx_runtimes(dist, tmp_path):
    with zipfile.ZipFile(dist[1]) as wheel:
        wheel.extractall(tmp_path)
    assert (tmp_path / "jaxcoll/py.typed").exists()
    assert (tmp_path / "jaxcoll/_core.pyi").exists()
    assert list(tmp_path.glob("*.dist-info/licenses/LICENSE"))
    assert [path.name for path in tmp_path.iterdir() if ".dist-info" not in path.name] == [
        "jaxcoll"
    ]
    [module] = tmp_path.rglob("*.so")
    needed = re.findall(r"\(NEEDED\).*\[(.+?)\.so", run("readelf", "-d", module, cwd=tmp_path))
    runtimes = {"libc", "libm", "libdl", "librt", "libpthread", "libstdc++", "libgcc_s"}
    assert "libc" in needed
    assert [name for name in needed if name not in runtimes and "ld-linux" not in name] == []


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_installed_package_trains_the_example(installer, source, tmp_path, request):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    target = request.getfixturevalue("dist")[1] if source == "wheel" else f"git+file://{ROOT}"
    python = tmp_path / "env/bin/python"
    if installer == "pip":
        run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
        run(python, "-m", "pip", "install", "--no-compile", target, cwd=tmp_path)
    else:
        uv = pytest.importorskip("uv").find_uv_bin()
        run(uv, "venv", "--python", sys.executable, "env", cwd=tmp_path)
        run(uv, "pip", "install", "--python", python, target, cwd=tmp_path)

    shutil.copy(ROOT / "examples/train_moe.py", tmp_path)
    assert "losses match" in run(python, "train_moe.py", "--steps", "10", cwd=tmp_path)
    assert "doctor" in run(tmp_path / "env/bin/jaxcoll", "--help", cwd=tmp_path)
    shutil.rmtree(tmp_path / "env")
