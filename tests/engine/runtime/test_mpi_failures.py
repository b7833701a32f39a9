"""Whatever goes wrong on any rank, the job ends with one message and leaves no file."""

import subprocess
import sys
import time

import psutil
import pytest
from real_ranks import SHARDLAB, finish, mpiexec, needs_mpi, shardlab_after, start

from shardlab.engine.runtime import world
from shardlab.schema.errors import ShardlabError

SPEC = """
context: {device_num: 2, mode: pynative}
inputs:
  table: {shape: [4, 2]}
  ids: {value: [0, 1, 2, 3], dtype: int32, layout: [2]}
layers:
  - {name: lookup, op: gather, inputs: [table, ids], layout: [2, 1]}
"""
GRAD = ("grad", "spec.yaml", "--save", "out.npz")

SHORT_GRACE = "from shardlab.engine.runtime import world; world.GRACE_S = 0.5"
NO_MPI4PY = "import sys; sys.modules['mpi4py'] = None"
ANOTHER_MPI = """
import sys, types
sys.modules["mpi4py"] = types.SimpleNamespace(MPI=types.SimpleNamespace(
    COMM_WORLD=types.SimpleNamespace(size=1), get_vendor=lambda: ("Open MPI", (5, 0, 0))))
"""
CRASH = "from shardlab.engine.runtime.eager import EagerRunner; EagerRunner.step = lambda self: 1 / 0"
DISK_FULL = """
from numpy.lib import format
def write_array(file, *given, **more):
    file.write(b"half")
    raise OSError(28, "No space left on device")
format.write_array = write_array
"""
ANNOUNCE_STEPS = """
import os, pathlib
from shardlab.engine.runtime.eager import EagerRunner
step = EagerRunner.step
EagerRunner.step = lambda self: (pathlib.Path(f"../{os.getpid()}.pid").touch(), step(self))
"""


def both(command, *flags):
    return [(2, *command, *GRAD, *flags)]


def second(command, *flags):
    return [(1, *SHARDLAB, *GRAD), (1, *command, *GRAD, *flags)]


FAILURES = {
    "too_many": ([(3, *SHARDLAB, *GRAD)], 2, "device_num is 2, but the number of processes started is 3"),
    "only_one": ([(1, *SHARDLAB, *GRAD)], 2, "use mpiexec -n 2"),
    "no_mpi4py": (both(shardlab_after(NO_MPI4PY)), 2, "real ranks need mpi4py"),
    "no_mpi4py_on_one": (second(shardlab_after(f"{NO_MPI4PY}; {SHORT_GRACE}")), 2, "rank 1: real ranks need"),
    "another_mpi": (both(shardlab_after(ANOTHER_MPI)), 2, "mpi4py uses Open MPI"),
    "bad_spec": (both(SHARDLAB, "--set", "layers.lookup.op=gathr"), 2, "did you mean 'gather'"),
    "bad_spec_on_one": (second(shardlab_after(SHORT_GRACE), "--case", "absent"), 2, "error on rank 1"),
    "bad_index_on_one": (both(SHARDLAB, "--set", "inputs.ids.value=[0, 1, 2, 9]"), 2, "lookup: "),
    "no_file_on_one": (second(SHARDLAB, "--load", "absent.npz"), 2, "no such file (on rank 1)"),
    "disk_full": (both(shardlab_after(DISK_FULL)), 2, "No space left"),
    "crash_on_one": (second(shardlab_after(f"{CRASH}; {SHORT_GRACE}")), 1, "ZeroDivisionError"),
    "crash_on_all": (both(shardlab_after(CRASH)), 1, "ZeroDivisionError"),
}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "job").mkdir()
    (folder / "spec.yaml").write_text(SPEC)
    return folder


@needs_mpi
@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_ends_the_job_with_one_message(name, folder):
    groups, status, words = FAILURES[name]
    done = mpiexec(*groups, folder=folder, timeout=60)
    assert (done.returncode, done.stdout, done.stderr.count(words)) == (status, "", 1), done.stderr
    assert done.stderr.count("Traceback") == (status == 1)
    assert [path.name for path in folder.iterdir()] == ["spec.yaml"]


@needs_mpi
def test_a_killed_rank_ends_the_job(folder):
    job = start(*both(shardlab_after(ANNOUNCE_STEPS), "--repeat", 10**9), folder=folder)
    while len(marks := list(folder.parent.glob("*.pid"))) < 2 and job.poll() is None:
        time.sleep(0.05)
    ranks = [psutil.Process(int(mark.stem)) for mark in marks]
    ranks[-1].kill()
    assert finish(job, timeout=30).returncode != 0
    assert not psutil.wait_procs(ranks, timeout=10)[1]
    assert [path.name for path in folder.iterdir()] == ["spec.yaml"]


@pytest.mark.parametrize(
    ("rank", "size"),
    [
        ("PMI_RANK", "PMI_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
    ],
)
def test_each_launcher_is_known_by_its_variables(rank, size, monkeypatch):
    assert not world.launched() and world.is_root()
    monkeypatch.setenv(rank, "2")
    monkeypatch.setenv(size, "3")
    assert world.launched() and not world.is_root()
    with pytest.raises(ShardlabError, match="processes started is 3"):
        world.communicator(1)


def test_mpi_is_not_imported_without_a_launcher():
    code = "import sys; from shardlab.engine import compile, load\n"
    code += "compile(load('matmul_exp', None, {'context.mode': 'pynative'})); print('mpi4py' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "False\n"
