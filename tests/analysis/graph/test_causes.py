"""Real slow steps on the CPU, each beside its fixed twin. Their margins are wide."""

import gc
import sys
import time
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from fitprof.analysis.findings import verdict
from fitprof.analysis.metrics import main_trace
from fitprof.render.compute import by_line
from fitprof.render.verdict import headline
from tests.causes import finding, marked, profile_of
from tests.training import Tiny, fit, has_note, loader

with_lines = pytest.mark.skipif(sys.version_info < (3, 11), reason="lines need Python 3.11")
X = torch.ones(128, 256)


def stack(depth, width=256):
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(width, width), nn.Tanh())))


def parts(profile, **wanted):
    found = main_trace(profile).graph.parts
    return [part for part in found if all(getattr(part, k) == v for k, v in wanted.items())]


@with_lines
def test_each_operator_has_its_line_and_a_backward_one_its_forwards():
    model = stack(1)

    def step(_):
        y = model(X)
        y = y.sin()  # <-
        return y.cos().sum()

    profile = profile_of(step, model)
    file, _, line = marked(step).rpartition(":")
    at = {n: f"{file}:{int(line) + n}" for n in (-1, 0, 1)}
    assert {p.where for p in parts(profile, origin="aten::linear")} == {at[-1]}
    assert {p.where for p in parts(profile, origin="aten::cos")} == {at[1]}
    found = {(p.phase, p.operator, p.where) for p in parts(profile, origin="aten::sin") if p.calls}
    assert found >= {("forward", "aten::sin", at[0]), ("backward", "aten::cos", at[0])}
    (forward,) = parts(profile, operator="aten::linear", kind="matrix float32")
    assert (forward.flops, forward.module) == (2 * 128 * 256 * 256 + 128 * 256, "0")
    assert sys.gettrace() is None


@with_lines
def test_the_table_by_line_has_the_slowest_operator_and_leaves_the_loader_to_the_samples():
    model, x = nn.Linear(1024, 1024), torch.ones(512, 1024)

    def step(_):
        return model(x).sum()  # <-

    profile = profile_of(step, model, None, (time.sleep(0.04) for _ in range(20)))
    rows = by_line(profile, 10).rows
    assert parts(profile, phase="loader") and not any("loader" in row for row in rows)
    assert marked(step).endswith(rows[0][0]) and {"aten::linear", "aten::mm"} & {*rows[0]}


@with_lines
@pytest.mark.parametrize("fixed", [False, True])
def test_a_backward_pass_that_computes_nothing(fixed):
    model, x = nn.Linear(64, 64), torch.ones(100, 160, 64)

    def step(_):
        y = model(x)
        rows = y.unbind() if fixed else [y[n] for n in range(len(y))]  # <-
        return torch.stack(rows).sum()

    found = finding(profile := profile_of(step, model), "slow_operator")
    if fixed:
        assert found is None or found.kind == "tip"
        return
    # On some machines, filling the gradients takes next to nothing beside adding them up.
    fill = max(parts(profile, operator="aten::select_backward"), key=lambda part: part.host_us)
    (sums,) = parts(profile, operator="aten::add_", origin="aten::select")
    sums.host_us, fill.host_us = sums.host_us + 0.9 * fill.host_us, 0.1 * fill.host_us
    for each in (found, finding(profile, "slow_operator")):
        assert (each.kind, each.where) == ("fault", marked(step))
        assert "backward pass" in each.evidence and "unbind" in each.advice


@with_lines
def test_a_loop_of_small_operators_and_no_loop_over_layers():
    model = stack(12, 32)

    def step(_):
        y = X[:, :32]
        for layer in model:
            y = layer(y)
        return y.sum()

    def by_rows(_):
        return sum((row * row).sum() for row in model(X[:, :32]).repeat(4, 1).unbind())  # <-

    assert finding(profile_of(step, model), "operator_loop") is None
    found = finding(profile_of(by_rows, model), "operator_loop")
    assert found.where == marked(by_rows) and 0 < found.expected_ms <= found.saving_ms


def test_a_step_that_is_too_large_to_trace_gets_its_line_from_the_samples():
    model = nn.Linear(2, 2)

    def step(_):
        y = model(X[0, :2])
        for _ in range(8000):
            y = y * 1.0  # <-
        return y.sum()

    profile = profile_of(step, model, max_trace_events=50_000)
    assert (profile.traces, finding(profile, "operator_loop").where) == ([], marked(step))


@pytest.mark.parametrize("teacher_is", ["forgotten", "frozen", "trained elsewhere"])
def test_gradients_that_no_optimizer_owns(teacher_is):
    class Distilling(Tiny):
        def __init__(self):
            super().__init__()
            self.teacher = stack(5).requires_grad_(teacher_is != "frozen")

        def loss(self, batch):
            return super().loss(batch) + self.teacher(X).sum()  # <-

        def configure_optimizers(self):
            return torch.optim.SGD(self.net.parameters(), 0.1)

    model = Distilling()
    other = teacher_is == "trained elsewhere" and torch.optim.SGD(model.teacher.parameters(), 0.1)
    profile = fit(model, loader(24)).profile
    found = finding(profile, "unused_gradients")
    assert bool(found) == (teacher_is == "forgotten"), other
    if found:
        assert "teacher" in found.advice
        assert found.where == (marked(Distilling) if sys.version_info >= (3, 11) else None)
        flops = sum(part.flops for part in parts(profile, role="unused gradient") if part.kind)
        assert flops == 9 * 2 * 128 * 256 * 256  # the first layer's input needs no gradient


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_a_fault_only_while_memory_has_room(reentrant):
    model, x = stack(6), X.clone().requires_grad_()
    profile = profile_of(lambda _: checkpoint(model, x, use_reentrant=reentrant).sum(), model)
    again = [part for part in parts(profile, role="recomputed") if part.kind]
    assert sum(part.calls for part in again) == 6
    assert finding(profile, "recomputation").kind == "fault"
    profile.memory.host_total_bytes = int(1.2 * profile.memory.process_peak_bytes)
    assert finding(profile, "recomputation") is None


def test_a_gradient_penalty_is_no_recomputation():
    model, x = stack(3), X.clone().requires_grad_()

    def step(_):
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().sum()

    assert parts(profile_of(step, model), role="recomputed") == []


@pytest.mark.parametrize("sparse", [False, True])
def test_an_update_of_far_more_rows_than_the_batch_touched(sparse):
    model = nn.Sequential(nn.Embedding(100_000, 32, sparse=sparse), nn.Linear(32, 1))
    found = finding(profile_of(lambda _: model(torch.arange(64)).sum(), model), "dense_embedding")
    assert bool(found) != sparse
    assert sparse or "100,000 rows, and a batch looks up at most 64" in found.evidence


@pytest.mark.parametrize(
    ("backend", "dropout", "kind"),
    [("MATH", 0, "fault"), ("MATH", 0.1, "tip"), ("FLASH_ATTENTION", 0, None)],
)
def test_attention_that_takes_the_math_kernel(backend, dropout, kind):
    model, x = nn.Linear(16, 16), torch.ones(2, 4, 512, 16)

    def step(_):
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return F.scaled_dot_product_attention(*[model(x)] * 3, dropout_p=dropout).sum()

    found = finding(profile_of(step, model), "math_attention")
    assert (found and found.kind) == kind
    assert not dropout or "has no dropout" in found.evidence


@with_lines
def test_a_frozen_part_is_a_tip_and_no_verdict():
    model = nn.ModuleDict({"encoder": stack(24).requires_grad_(False), "head": nn.Linear(256, 1)})

    def step(_):
        features = model.encoder(X)  # <-
        return model.head(features).sum()

    profile = profile_of(step, model, torch.optim.SGD(model.head.parameters(), 0.1))
    found = finding(profile, "forward_only")
    assert (found.kind, found.where, verdict(profile)) == ("tip", marked(step), "healthy")


@with_lines
def test_a_step_that_is_mostly_unknown_work_is_not_healthy():
    model, x = nn.Linear(300, 300), torch.rand(300, 300)
    profile = profile_of(lambda _: torch.linalg.eigvals(model(x)).abs().sum(), model)
    assert (finding(profile, "slow_operator").kind, verdict(profile)) == ("tip", "unknown")
    assert "of a step is unexplained" in headline(profile, profile.findings())


@with_lines
def test_a_librarys_line_comes_with_the_users_that_led_there(tmp_path, monkeypatch):
    (package := tmp_path / "site-packages/distances").mkdir(parents=True)
    (package / "__init__.py").write_text(
        "import torch\nclass Pairs(torch.nn.Module):\n    def forward(self, x):\n"
        "        return (x[:, None] - x[None]).square().sum(-1)\n"
    )
    monkeypatch.syspath_prepend(package.parent)
    model = nn.ModuleDict({"net": stack(1), "pairs": __import__("distances").Pairs()})

    def step(_):
        return model.pairs(model.net(X)).sum()  # <-

    found = finding(profile_of(step, model), "slow_operator")
    assert found.where == marked(step)
    assert "__init__.py:4 in Pairs.forward" in found.evidence and "pairs" in found.evidence


def test_a_debuggers_trace_function_is_left_alone():
    def debugger(*_):
        return None

    model, seen = stack(1), set()
    sys.settrace(debugger)
    try:
        profile = profile_of(lambda _: seen.add(sys.gettrace()) or model(X).sum(), model)
    finally:
        sys.settrace(None)
    assert seen == {debugger} and not main_trace(profile).graph.sites
    assert parts(profile, operator="aten::linear", module="0")
    assert has_note(profile, "traced operators have no lines of your code")


@with_lines
@pytest.mark.parametrize(("first_step", "stance"), [(8, "default"), (0, "fail_on_recompile")])
def test_compiled_code_runs_as_it_would_and_the_rest_has_lines(first_step, stance):
    torch.compiler.reset()
    model, graphs = stack(1), []

    def broken(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    compiled = torch.compile(broken, backend=lambda graph, _: graphs.append(graph) or graph)

    def step(n):
        with torch.compiler.set_stance(stance if n > 1 else "default"):
            y = (compiled if n >= first_step else torch.sin)(model(X))
        return y.exp().sum()  # <-

    profile = profile_of(step, model, None, range(14))
    assert (len(graphs), sys.gettrace(), profile.conditions.eager_fallback) == (2, None, None)
    assert {part.where for part in parts(profile, operator="aten::exp")} == {marked(step)}


def test_an_exception_in_a_traced_step_takes_the_trace_function_off():
    model = stack(1)
    with pytest.raises(ZeroDivisionError):
        profile_of(lambda n: model(X).sum() * (1 / (8 - n)), model, None, range(14))
    assert (sys.gettrace(), sys._getframe().f_trace) == (None, None)


def test_a_slow_first_step_is_shown():
    model = stack(1)
    profile = profile_of(
        lambda n: time.sleep(2 * (n == 0)) or model(X).sum(), model, None, range(9)
    )
    assert profile.totals.first_step_s == pytest.approx(2, abs=0.9)
    assert "The first step took 2" in str(profile) and "warm-up" in str(profile)


@pytest.mark.parametrize(("rows", "repeats", "advised"), [(4, 100, False), (1024, 2, True)])
def test_bfloat16_is_a_tip_only_where_large_matmuls_take_the_time(rows, repeats, advised):
    model, x = nn.Linear(256, 256), torch.ones(rows, 256)
    profile = profile_of(lambda _: nn.Sequential(*[model] * repeats)(x).sum(), model)
    rates = profile.limits.flops_per_s
    rates["matrix bfloat16"] = 8 * rates["matrix float32"]  # as on a CPU with AMX
    found = finding(profile, "slow_precision")
    assert (found and found.kind) == ("tip" if advised else None)


@pytest.mark.parametrize("wrapped", ["compiled", "scripted"])
def test_a_whole_model_in_one_call_is_no_slow_line(wrapped):
    torch.compiler.reset()
    model, x = nn.Sequential(nn.Linear(8, 8), *[nn.Softsign()] * 6), torch.ones(40_000, 8)
    model = (
        torch.jit.script(model)
        if wrapped == "scripted"
        else torch.compile(model, backend="aot_eager")
    )
    found = finding(profile_of(lambda _: model(x).sum(), model), "slow_operator")
    assert found is None or found.kind == "tip"


def test_a_plain_loops_optimizer_is_no_slow_line():
    model = nn.Linear(2000, 1000)
    profile = profile_of(
        lambda _: model(torch.ones(2000)).sum(), model, torch.optim.Adam(model.parameters())
    )
    assert finding(profile, "slow_operator") is None
    assert "fused=True" in finding(profile, "slow_optimizer").advice


@pytest.mark.parametrize("values", [lambda weight: weight, lambda weight: weight.data])
def test_weights_that_are_updated_by_hand_are_owned(values):
    model = nn.ModuleDict({"a": nn.Linear(256, 256), "b": stack(5)})

    def step(_):
        with torch.no_grad():
            for weight in (w for w in model.b.parameters() if w.grad is not None):
                values(weight).sub_(1e-3 * weight.grad)
        model.b.zero_grad()
        return model.b(model.a(X)).sum()

    profile = profile_of(step, model, torch.optim.SGD(model.a.parameters(), 1e-6))
    assert parts(profile, role="unused weight gradient") == []


def test_code_that_recurses_to_the_limit_runs_as_deep_as_it_would():
    def depth(n=0):
        try:
            return depth(n + 1)
        except RecursionError:
            return n

    model, depths = stack(1), set()
    profile_of(lambda _: depths.add(depth()) or model(X).sum(), model)
    assert max(depths) - min(depths) <= 1  # Python's own call of a trace function takes one


@with_lines
@pytest.mark.parametrize("weights", [True, False])
def test_multihead_attention_that_returns_its_weights(weights):
    model = nn.ModuleDict({"attention": nn.MultiheadAttention(32, 4, batch_first=True)})
    x = torch.ones(2, 600, 32)
    profile = profile_of(lambda _: model.attention(x, x, x, need_weights=weights)[0].sum(), model)
    found = finding(profile, "math_attention")
    assert bool(found and "need_weights=False" in found.advice) == weights


@with_lines
def test_the_same_layers_run_twice():
    model, x = stack(4, 512), torch.ones(512, 512)

    def step(_):
        first = model(x)
        second = model(x)  # <-
        return (first + second).sum()

    assert finding(profile_of(step, model), "repeated_forward").where == marked(step)


def test_a_model_in_float64_is_not_told_the_precision_that_is_set():
    class Doubles(Tiny):
        def loss(self, batch):
            return self.wide(X.double().repeat(4, 1)).sum()

    model = Doubles()
    model.wide = stack(4).double()
    profile = fit(model, loader(24)).profile
    rates = profile.limits.flops_per_s
    rates["matrix float32"] = 2 * rates["matrix float64"]  # as on any CPU, without the noise
    assert finding(profile, "slow_precision").advice.startswith("Convert the model and the data")


def test_following_lines_keeps_no_tensor_alive():
    model, earlier, alive = stack(1), [], []

    def step(_):
        alive.append(sum(each() is not None for each in earlier))
        y = model(X)
        earlier.append(weakref.ref(y))
        return y.sum()

    gc.disable()
    try:
        profile_of(step, model)
    finally:
        gc.enable()
    assert not any(alive)
