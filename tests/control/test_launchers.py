"""`init` under each launcher."""

import importlib.util
import os
import shutil
import subprocess
import sys
import types

import jax
import numpy as np
import pytest

import jaxcoll
from jaxcoll import CollectiveTimeoutError, UsageError, _jax
from jaxcoll._comm import bootstrap
from jaxcoll._launch.placement import rank_variables
from pools import free_port, mpiexec

from .forks import raises, run, run_each

# Joins twice, and exits without closing.
SCRIPT = """
import jaxcoll, numpy as np
jaxcoll.init().close()
comm = jaxcoll.init()
ranks = jaxcoll.allgather(np.int32(comm.rank), comm)
print(f"{jaxcoll._comm.bootstrap.find_launcher().name} {comm.rank} {ranks}\\n", end="")
"""


def join_twice():
    first = jaxcoll.init(timeout=60)
    assert jaxcoll.init() is first
    first.close()
    comm = jaxcoll.init(timeout=60)
    ranks = jaxcoll.allgather(np.int32(comm.rank), comm).tolist()
    return bootstrap.find_launcher().name, comm.name, comm.rank, ranks


def both_join(launcher):
    return [(launcher, "world", rank, [0, 1]) for rank in range(2)]


def launch(command, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAXCOLL_SHARED_DIR": str(tmp_path)}
    done = subprocess.run(
        [*command, script], env=environment, capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stderr
    assert list(tmp_path.iterdir()) == [script]
    return sorted(done.stdout.splitlines())


def test_without_a_launcher_the_error_lists_them(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_PROCID": "0"})
    with raises(UsageError, "no launcher .*jaxcoll run.*mpirun, torchrun or srun"):
        jaxcoll.init()
    monkeypatch.setattr(os, "environ", {"JAXCOLL_ID": "00", "JAXCOLL_NRANKS": "two"})
    with raises(UsageError, "JAXCOLL_NRANKS='two' is not a whole number"):
        jaxcoll.init()


POD = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
TORCH = POD | {"RANK": "11", "WORLD_SIZE": "16", "LOCAL_RANK": "3"}
TORCHRUN = TORCH | {"TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "8"}
STEP = {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2"}
SRUN = STEP | {"SLURM_LOCALID": "1"}
MPICH = {"PMI_RANK": "6", "MPI_LOCALRANKID": "2", "MPI_LOCALNRANKS": "4"}
OPEN_MPI = {f"OMPI_COMM_WORLD_{x}": "0" for x in ("RANK", "LOCAL_RANK")}
NESTED = {
    "a pod by itself": (POD, ("torchrun", 0, False)),
    "mpiexec in a pod": (POD | MPICH, ("MPICH", 2, True)),
    "mpiexec in one of several pods": (TORCH | MPICH, ("MPICH", 2, True)),
    "srun in a pod": (POD | SRUN, ("srun", 1, True)),
    "torchrun under srun": (SRUN | TORCHRUN, ("torchrun", 3, True)),
    "torchrun under mpiexec": (MPICH | TORCHRUN, ("torchrun", 3, True)),
    "a script under srun sets torch's": (SRUN | TORCH, ("torchrun", 3, True)),
    "srun --mpi=pmi2": (SRUN | {"PMI_RANK": "5"}, ("srun", 1, True)),
    "a task for each node": (STEP | {"SLURM_STEP_NUM_NODES": "8"}, ("srun", 0, False)),
    "mpirun in a step": (
        SRUN | OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"},
        ("Open MPI", 0, False),
    ),
}


@pytest.mark.parametrize("case", NESTED)
def test_the_innermost_launcher_counts(monkeypatch, case):
    variables, expected = NESTED[case]
    monkeypatch.setattr(os, "environ", dict(variables))
    launcher = bootstrap.find_launcher()
    assert (launcher.name, launcher.local_rank, launcher.shares_host) == expected


def test_jaxcoll_run():
    environments = rank_variables(bootstrap.launcher_id(), 2, "cpu", [])
    assert run_each(join_twice, environments) == both_join("jaxcoll run")


def under_jax_distributed(port):
    rank = int(os.environ["NUMBER"])
    jax.distributed.initialize(
        f"127.0.0.1:{port}", 2, rank, coordinator_bind_address=f"127.0.0.1:{port}"
    )
    joined = join_twice()
    jaxcoll.init().barrier()
    keys = dict(_jax.distributed_state().client.key_value_dir_get("jaxcoll/"))
    # A fork skips JAX's exit handler, so the store's server would not wait for the other rank.
    jax.distributed.shutdown()
    assert keys and not any("offer" in key for key in keys), keys
    return joined


def test_jax_distributed_whose_store_keeps_no_id():
    environments = [{"JAX_PLATFORMS": "cpu", "NUMBER": str(rank)} for rank in range(2)]
    assert run_each(under_jax_distributed, environments, free_port()) == both_join(
        "jax.distributed"
    )


def srun_variables(folder, rank, size):
    return {
        "JAX_PLATFORMS": "cpu",
        "JAXCOLL_SHARED_DIR": str(folder),
        "SLURM_JOB_ID": "12",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": str(size),
        "SLURM_PROCID": str(rank),
    }


def test_the_variables_of_srun(tmp_path):
    environments = [srun_variables(tmp_path, rank, 2) for rank in range(2)]
    assert run_each(join_twice, environments) == both_join("srun")
    assert not list(tmp_path.iterdir())


def miss(rank):
    words = f"rank {rank} has not joined after 2 s.*JAXCOLL_SHARED_DIR"
    with raises(CollectiveTimeoutError, words, ranks=[rank]):
        jaxcoll.init(timeout=2)


@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_never_calls_init_is_named_on_the_others(tmp_path, absent):
    run_each(miss, [srun_variables(tmp_path, rank, 3) for rank in {0, 1, 2} - {absent}], absent)
    assert not list(tmp_path.iterdir())


# With two hosts, the id travels through MPI.
@pytest.mark.parametrize("options", [[], ["-launcher", "fork", "-hosts", "127.0.0.1,127.0.0.2"]])
def test_mpirun_in_a_pod_of_one(tmp_path, options):
    command = mpiexec(2, *options, transport="auto")
    if options and not shutil.which("mpiexec.hydra", path=os.path.dirname(sys.executable)):
        pytest.skip("needs MPICH")
    pod = [f"{name}={value}" for name, value in POD.items()]
    lines = launch(["env", *pod, *command, sys.executable], tmp_path)
    assert lines in [[f"{name} {rank} [0 1]" for rank in (0, 1)] for name in ("MPICH", "Open MPI")]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
def test_torchrun(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    lines = launch([*command, "--master-addr=127.0.0.1", f"--master-port={free_port()}"], tmp_path)
    assert lines == ["torchrun 0 [0 1]", "torchrun 1 [0 1]"]


def test_from_mpi_and_from_cupy_refuse_other_objects():
    with raises(UsageError, "mpi4py intracommunicator"):
        jaxcoll.Communicator.from_mpi(None)
    with raises(UsageError, "NcclCommunicator"):
        jaxcoll.Communicator.from_cupy(types.SimpleNamespace())


def from_cupy():
    from cupy.cuda import nccl

    world = jaxcoll.init()
    identity = jaxcoll.replicate(nccl.get_unique_id() if world.rank == 0 else None, world)
    theirs = nccl.NcclCommunicator(2, identity, 1 - world.rank)
    with jaxcoll.Communicator.from_cupy(theirs) as comm:
        assert comm.transport == world.transport
        return comm.rank, jaxcoll.allgather(np.int32(world.rank), comm).tolist()


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")
def test_from_cupy():
    assert run(from_cupy, 2, platform="gpu") == [(1, [1, 0]), (0, [1, 0])]
