import pytest

from fitprof.analysis.findings import verdict
from fitprof.record.parts import LOGGING, Memory, Rank, Section, Trace
from tests.records import noise, simulated


def with_totals(**totals):
    run = simulated()
    for name, value in totals.items():
        setattr(run.totals, name, value)
    return run


def with_trace(**a_step):
    run = simulated()
    figures = {
        "step_us": 1e5,
        "device_span_us": 1e5,
        "device_busy_us": 9.9e4,
        "kernels": 100,
    } | a_step
    run.traces = [Trace(file="t", has_tensor_cores=True, figures={"steps": 1} | figures)]
    return run


def with_hook(name):
    run = simulated(other=50)
    run.steps.hooks_ms, run.setup.loggers, run.setup.log_every_n_steps = (
        {name: 49},
        "MLFlowLogger",
        1,
    )
    return run


def with_memory(bytes_at, **memory):
    run = simulated()
    run.memory = Memory(**memory)
    for point in run.series:
        point.process_bytes = bytes_at(point.step)
    return run


def with_slow_rank():
    run, slow = simulated(backward=100), simulated(forward=70)
    run.setup.world_size = 2
    run.ranks = [Rank(rank=0, steps=run.steps), Rank(rank=1, steps=slow.steps)]
    return run


PLANTED = {
    "loader_bound": (simulated(loader=70), 70),
    "loader_startup": (with_totals(epochs=11, loader_restart_s=10.01), 50),
    "slow_transfer": (simulated(transfer=40), 40),
    "slow_optimizer": (simulated(optimizer=80), 80),
    "slow_hooks": (with_hook("Plotter.on_train_batch_end"), 49),
    "validation_heavy": (with_totals(validations=20, validation_s=30), 150),
    "checkpoint_heavy": (with_totals(checkpoints=20, checkpoint_s=10), 50),
    "slowdown": (simulated([1] * 100 + [2] * 100), 100),
    "recompilation": (with_totals(recompiles=10, recompile_s=21), 100),
    "memory_growth": (with_memory(lambda step: 10**9 + step * 10**6), None),
    "memory_near_limit": (with_memory(lambda step: 1, peak_bytes=95, device_total_bytes=100), None),
    "device_idle": (with_trace(device_busy_us=4e4, host_bound_idle_us=5e4), 50),
    "host_sync": (
        with_trace(device_busy_us=4e4, host_bound_idle_us=5e4, syncs=40, sync_idle_us=4.5e4),
        45,
    ),
    "no_tensor_cores": (with_trace(plain_matrix_us=8e4, tensor_core_share=0), 70),
    "exposed_communication": (with_trace(exposed_communication_us=3e4), 30),
    "straggler": (with_slow_rank(), 40),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_ranks_first_with_its_saving(fault):
    run, saving_ms = PLANTED[fault]
    assert verdict(run) == run.findings()[0].id == fault
    assert run.findings()[0].saving_ms == pytest.approx(saving_ms)


def test_healthy_runs_give_none():
    runs = [simulated(noise(seed)) for seed in range(20)]
    runs += [with_trace(), with_memory(lambda step: 10**9 * (1 + (step > 90)))]
    assert [run.findings() for run in runs] == [[]] * 22
    assert verdict(runs[0]) == "healthy"


def test_findings_are_ranked_by_the_time_saved():
    assert [f.id for f in simulated(loader=40, transfer=60).findings()] == [
        "slow_transfer",
        "loader_bound",
    ]


def test_advice_knows_the_run_and_never_repeats_what_is_on():
    run = simulated(loader=300)
    total = lambda ms: Section(count=1, total_ms=ms, mean_ms=ms, std_ms=0, min_ms=ms, max_ms=ms)  # noqa: E731
    run.sections = {"loader/__getitem__": total(100), "transform/GaussianBlur": total(70)}
    assert "num_workers=4" in run.findings()[0].advice
    assert "GaussianBlur is 70%" in run.findings()[0].evidence
    run.setup.num_workers = 8
    assert "num_workers" not in run.findings()[0].advice

    run = simulated(optimizer=80)
    run.setup.optimizer, run.setup.optimizer_can_fuse = "AdamW", True
    assert "fused=True" in run.findings()[0].advice
    run.setup.optimizer_kernels = "fused"
    assert "fused" not in run.findings()[0].advice

    run = with_totals(epochs=11, loader_restart_s=10)
    run.setup.num_workers = 2
    assert "persistent_workers" in run.findings()[0].advice
    run.setup.persistent_workers = True
    assert "persistent_workers" not in run.findings()[0].advice
    assert "MLFlowLogger" in with_hook(LOGGING).findings()[0].evidence
