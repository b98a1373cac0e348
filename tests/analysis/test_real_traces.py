"""What is concluded from other people's traces, and from their kinds."""

import gzip
import json
from bisect import bisect_right
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import fitprof
from fitprof.analysis.findings import trace_findings
from fitprof.analysis.traces.analyse import analyse_with_work
from tests.cli.test_commands import call

DEVICE = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
MARKERS = ("ProfilerStep#", "enumerate(DataLoader)", "Optimizer.")


def device_time_by_operator(file):
    """A plain reading: the last operator to begin, of those around each launch on its thread."""
    events = [
        e for e in json.loads(gzip.decompress(file.read_bytes()))["traceEvents"] if "dur" in e
    ]
    operators, launches, found = defaultdict(list), {}, Counter()
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        if event["cat"].lower() in ("cpu_op", "operator") and not event["name"].startswith(MARKERS):
            operators[str(event["tid"])].append(event)
        elif "runtime" in event["cat"].lower() or event["cat"] == "cuda_driver":
            launches[event["args"]["correlation"]] = event
    for event in (event for event in events if event["cat"].lower() in DEVICE):
        if launch := launches.get(event["args"]["correlation"]):
            own, at = operators[str(launch["tid"])], launch["ts"] + launch["dur"] / 2
            earlier = range(bisect_right(own, at, key=lambda each: each["ts"]) - 1, -1, -1)
            around = (own[n]["name"] for n in earlier if own[n]["ts"] + own[n]["dur"] > at)
            found[next(around, None)] += event["dur"]
    return found


def test_every_operators_device_time_is_that_of_a_plain_reading(corpus):
    files = [file for file in corpus.glob("**/*.json.gz") if "not_a" not in file.name]
    for file in files:
        expected = device_time_by_operator(file)
        operators = analyse_with_work(file, by_step=False, bars=0).operators
        found = {each.name: each.self_device_us for each in operators if each.self_device_us}
        expected = {name: us for name, us in expected.items() if name and us}
        assert found == pytest.approx(expected, rel=0.001, abs=2), file.name
    assert len(files) > 10


@pytest.mark.parametrize(
    ("name", "cause", "words"),
    [
        ("a100_ddp", "exposed_communication", ["95% is all-to-all", "SendRecv", "alltoall_fwd"]),
        ("addition_first_sum", "host_sync", ["4,096 times", "first_sum.py:4"]),
        ("addition_second_sum", "device_idle", ["aten::add_ launches 4,096", "whole tensors"]),
        ("addition_third_sum", None, []),
        ("blocking_streams", "host_sync", ["pageable", "non_blocking=True"]),
        ("non_blocking_streams", None, []),
        ("fusion_mwe_trace", "device_idle", ["in unfused", "fuse"]),
        ("more_small_kernels", "device_idle", ["queue of launches runs empty"]),
    ],
)
def test_the_authors_cause_comes_first(corpus, name, cause, words):
    found = trace_findings(analyse_with_work(next(corpus.glob(f"**/{name}.json.gz"))))
    found = [each for each in found if each.id != "no_tensor_cores"]
    assert [each.id for each in found] == [cause] * bool(cause)
    text = "".join(each.evidence + each.advice for each in found)
    assert [word for word in words if word not in text] == [] and "accumulat" not in text


def event(category, name, start, us, thread=1, **args):
    place = {"pid": int(category in DEVICE), "tid": thread}
    return {"ph": "X", "cat": category, "name": name, "ts": start, "dur": us, **place, "args": args}


def step(number, start, us):
    return event("user_annotation", f"ProfilerStep#{number}", start, us)


def write(events, name="trace.json"):
    device = {"name": "NVIDIA H800", "computeMajor": 9}
    Path(name).write_text(json.dumps({"deviceProperties": [device], "traceEvents": events}))
    return name


def read(*events):
    return json.loads(call("trace", write(events), "--json"))


def test_an_unknown_kernel_is_shown_with_its_share_and_supports_no_finding():
    kernels = [event("kernel", "acme_gemm_v2", 0, 7500, 7), event("kernel", "nvjet", 7500, 2500, 7)]
    found = read(step(1, 0, 10_000), *kernels)
    assert (found["unknown_kernel_share"], found["plain_matrix_us"], found["findings"]) == (
        0.75,
        0,
        [],
    )
    assert [each["tensor_cores"] for each in found["top_kernels"]] == [None, True]


def test_an_unknown_device_is_named_and_nothing_is_concluded():
    shapes = {"Input Dims": [[512, 512]] * 2, "Input type": ["float"] * 2}
    host = [step(1, 0, 10_000), event("cpu_op", "aten::mm", 0, 6000, **shapes)]
    host.append(event("user_annotation", "enumerate(DataLoader)#x", 6000, 4000))
    found = read(*host, event("acme_work", "fc", 500, 5000, 9))
    assert (found["findings"], found["rates"]) == ([], [])
    assert "acme_work cover 50%" in found["notes"][0]
    assert "verdict: unknown" in call("trace", "trace.json")


@pytest.mark.parametrize("category", ["kernel", "gpu_memcpy", "gpu_memset"])
@pytest.mark.parametrize(
    ("place", "change"), [(4, {"dur": 2e6}), (29, {"dur": 2e6}), (4, {"dur": -5}), (4, {"ts": 0})]
)
def test_any_device_event_can_have_an_impossible_time(category, place, change):
    work = [event(category, "work", 1e15 + 1000 * n, 900, 7) for n in range(30)]
    work[place] |= change
    found = read(step(1, 1e15, 30_000), *work)
    assert 29 * 900 <= found["device_busy_us"] <= found["device_span_us"] <= 30_000
    assert "cannot be true" in found["notes"][0]


@pytest.mark.parametrize(("steps", "us"), [(1, 1500), (5, 1500), (5, 600)])
def test_a_short_step_with_an_idle_gpu_gets_a_finding(steps, us):
    events = [step(n, n * us, us) for n in range(steps)]
    events += [event("kernel", "nvjet", (n + 0.5) * us, 0.14 * us, 7) for n in range(steps)]
    [finding] = read(*events)["findings"]
    assert finding["id"] == "device_idle" and "(86%)" in finding["evidence"]


def test_work_that_leads_to_no_operator_leaves_their_device_time_absent():
    operator = event("cpu_op", "aten::mm", 0, 50, **{"External id": 5})
    found = read(operator, event("kernel", "nvjet", 60, 9, 7, correlation=5, **{"External id": 5}))
    assert "self_device_us" not in found["top_operators"][0] and "100%" in found["notes"][0]


def test_two_traces_are_compared():
    def trace(name, loader_us):
        events, us = [], loader_us + 10_000
        for n in range(6):
            events += [step(n, n * us, us), event("kernel", "nvjet", n * us + loader_us, 10_000, 7)]
            events.append(event("user_annotation", "enumerate(DataLoader)#x", n * us, loader_us))
        return write(events, name)

    before, after = trace("a.json", 1000), trace("b.json", 12_000)
    shown = call("compare", before, after, "--fail-over", "5%", code=1)
    assert shown.startswith("b is 100% slower than a: the data loader rose by 11 ms")
    assert "slower run, b: training waits for the data loader" in shown
    assert fitprof.compare(after, before).comparisons[0].changes[0].after == pytest.approx(11)
    Path("c.json").write_text("[1]")
    assert "not a torch.profiler trace" in call("compare", before, "c.json", code=2)
