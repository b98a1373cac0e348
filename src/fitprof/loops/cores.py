"""How many of a host's cores one rank has, under each launcher."""

import math
import os
import re

from fitprof import cgroups


def _number(*variables: str) -> int | None:
    """The first that is set. SLURM writes "8(x2)" for two nodes with 8 each."""
    numbers = (re.match(r"[1-9]\d*", os.environ.get(name, "")) for name in variables)
    return next((int(number[0]) for number in numbers if number), None)


def _by_srun(world_size: int) -> bool:
    """Whether each rank is a task of its own. A task may instead run torchrun."""
    tasks = _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS")
    return "SLURM_PROCID" in os.environ and tasks == world_size and not _number("LOCAL_WORLD_SIZE")


def _mpi_ranks() -> int | None:
    return _number("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def ranks_on_this_host(world_size: int) -> int:
    """For a loop that does not know. Without a launcher's word, all are taken to be here."""
    if _by_srun(world_size):
        nodes = _number("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES") or 1
        tasks = ("SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
        return min(world_size, _number(*tasks) or math.ceil(world_size / nodes))
    return min(world_size, _number("LOCAL_WORLD_SIZE", "LOCAL_SIZE") or _mpi_ranks() or world_size)


def cores_of_rank(world_size: int, ranks_here: int) -> int:
    """srun and mpirun bind each rank to its own cores. The other launchers' ranks share theirs."""
    affinity, on_host = getattr(os, "sched_getaffinity", None), os.cpu_count() or 1
    allowed = len(affinity(0)) if affinity else on_host
    of_all_ranks = allowed
    if _by_srun(world_size):
        each = _number("SLURM_CPUS_PER_TASK")
        given = each * ranks_here if each else _number("SLURM_CPUS_ON_NODE")
        of_all_ranks = max(allowed, given or allowed * ranks_here)
    elif _mpi_ranks() == ranks_here:
        of_all_ranks = max(allowed, on_host)
    share = min([of_all_ranks, *cgroups.quotas()]) // ranks_here
    return max(1, min(allowed, int(share)))
