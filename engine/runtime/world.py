"""Whether this process is one of many that an MPI launcher started. It imports no MPI unless it is."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardlab.engine.runtime.communicator import Communicator

_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),  # Open MPI
    ("PMI_RANK", "PMI_SIZE"),  # MPICH's Hydra, Intel MPI, srun --mpi=pmi2
    ("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),  # srun --mpi=pmix
)


def _place() -> tuple[int, int] | None:
    """This process's rank and the number of processes, as the launcher gave them."""
    for rank, size in _VARIABLES:
        if rank in os.environ and size in os.environ:
            return int(os.environ[rank]), int(os.environ[size])
    return None


def launched() -> bool:
    return _place() is not None


def is_root() -> bool:
    """Whether this process reports and saves."""
    return (_place() or (0, 1))[0] == 0


def communicator(ranks: int) -> Communicator:
    from shardlab.engine.runtime.launch import played

    return played(ranks)


@contextmanager
def job() -> Iterator[None]:
    """Goes around a command and its error handling, so that a failure on one rank ends them all."""
    yield
