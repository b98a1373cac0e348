"""The replay, against a simulation of a host and a device that also writes the trace."""

import json
import random
from pathlib import Path

import pytest

from fitprof.analysis.findings import trace_findings
from fitprof.analysis.graph import building
from fitprof.analysis.traces.analyse import analyse_with_work

CALL_US, LATENCY_US = 8, 3


def simulate(program, steps, without=()):
    """Each instruction is an operator's name, its host time, and a kernel's time and stream.

    "aten::item" waits for all streams, and "join" makes the next kernel wait for the last one.
    """
    events, now, free, last, joins = [], 0.0, {}, 0.0, False

    def add(category, name, start, us, thread=1, **args):
        place = {"pid": int(category == "kernel"), "tid": thread}
        events.append({"ph": "X", "cat": category, "name": name, "ts": start, "dur": us, **place})
        events[-1]["args"] = args

    for step in range(steps):
        began = now
        for name, host_us, kernel_us, stream in program:
            start, now = now, now + host_us * (name not in without)
            if name == "join":
                joins = True
            elif name == "aten::item" and name not in without:
                done = max([now, *free.values()])
                add("cuda_runtime", "cudaDeviceSynchronize", now, done - now + 1)
                now = done + 2
                add("cpu_op", name, start, now - start)
            elif kernel_us and name not in without:
                begins = max(now + LATENCY_US, free.get(stream, 0), last * joins)
                free[stream] = last = begins + kernel_us
                add("cuda_runtime", "cudaLaunchKernel", now, CALL_US - 2, correlation=len(events))
                add("kernel", "kernel", begins, kernel_us, stream, correlation=len(events) - 1)
                now, joins = now + CALL_US, False
                add("cpu_op", name, start, now - start)
        add("user_annotation", f"ProfilerStep#{step}", began, now - began)
    return events, max([now, *free.values()])


def analysed(program):
    Path("trace.json").write_text(json.dumps({"traceEvents": simulate(program, 3)[0]}))
    return analyse_with_work(Path("trace.json"))


def steady_us(program, without=()):
    return (simulate(program, 40, without)[1] - simulate(program, 20, without)[1]) / 20


def any_program(chance):
    program = [("aten::mm", 20, 500, 7)]
    for _ in range(chance.randint(5, 40)):
        kind, host_us = chance.random(), chance.choice((5, 50, 900))
        if kind < 0.1:
            program.append(("aten::item", 5, 0, 0))
        elif kind < 0.25:
            program.append(("python", host_us, 0, 0))
        else:
            name = chance.choice(("aten::mm", "aten::add"))
            program.append((name, host_us, chance.choice((5, 300, 2000)), 7))
    return program


@pytest.mark.parametrize("seed", range(20))
def test_a_replay_gives_what_the_changed_program_takes(seed):
    graph = analysed(program := any_program(random.Random(seed))).graph
    assert graph.replayed_us == pytest.approx(graph.traced_us, rel=0.005)
    changes = {"": (), "syncs": ["aten::item"], "operator aten::mm": ["aten::mm"]}
    for key in changes.keys() & graph.replays.keys():
        wanted_us = steady_us(program, changes[key])
        assert graph.replays[key][0] == pytest.approx(wanted_us, rel=0.03, abs=30), key


def test_a_kernel_waits_for_the_other_stream():
    program = [
        ("aten::mm", 10, 5000, 7),
        ("join", 0, 0, 0),
        ("aten::add", 10, 3000, 8),
        ("aten::item", 5, 0, 0),
    ]
    replays = analysed(program).graph.replays
    assert replays[""][0] == pytest.approx(8000, rel=0.01)
    assert replays["operator aten::mm"][0] == pytest.approx(3000, rel=0.02)


def test_one_read_can_cost_10_ms_and_two_hundred_nothing():
    one = [("python", 10_000, 0, 0), ("aten::mm", 10, 12_000, 7), ("aten::item", 5, 0, 0)]
    first = trace_findings(analysed(one))[0]
    assert (first.id, first.expected_ms) == ("host_sync", pytest.approx(10, rel=0.02))
    many = [("aten::mm", 1, 1000, 7), ("aten::item", 1, 0, 0)] * 200
    assert "host_sync" not in [finding.id for finding in trace_findings(analysed(many))]


def test_an_unchanged_replay_of_each_real_trace_is_within_3_percent(corpus):
    files = [file for file in corpus.glob("**/*.json.gz") if "not_a" not in file.name]
    graphs = {file.name: analyse_with_work(file).graph for file in files}
    errors = {name: g.replayed_us / g.traced_us - 1 for name, g in graphs.items() if g.replays}
    assert len(errors) == len(files) - 1  # one has no device
    assert {name: error for name, error in errors.items() if abs(error) > 0.03} == {}


@pytest.mark.parametrize("seed", range(40))
def test_a_trace_with_any_times_and_missing_events_gets_a_graph_or_none(seed):
    chance = random.Random(seed)
    events = [e for e in simulate(any_program(chance), 3)[0] if chance.random() > seed / 50]
    for event in chance.sample(events, len(events) // 4):
        event[chance.choice(("ts", "dur", "tid"))] = chance.choice((0, 1, 5000, 10**7))
    Path("trace.json").write_text(json.dumps({"traceEvents": events}))
    trace = analyse_with_work(Path("trace.json"))
    assert not any("step graph" in warning for warning in trace.warnings)
    for each in trace_findings(trace):
        assert 0 <= (each.expected_ms or 0) <= each.saving_ms < float("inf")


@pytest.mark.parametrize(
    ("name", "value", "why"),
    [("_MOST_EVENTS", 2, "over 2 operators"), ("Slices", None, "TypeError")],
)
def test_a_trace_without_a_graph_keeps_its_figures_and_says_why(monkeypatch, name, value, why):
    program = [("aten::mm", 10, 1000, 7)] * 3
    whole = analysed(program)
    monkeypatch.setattr(building, name, value)
    trace = analysed(program)
    assert (trace.graph, trace.figures) == (None, whole.figures) and whole.graph
    assert "no step graph" in trace.warnings[0] and why in trace.warnings[0]
