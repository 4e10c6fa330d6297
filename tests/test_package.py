"""What importing the package does, and what it exposes."""

import json
import pathlib
import subprocess
import sys
import tomllib

import jaxcoll

ROOT = pathlib.Path(__file__).parents[1]

IMPORT = """
import json, os, sys
import jax
from jax._src import xla_bridge

def state():
    descriptors = [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]
    libraries = {line.split("/")[-1].split(".")[0] for line in open("/proc/self/maps")}
    return {
        "back ends": xla_bridge.backends_are_initialized(),
        "threads": len(os.listdir("/proc/self/task")),
        "sockets": sum("socket:" in path for path in descriptors),
        "libraries": sorted(libraries & {"libcuda", "libnccl", "libnvrtc", "libmpi"}),
        "modules": sorted(set(sys.modules) & {"pytest", "cupy", "mpi4py", "cloudpickle"}),
    }

before = state()
import jaxcoll
print(json.dumps([before, state()]))
"""

OLD_JAX = "import jax; jax.__version__ = '0.9.1'; import jaxcoll"


def test_import_starts_no_back_end_thread_or_socket():
    before, after = json.loads(subprocess.check_output([sys.executable, "-c", IMPORT], timeout=60))
    assert after == before
    assert not after["back ends"]


def test_unsupported_jax_is_refused_with_what_to_install():
    done = subprocess.run(
        [sys.executable, "-c", OLD_JAX], capture_output=True, text=True, timeout=60
    )
    assert "ImportError: jaxcoll does not support jax 0.9.1" in done.stderr
    assert "jax>=0.10.2" in done.stderr.splitlines()[-1]


def test_no_name_is_public_by_accident():
    public = {name for name in vars(jaxcoll) if not name.startswith("_")}
    assert public - {"testing"} == set(jaxcoll.__all__) - {"__version__"}
    modules = {path.stem for path in (ROOT / "jaxcoll").glob("[a-z]*.py")}
    assert modules <= {"moe", "testing"}


def test_version_matches_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert jaxcoll.__version__ == project["version"]
