import copy
import pickle
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fitprof
from tests.fake_time import Device, InBackward
from tests.training import Tiny, fit, loader, trainer


class Slow(nn.Linear):
    def __init__(self, spend, wrap=lambda out: out):
        super().__init__(8, 8)
        self.spend, self.wrap = spend, wrap

    def forward(self, x):
        self.spend(3)
        return self.wrap(InBackward.apply(super().forward(x), lambda: self.spend(5)) * 1)


@dataclass
class Output:
    value: torch.Tensor


class Around(Tiny):
    def __init__(self, slow, use):
        super().__init__()
        self.first, self.slow, self.act = nn.Linear(8, 8), slow, nn.ReLU(inplace=True)
        self.use = use

    def forward(self, x):
        return self.net(self.act(self.use(self, x)))


def times(row):
    return pytest.approx((row.forward_ms, row.backward_ms or 0))


CASES = {
    "in place after it": (lambda m, x: m.slow(m.first(x)), 3, 5),
    "residual": (lambda m, x: m.slow(h := m.first(x)) + h, 3, 5),
    "called twice": (lambda m, x: m.slow(m.first(m.slow(x))), 6, 10),
    "first layer": (lambda m, x: m.first(m.slow(x)), 3, 5),
    "checkpointed": (lambda m, x: checkpoint(m.slow, m.first(x), use_reentrant=False), 3, 8),
    "reentrant": (lambda m, x: checkpoint(m.slow, m.first(x), use_reentrant=True) * 1, 3, 8),
}


@pytest.mark.parametrize("case", CASES)
def test_a_planted_layer_gets_its_times_and_its_neighbours_none(clock, case):
    use, forward, backward = CASES[case]
    rows = fit(Around(Slow(clock.spend), use)).profile.modules
    assert times(rows["slow"]) == times(rows[""]).expected == (forward, backward)
    for name in ("first", "act", "net", "net.0"):
        assert times(rows[name]) == (0, 0)
    assert rows["slow"].share == pytest.approx(1)


@pytest.mark.parametrize(
    ("wrap", "unwrap"), [(lambda t: {"a": [t]}, lambda o: o["a"][0]), (Output, lambda o: o.value)]
)
def test_outputs_that_are_not_plain_tensors(clock, wrap, unwrap):
    rows = fit(
        Around(Slow(clock.spend, wrap), lambda m, x: unwrap(m.slow(m.first(x))))
    ).profile.modules
    assert times(rows["slow"]) == (3, 5)


def test_a_parent_has_its_children_and_its_own_work(clock):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([Slow(clock.spend), Slow(clock.spend)])

        def forward(self, x):
            clock.spend(1)
            x = InBackward.apply(x, lambda: clock.spend(2))
            return self.layers[1](self.layers[0](x))

    rows = fit(Around(Block(), lambda m, x: m.slow(m.first(x)))).profile.modules
    assert times(rows["slow"]) == (7, 12)
    assert (rows["slow"].self_forward_ms, rows["slow"].self_backward_ms) == pytest.approx((1, 2))
    assert times(rows["slow.layers"]) == (6, 10)
    leaf = rows["slow.layers.0"]
    assert (leaf.type, leaf.calls, leaf.parameters) == ("Slow", 1, 72)
    assert (leaf.input_shape, leaf.input_bytes) == ("(4, 8)", 128)
    assert leaf.forward_flops == 2 * 4 * 64 + 32 + 32


def test_a_frozen_first_layer_has_no_backward_time():
    model = Tiny()
    model.net[0].requires_grad_(False)
    rows = fit(model).profile.modules
    assert rows["net.0"].backward_ms is None
    assert rows["net.2"].backward_ms > 0


def test_device_times_go_to_the_module_that_launched_the_work(clock, monkeypatch):
    device = Device(clock)
    monkeypatch.setattr("fitprof.session.session.clock_for", lambda _: device)
    rows = fit(Around(Slow(device.launch), CASES["residual"][0])).profile.modules
    assert (rows["slow"].device_forward_ms, rows["slow"].device_backward_ms) == pytest.approx(
        (3, 5)
    )
    assert times(rows["slow"]) == (0, 0)
    assert rows["first"].device_backward_ms == 0


@pytest.mark.parametrize("way", ["wrapped", "in place", "whole", "function"])
def test_compiled_parts_are_one_row_and_compile_no_more_often(way):
    def compilations(profiled):
        graphs, model = [], Tiny()
        options = {"backend": lambda graph, inputs: graphs.append(graph) or graph.forward}
        torch.compiler.reset()
        if way == "wrapped":
            model.net = torch.compile(model.net, **options)
        elif way == "in place":
            model.net = nn.TransformerEncoderLayer(8, 2, 8)
            model.net.compile(**options)
        elif way == "function":
            model.loss = torch.compile(model.loss, **options)
        else:
            model = torch.compile(model, **options)
        return (fit(model).profile if profiled else trainer().fit(model, loader())), len(graphs)

    (profile, with_fitprof), (_, without) = compilations(True), compilations(False)
    assert with_fitprof == without
    assert set(profile.modules) == ({""} if way in ("whole", "function") else {"", "net"})
    assert profile.estimate.route == "shapes"
    assert profile.modules[""].backward_ms > 0


def test_a_compiled_step_with_manual_optimization_is_split_and_does_not_recompile():
    class Manual(Tiny):
        def training_step(self, batch):
            self.manual_backward(self.loss(batch))
            self.optimizers().step()
            self.optimizers().zero_grad()

    model = Manual()
    model.automatic_optimization = False
    torch.compiler.reset()
    profile = fit(torch.compile(model, backend="eager")).profile
    assert profile.totals.recompiles == 0
    assert {"backward", "optimizer"} <= profile.steps.phases_ms.keys()


def test_a_scripted_part_is_one_row():
    model = Tiny()
    model.net = torch.jit.script(model.net)
    profile = fit(model).profile
    assert set(profile.modules) == {"", "net"}
    assert profile.modules["net"].backward_ms > 0
    assert profile.estimate.modules["net"].forward_macs == 4 * 160


def test_five_thousand_modules():
    model = Tiny()
    model.net = nn.Sequential(nn.Linear(8, 2), *(nn.Tanh() for _ in range(5000)))
    callback = fit(model, loader(6), trace=False)
    assert len(callback.profile.modules) == 5003
    assert (callback.run_dir / "report.html").stat().st_size < 1e6


@fitprof.profile_modules(enable=True, profile_gpu=True, skip_first=True)
class Decorated(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


def test_the_decorator_prints_the_table_without_the_first_call(clock):
    model = Decorated(Slow(clock.spend))
    assert "no call has been timed" in str(model)
    for scale in (100, 1, 1):
        model.layer.spend = lambda ms, scale=scale: clock.spend(scale * ms)
        loss = model(torch.ones(2, 8)).sum()
        clock.spend(1000)
        loss.backward()
    assert str(model).splitlines()[-1].split()[:7] == ["layer", "Slow", "1", "3", "ms", "5", "ms"]


def test_the_decorators_table_is_whole_and_costs_no_extra_call():
    model, calls = Decorated(nn.Sequential(nn.Linear(8, 64, bias=False), nn.Sigmoid())), []
    model.layer.extend(nn.Identity() for _ in range(300))
    model.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(3):
        model(torch.ones(4, 8)).sum().backward()
    rows = {line.split()[0]: line for line in str(model).partition("Modules, ")[2].splitlines()}
    assert len(calls) == 3
    assert rows["0"].split()[-8:-4] == ["4.096", "k", "4.096", "k"]  # 2 * 4 * 8 * 64, each way
    assert "1.0 KiB" in rows["1"]  # the sigmoid keeps its output
    assert "301" in rows


def test_the_decorators_estimate_is_of_the_call_that_was_timed():
    model = Decorated(nn.Sequential(nn.Linear(8, 64, bias=False), nn.Sigmoid()))
    with torch.autocast("cpu", torch.bfloat16):
        [model(torch.ones(4, 8)) for _ in range(2)]
    assert "512 B" in str(model.eval()).splitlines()[-1]
    assert not torch.is_autocast_enabled("cpu") and not model.training


def test_the_decorator_says_why_it_has_no_flops(no_child):
    model = Decorated(nn.Linear(8, 8))
    [model(torch.ones(8)) for _ in range(2)]
    assert "There are no FLOPs and no activations" in str(model)


def test_a_decorated_model_pickles_copies_and_touches_no_other_class():
    model, x = Decorated(nn.Linear(8, 8)), torch.ones(2, 8)
    expected = [model(x), model(x)][1]
    fresh = Decorated(nn.Linear(8, 8))
    fresh.load_state_dict(model.state_dict())
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), fresh):
        assert torch.equal(twin(x), expected)
    assert str(model.layer) == "Linear(in_features=8, out_features=8, bias=True)"
    assert "__call__" not in vars(
        fitprof.profile_modules(enable=False)(type("Plain", (nn.Module,), {}))
    )


def test_a_copy_made_in_an_instrumented_step_is_its_own():
    class Copying(Tiny):
        def on_train_batch_end(self, *_):
            twins = copy.deepcopy(self.memory), pickle.loads(pickle.dumps(self.memory))
            for twin in twins:
                twin.weight_ih_l0.data.zero_()
            outputs.append([torch.equal(twin(x)[0], self.memory(x)[0]) for twin in twins])

    model, x, outputs = Copying(), torch.ones(1, 2), []
    model.memory = nn.LSTM(2, 2)
    fit(model, estimate=False)
    assert outputs == [[False, False]] * 20
