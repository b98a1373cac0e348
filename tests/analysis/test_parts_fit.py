"""Lines fit their phase, parts the step, and a saving the cost that it removes: in any record."""

import time
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from fitprof.analysis import run_time
from fitprof.analysis.derive.lines import with_lines
from fitprof.analysis.derive.measurements import Measurements, SampledLines
from fitprof.analysis.findings.traced_step import TracedStep
from fitprof.record import graph
from fitprof.record.conditions import CompilerEvent, Conditions
from fitprof.record.graph import Lookup, Part, Site, StepGraph
from fitprof.record.parts import PHASES, Garbage, Memory, Trace
from fitprof.render.verdict import headline
from fitprof.settings import Settings
from tests.analysis.test_findings import PLANTED, limits, line
from tests.records import simulated
from tests.training import Tiny, fit, loader

CLOSE = 1 + 1e-6
BETWEEN_STEPS = ("loader_startup", "validation_heavy", "checkpoint_heavy", "recompilation")
ROLES = [value for name, value in vars(graph).items() if name.isupper() and type(value) is str]
times, places = st.floats(0.01, 500), st.sampled_from(["train.py:7", "train.py:8", None])
parts = st.builds(
    Part,
    phase=st.sampled_from(PHASES),
    role=st.sampled_from(ROLES),
    **dict.fromkeys(("where", "loop", "entry"), places),
    operator=st.sampled_from(["", "aten::mm", "aten::copy_", "aten::embedding"]),
    origin=st.sampled_from(["aten::mm", "aten::embedding"]),
    **dict.fromkeys(("calls", "syncs", "launches"), st.floats(0, 500)),
    **dict.fromkeys(("host_us", "overhead_us", "device_us", "wait_us"), st.floats(0, 1e6)),
    **dict.fromkeys(("flops", "bytes"), st.floats(0, 1e10)),
    kind=st.sampled_from([None, "matrix float32"]),
    **dict.fromkeys(("counted", "in_layer", "no_grad"), st.booleans()),
)
KEYS = ["syncs", "sync train.py:7", "line train.py:7", "loop in function train.py:step", *ROLES]


def sampled(phase, spent_ms):
    rows = [replace(line(ms), phase=phase, line=7 + n) for n, ms in enumerate(spent_ms)]
    return SampledLines(rows, [], sum(spent_ms))


def assert_parts_fit(run):
    steps, by_phase = run.steps, Counter()
    for each in run.lines:
        by_phase[each.phase] += each.ms * (each.phase in PHASES)
        assert each.own_ms <= CLOSE * each.ms
    if run.setup.clock != "device":
        assert all(ms <= CLOSE * steps.phases_ms.get(p, 0) for p, ms in by_phase.items())
    assert by_phase.total() <= CLOSE * steps.total_ms
    if step := TracedStep.of(run):
        assert sum(cost.ms for cost in step.costs) <= CLOSE * steps.total_ms
        assert all((cost.floor_ms or 0) <= cost.ms for cost in step.costs)
    assert_savings_fit(run)


def assert_savings_fit(run):
    found = run.findings()
    assert [f.kind for f in found] == sorted(f.kind for f in found) and headline(run, found)
    for each in (each for each in found if each.saving_ms is not None):
        assert 0 <= (each.expected_ms or 0) <= CLOSE * each.saving_ms
        if each.id not in (*BETWEEN_STEPS, "slowdown"):
            assert each.saving_ms <= CLOSE * run.steps.total_ms
            most = (run.totals.steps_s or run.totals.wall_s) / run.totals.wall_s
            assert run_time.share_of_run(run, each.saving_ms) <= CLOSE * most
    if run.setup.device_type == "cpu" and not (run.conditions and run.conditions.unused_gpu):
        assert not any("GPU" in each.evidence + each.advice for each in found)


@given(
    st.fixed_dictionaries(dict.fromkeys(PHASES, times)),
    st.dictionaries(st.sampled_from(PHASES), st.lists(times, min_size=1, max_size=3)),
    st.lists(parts, min_size=1, max_size=8),
    st.none() | st.lists(st.floats(1, 1e6), min_size=len(KEYS) + 1, max_size=len(KEYS) + 1),
    st.floats(0.1, 1),
)
def test_any_samples_and_any_graph(phases, samples, any_parts, replayed_us, of_steps):
    run = simulated(**phases)
    run.totals.steps_s, run.limits = of_steps * run.totals.wall_s, limits(float32=1e11)
    run.setup.device_type, run.setup.clock = ("cuda", "device") if replayed_us else ("cpu", "host")
    run.memory = Memory(**dict.fromkeys(("peak_bytes", "process_peak_bytes"), 1))
    run.memory.device_total_bytes = run.memory.host_total_bytes = 10**12
    run.garbage = Garbage(ms=200, called_ms=0, longest_ms=1)
    run.conditions = Conditions(graph_breaks=[CompilerEvent("train.py:7", "step", None, "why")])
    found = StepGraph(parts=any_parts, sites={f"train.py:{n}": Site("step") for n in (7, 8)})
    found.lookups, found.compiled_calls = [Lookup("train.py:7", 10**6, 8, 4)], 9
    found.traced_us, found.replayed_us = 1, replayed_us and 1
    levels = len(graph.OVERHEADS) + 1
    found.replays = {key: [us] * levels for key, us in zip(["", *KEYS], replayed_us or ())}
    run.traces = [Trace(file="t", figures={"steps": 3}, graph=found)]
    tables = {phase: sampled(phase, spent_ms) for phase, spent_ms in samples.items()}
    assert_parts_fit(with_lines(run, Measurements(step_lines=tables), Settings()))


@pytest.mark.parametrize("fault", PLANTED)
def test_the_planted_faults(fault):
    assert_savings_fit(PLANTED[fault][0])


def test_a_real_run_whose_sampled_and_traced_steps_are_the_slow_ones():
    class Cold(Tiny):
        def loss(self, batch):
            time.sleep(0.03 if self.global_step < 20 else 0.003)
            return super().loss(batch)

    run = fit(Cold(), loader(80)).profile
    assert run.lines
    assert_parts_fit(run)
