"""Which MPI library a rank loads. These are stand-ins, whose only error tells them apart."""

import ctypes
import pathlib
import re
import shutil
import subprocess
from ctypes.util import find_library

import pytest

from jaxcoll import CollectiveError, _core
from jaxcoll._runtime.setup import locate_mpi

from .forks import run_each

HEADER = pathlib.Path(__file__).parents[2] / "cc/transport/mpi/api.h"
SOURCE = """
#include <string.h>
int MARK, PMPI_Init_thread;
int MPI_Init_thread(void) { return 1; }
int MPI_Error_string(int code, char* text, int* length) { strcpy(text, NAME); return 0; }
"""
MARKS = {
    "libmpi_gnu_123.so.12": "MPIR_Dup_fn",
    "libmpi.so.40": "ompi_mpi_comm_world",
    "libmpi_abi.so.1": "MPI_Abi_get_version",
}
CRAY, OPEN_MPI, STANDARD = MARKS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mpi")
    compiler = shutil.which("cc") or pytest.skip("needs a C compiler")
    others = set(re.findall(r"JAXCOLL_FUNCTION\((\w+)", HEADER.read_text()))
    others -= {"Init_thread", "Error_string"}
    source = SOURCE + "".join(f"int MPI_{name}(void) {{ return 0; }}\n" for name in others)
    for name, mark in MARKS.items():
        defines = [f"-DMARK={mark}", f'-DNAME="this is {name}"']
        command = [compiler, "-shared", "-fPIC", *defines, "-xc", "-", "-o", folder / name]
        subprocess.run(command, input=source, text=True, check=True)
    return folder


def first_error(folder, loaded):
    if loaded:
        ctypes.CDLL(folder / loaded)
    locate_mpi()
    _core.set_library_paths("MPICH", [])
    _core.set_library_paths("Open MPI", [str(folder / OPEN_MPI)])
    with pytest.raises(CollectiveError) as caught:
        _core.mpi_allgather(b"", 20)
    return str(caught.value)


@pytest.mark.parametrize(
    ("loaded", "chosen", "expected"),
    [
        (CRAY, None, f"this is {CRAY}"),
        (None, CRAY, f"this is {CRAY}"),
        (CRAY, CRAY, f"this is {CRAY}"),
        (CRAY, OPEN_MPI, f"JAXCOLL_MPI_LIBRARY=.*{OPEN_MPI}.*has loaded .*{CRAY}"),
        (None, "absent.so", "JAXCOLL_MPI_LIBRARY=.*absent.so.*No such file"),
        (STANDARD, None, f"{STANDARD} has the ABI of neither"),
        (None, None, f"this is {OPEN_MPI}"),
    ],
)
def test_the_library_of_a_task_of_srun_with_pmi2(folder, loaded, chosen, expected):
    if not (loaded or chosen) and (find_library("mpich") or find_library("mpi")):
        pytest.skip("the system has an MPI, which might serve")
    variables = {"PMI_RANK": "0", "JAXCOLL_MPI_LIBRARY": str(folder / chosen) if chosen else ""}
    [error] = run_each(first_error, [variables], folder, loaded)
    assert re.search(expected, error), error
