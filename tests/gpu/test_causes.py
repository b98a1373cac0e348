"""Causes on a device, whose kernels take a known time."""

import sys
import time

import pytest
import torch
from torch import nn

from fitprof.analysis.metrics import main_trace
from tests.causes import finding, marked, profile_of
from tests.gpu.device import launch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(sys.version_info < (3, 11), reason="lines need Python 3.11"),
]


@pytest.fixture
def model():
    return nn.Linear(8, 8).cuda()


def ones():
    return torch.ones(4, 8, device="cuda")


def prepared(count):
    for _ in range(count):
        time.sleep(0.02)
        yield None


@pytest.mark.parametrize("reads", [True, False])
def test_one_read_back_that_stops_the_overlap(model, reads):
    def step(_):
        loss = model(ones()).sum()
        launch(40)
        reads and loss.item()  # <-
        return loss

    profile = profile_of(step, model, None, prepared(30))
    found = finding(profile, "host_sync")
    assert bool(found) == reads
    if reads:
        assert found.where == marked(step) and "reads back" in found.evidence
        assert found.expected_ms == pytest.approx(profile.steps.total_ms - 40, rel=0.3)
        assert finding(profile, "loader_bound") is None  # that wait is the same cost


def test_a_read_back_and_work_on_the_host_in_one_function_are_two_findings(model):
    x = torch.ones(1200, 1200)

    def step(_):
        loss = model(ones()).sum()
        launch(25)
        loss.item()
        x @ x  # <-
        return loss

    profile = profile_of(step, model)
    assert finding(profile, "slow_operator").where == marked(step)
    assert "loss.item()" in finding(profile, "host_sync").evidence


def test_a_tensor_that_is_made_on_the_host_in_each_step(model):
    def step(_):
        loss = model(ones()).sum()
        launch(10)
        mask = torch.ones(1500, 1500).tril().cumsum(0).to("cuda")  # <-
        return loss + mask.sum()

    found = finding(profile_of(step, model), "host_tensors")
    assert found.where == marked(step) and "register_buffer" in found.advice


def test_a_loop_of_tiny_launches_counts_only_if_the_device_waits(model):
    tensors = [ones() for _ in range(1500)]

    def step(busy_ms):
        loss = model(ones()).sum()
        launch(busy_ms)
        [tensor.mul_(0.5) for tensor in tensors[: 1500 if busy_ms == 1 else 300]]  # <-
        return loss

    assert finding(profile_of(step, model, None, [1] * 24), "operator_loop").where == marked(step)
    assert finding(profile_of(step, model, None, [60] * 24), "operator_loop") is None


def test_a_gap_on_the_device_has_the_line_that_the_host_was_in(model):
    def step(_):
        loss = model(ones()).sum()
        time.sleep(0.02)  # <-
        return loss

    parts = main_trace(profile_of(step, model)).graph.parts
    longest = max(parts, key=lambda part: part.idle_us)
    assert (longest.where, longest.idle_us) == (marked(step), pytest.approx(25_000, abs=6000))


def test_a_gpu_that_is_present_and_unused():
    model, x = nn.Linear(1024, 1024), torch.ones(512, 1024)
    assert (
        ".to('cuda')" in finding(profile_of(lambda _: model(x).sum(), model), "unused_gpu").advice
    )


@pytest.mark.parametrize("shapes", [2, 30])
def test_cudnn_benchmark_with_changing_shapes(shapes, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model = nn.Conv1d(4, 4, 3).cuda()
    batches = [torch.ones(2, 4, 16 + n % shapes, device="cuda") for n in range(40)]
    profile = profile_of(lambda x: model(x).sum(), model, None, batches)
    assert bool(finding(profile, "cudnn_benchmark")) == (shapes == 30)


@pytest.mark.parametrize("groups", [1, 200])
def test_a_parameter_group_for_each_tensor(groups):
    model = nn.ParameterList(nn.Parameter(ones()) for _ in range(200))
    optimizer = torch.optim.AdamW([{"params": [*model][n::groups]} for n in range(groups)])
    profile = profile_of(lambda _: torch.stack([*model]).sum(), model, optimizer)
    found = finding(profile, "slow_optimizer")
    assert bool(found and "200 parameter groups" in found.evidence) == (groups == 200)


def test_emptying_the_cache_in_each_step(model):
    def step(_):
        loss = model(ones()).sum()
        blocks = [torch.empty(3 << 20, device="cuda") for _ in range(300)]
        del blocks
        torch.cuda.empty_cache()  # <-
        return loss

    assert finding(profile_of(step, model), "empty_cache").where == marked(step)
