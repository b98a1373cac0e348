import pytest

from fitprof.analysis.findings import verdict
from fitprof.record.parts import (
    LOGGING,
    Cores,
    Garbage,
    Limits,
    Line,
    Memory,
    Operator,
    Rank,
    Section,
    Stack,
    StepCost,
    Trace,
)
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


def with_parts(run=None, setup=None, steps=None, **parts):
    run = run or simulated()
    for owner, values in ((run, parts), (run.setup, setup), (run.steps, steps)):
        for name, value in (values or {}).items():
            setattr(owner, name, value)
    return run


def line(own_ms, activity="python"):
    place = {"file": "train.py", "line": 7, "function": "step", "phase": "forward"}
    return Line(**place, ms=own_ms, own_ms=own_ms, activity=activity)


def limits(**rates):
    return Limits({f"matrix {name}": rate for name, rate in rates.items()}, 1e10, measured=True)


def tiny_work():
    sizes = dict.fromkeys(("parameters", "parameter_bytes", "buffer_bytes"), 1)
    sizes |= {f"{p}_{unit}": 1 for p in ("forward", "backward") for unit in ("macs", "flops")}
    absent = dict.fromkeys(("activation_bytes", "gradient_bytes", "optimizer_bytes", "peak_bytes"))
    parts = {"estimate": StepCost(**sizes, **absent), "stacks": [Stack([], 1)]}
    return with_parts(
        simulated(batch_size=2), steps={"flops": 1e8}, limits=limits(float32=1e11), **parts
    )


CROWDED = Cores(busy_share=0.5, waiting_threads=0.5, throttled_cores=0)
PLANTED = {
    "slow_line": (with_parts(lines=[line(20), line(25, "operators")]), 20),
    "cpu_contention": (with_parts(cores=CROWDED), 50),
    "gc_pauses": (with_parts(garbage=Garbage(ms=30, called_ms=0, longest_ms=200)), 30),
    "debug_mode": (with_parts(debug_modes=["anomaly detection"]), 90),
    "slow_precision": (
        with_parts(setup={"precision": "bf16-mixed"}, limits=limits(float32=10, bfloat16=1)),
        81,
    ),
    "padding": (with_parts(padding=0.5), 45),
    "small_batch": (tiny_work(), 0.75 * 98),
    "stalls": (with_parts(steps={"stalls": 4, "stall_ms": 40}), 40),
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
TIPS = ("small_batch", "slow_optimizer", "device_idle", "no_tensor_cores", "exposed_communication")


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_ranks_first_with_its_saving(fault):
    run, saving_ms = PLANTED[fault]
    first, is_tip = run.findings()[0], fault in TIPS
    assert (first.id, first.kind) == (fault, "tip" if is_tip else "fault")
    assert verdict(run) == ("healthy" if is_tip else fault)
    assert first.saving_ms == pytest.approx(saving_ms)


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


def test_a_brief_and_even_slowdown_is_no_fault_of_the_code():
    brief, lasting = simulated([1] * 100 + [1.4] * 100), simulated([1] * 1000 + [1.4] * 1000)
    in_one_phase = simulated()
    for point in in_one_phase.series[100:]:
        point.total_ms += 40
        point.phases_ms[2] += 40
    found = [run.findings()[0] for run in (brief, lasting, in_one_phase)]
    assert [(f.id, f.kind) for f in found] == [("slowdown", k) for k in ("tip", "fault", "fault")]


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


@pytest.mark.parametrize(
    ("setup", "throttled", "words"),
    [
        ({"torch_threads": 64}, 0, "set_num_threads(8)"),
        ({"torch_threads": 8, "num_workers": 6}, 0, "set_num_threads(2)"),
        ({"torch_threads": 1, "num_workers": 30}, 0, "num_workers=8"),
        ({"torch_threads": 8}, 3, "Raise the quota"),
        ({"torch_threads": 8}, 0, "cores of its own"),
        ({"torch_threads": 8}, None, "cores of its own"),
    ],
)
def test_the_wait_for_a_core_gets_the_remedy_for_its_cause(setup, throttled, words):
    cores = Cores(busy_share=0.5, waiting_threads=0.5, throttled_cores=throttled)
    assert (
        words in with_parts(setup=setup | {"device_type": "cpu"}, cores=cores).findings()[0].advice
    )


def test_workers_are_promised_only_the_cores_that_the_compute_leaves():
    busy = Cores(busy_share=1, waiting_threads=0, throttled_cores=0)
    setup = {"device_type": "cpu", "cpu_cores": 2, "torch_threads": 2}
    (found,) = with_parts(simulated(loader=201), setup, cores=busy).findings()
    assert (found.saving_ms, found.expected_ms) == (201, pytest.approx(300 / 2))
    assert "set_num_threads(1)" in found.advice
    (found,) = with_parts(simulated(loader=30), setup, cores=busy).findings()
    assert "num_workers" not in found.advice and "cache" in found.advice


def test_one_full_collection_and_a_little_faster_type_are_no_findings():
    once = with_parts(garbage=Garbage(ms=15, called_ms=0, longest_ms=2900))
    near = with_parts(steps={"macs": 1}, limits=limits(float32=10, bfloat16=18))
    far = with_parts(steps={"macs": 1}, limits=limits(float32=10, bfloat16=80))
    assert [[f.id for f in run.findings()] for run in (once, near, far)] == [
        [],
        [],
        ["slow_precision"],
    ]


def test_launch_blocking_and_deterministic_algorithms_where_they_cost():
    idle = with_trace(device_busy_us=4e4, host_bound_idle_us=5e4)
    (found,) = with_parts(idle, debug_modes=["launch blocking"]).findings()
    assert (found.id, found.saving_ms) == ("debug_mode", 60)
    for fill_us, wanted in ((3e4, ["debug_mode"]), (3e2, [])):
        run = with_parts(with_trace(), {"device_type": "cpu"}, debug_modes=["deterministic"])
        times = dict.fromkeys(("self_us", "total_us", "mean_us"), fill_us)
        run.traces[0].operators = [Operator(name="aten::fill_", count=1, **times)]
        assert [finding.id for finding in run.findings()] == wanted


def test_one_full_collection_in_the_loader_is_no_slow_loader():
    run = simulated([1] * 20, loader=16)
    for point in run.series:
        point.phases_ms[0] = 301 if point.step == 9 else 1
    assert [finding.id for finding in run.findings()] == ["loader_bound"]
    assert with_parts(run, garbage=Garbage(ms=15, called_ms=0, longest_ms=300)).findings() == []


def test_steady_growth_is_found_where_the_first_steps_are_read_more_often():
    run = simulated([1] * 300)
    for point in run.series:
        read = point.step < 21 or point.step % 8 == 0
        point.process_bytes = (700 + point.step << 20) if read else None
    assert "memory_growth" in [finding.id for finding in run.findings()]
