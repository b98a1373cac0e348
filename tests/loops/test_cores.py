"""A rank's cores and memory, under the launchers and the control groups of clusters."""

import os
from pathlib import Path

import pytest

from fitprof import cgroups, host
from fitprof.loops.cores import cores_of_rank, ranks_on_this_host
from tests.training import fit

MIB = 1 << 20
SRUN = "SLURM_PROCID=3 SLURM_NTASKS=16 SLURM_NNODES=2"


@pytest.fixture
def groups(monkeypatch):
    def write(membership, files):
        Path("cgroup").write_text(membership)
        for name, text in files.items():
            Path("mount", name).parent.mkdir(parents=True, exist_ok=True)
            Path("mount", name).write_text(f"{text}\n")

    monkeypatch.setattr(cgroups, "_MOUNT", os.path.abspath("mount"))
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", os.path.abspath("cgroup"))
    return write


def launch(monkeypatch, variables, allowed):
    os.environ.update(pair.split("=") for pair in variables.split())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 96)


@pytest.mark.parametrize(
    ("variables", "allowed", "cores"),
    [
        (f"{SRUN} SLURM_CPUS_PER_TASK=12 SLURM_CPUS_ON_NODE=96", 12, 12),
        (f"{SRUN} SLURM_TASKS_PER_NODE=8(x2)", 12, 12),
        (f"{SRUN} SLURM_CPUS_PER_TASK=12", 96, 12),  # --cpu-bind=none
        (f"{SRUN} SLURM_CPUS_ON_NODE=96", 96, 12),
        (f"{SRUN} SLURM_CPUS_PER_TASK=12", 1, 1),  # srun did not inherit it from sbatch
        ("SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_CPUS_PER_TASK=64 LOCAL_WORLD_SIZE=8", 64, 8),
        ("SLURM_PROCID=0 SLURM_CPUS_PER_TASK=64", 64, 4),  # a batch script that spawns its ranks
        ("LOCAL_WORLD_SIZE=8", 96, 12),
        ("LOCAL_SIZE=8", 48, 6),  # DeepSpeed's launcher
        ("OMPI_COMM_WORLD_LOCAL_SIZE=8", 4, 4),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=8", 48, 12),  # bound to a socket, with three others
        ("", 96, 6),
    ],
)
def test_the_cores_of_one_of_16_ranks(groups, monkeypatch, variables, allowed, cores):
    launch(monkeypatch, variables, allowed)
    assert cores_of_rank(16, ranks_on_this_host(16)) == cores


def test_the_lowest_limit_above_the_process_counts_under_cgroup_2(groups, monkeypatch):
    job = "system.slice/slurmstepd.scope/job_7"
    files = {f"{job}/step_0/memory.max": "max", f"{job}/step_0/memory.current": 10 * MIB}
    files |= {f"{job}/memory.max": 512 * MIB, f"{job}/memory.current": 200 * MIB}
    files |= {f"{job}/memory.stat": f"anon 1\ninactive_file {50 * MIB}"}
    files |= {"system.slice/memory.max": 900 * MIB, "system.slice/memory.current": 200 * MIB}
    files |= {"other/memory.max": MIB, "other/memory.current": 0}
    files |= {f"{job}/cpu.max": "800000 100000", f"{job}/cpu.stat": "throttled_usec 7"}
    groups(f"0::/{job}/step_0\n", files | {f"{job}/step_0/cpu.max": "max 100000"})
    launch(monkeypatch, "LOCAL_WORLD_SIZE=2", 96)
    assert (host.total_memory_bytes(), host.free_memory_bytes()) == (512 * MIB, 362 * MIB)
    assert (cores_of_rank(2, 2), cgroups.throttled_ns(cgroups.cpu_statistics())) == (4, 7000)
    assert fit(trace=False, estimate=False).profile.memory.host_total_bytes == 512 * MIB


@pytest.mark.parametrize("mounted_at", ["slurm/job_7", ""], ids=["a host", "a container"])
def test_cgroup_1(groups, mounted_at):
    files = {"memory.limit_in_bytes": 512 * MIB, "memory.usage_in_bytes": 112 * MIB}
    files = {f"memory/{mounted_at}/{name}": text for name, text in files.items()}
    files |= {f"cpu/{mounted_at}/cpu.cfs_quota_us": 150, f"cpu/{mounted_at}/cpu.cfs_period_us": 100}
    groups("5:memory:/slurm/job_7/step_0\n4:cpu,cpuacct:/slurm/job_7\n1:name=systemd:/x\n", files)
    assert (host.free_memory_bytes(), list(cgroups.quotas())) == (400 * MIB, [1.5])
    assert cgroups.throttled_ns(cgroups.cpu_statistics()) is None
