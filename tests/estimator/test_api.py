import random

import numpy as np
import pytest
import torch
from torch import nn

from fitprof import estimate
from tests.allocator import allocator_peak

HISTORY = []


class Restless(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.utils.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4)
        self.total, self.log, self.counts = torch.zeros(4), {"losses": []}, np.zeros(2)
        self.generator, self.cached = torch.Generator(), self.norm.weight * 2

    def forward(self, x, branch):
        x.mul_(2)
        y = self.norm(self.layer(x)) * self.cached + torch.rand(4, generator=self.generator)
        self.total += y.sum(0)
        self.norm.weight.data.clamp_(max=0.5)
        self.log["losses"].append(y)
        self.counts += random.random() + np.random.rand()
        self.last, type(self).calls = y, self.calls + 1
        HISTORY.append(y)
        print("a step")
        return nn.functional.dropout(y[y > -1e9] if branch else y)


@pytest.mark.parametrize("branch", [False, True])
def test_the_model_and_its_surroundings_are_left_as_they_were(branch, capsys):
    def state():
        tensors = [*model.state_dict().values(), model.total, x, model.generator.get_state()]
        return (
            [(t.tolist(), t.requires_grad) for t in (*tensors, torch.get_rng_state())],
            [(id(p), p.grad, p._version) for p in model.parameters()],
            (sorted(vars(model)), len(model.log["losses"]), model.counts.tolist(), Restless.calls),
            (len(HISTORY), random.getstate(), np.random.get_state()[1].tolist(), x._version),
        )

    model, x = Restless(), torch.randn(3, 4)
    before = state()
    result = estimate(model, x, branch, optimizer=torch.optim.Adam)
    assert state() == before
    assert capsys.readouterr().out == ""
    assert result.modules["layer"].forward_macs >= 48
    assert result.route == ("real step" if branch else "shapes")


@pytest.mark.parametrize(
    ("use", "route"),
    [
        (lambda y: y if y.mean() < 1e9 else y @ y.T, "real step"),
        (lambda y: y[y > -1e9], "real step"),
        (lambda y: y.exp().exp() if 1 < y.abs().sum().item() < 1000 else y, "real step"),
        (lambda y: y * float(y.detach().numpy().sum()), "shapes"),
        (lambda y: y * len(y.tolist()), "shapes"),
    ],
)
def test_a_step_that_reads_values_gets_right_counts_by_a_named_route(use, route):
    layer = nn.Linear(16, 32)
    result = estimate(lambda x: use(layer(x)), torch.randn(8, 16))
    assert (result.forward_macs, result.backward_macs, result.parameters) == (4096, 4096, 544)
    assert result.route == route
    assert ("placeholder values" if route == "shapes" else "ran a real step") in result.notes[0]
    assert layer.weight.grad is None


def test_meta_tensors_cannot_give_values_that_decide_the_work():
    x = torch.empty(3, 3, device="meta")
    assert estimate(lambda x: x @ x * x.sum().item(), x).forward_macs == 27
    with pytest.raises(ValueError, match=r"\.item\(\)"):
        estimate(lambda x: x @ x if x.sum().item() > 0 else x, x)


def test_no_activation_is_allocated_and_no_weight_copied(no_child):
    model, x = nn.Sequential(nn.Linear(1024, 1024), nn.BatchNorm1d(1024)), torch.randn(4096, 1024)
    assert allocator_peak(lambda: estimate(model, x, optimizer=torch.optim.Adam)) < 1 << 16


def test_operators_that_change_a_tensors_shape_in_place():
    def run(a, b):
        out = torch.empty(0)
        torch.mm(a.t_(), b, out=out)
        return out.unsqueeze_(0) @ b.T

    assert estimate(run, torch.randn(3, 5), torch.randn(3, 7)).forward_macs == 2 * 3 * 5 * 7


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Linear(16, 4), (2, 9)), (nn.Conv2d(3, 4, 3), (2, 5, 8, 8)), (nn.LayerNorm(4), (2, 9))],
)
def test_inputs_that_do_not_fit_give_the_models_own_error(layer, shape):
    model = nn.Sequential(nn.Identity(), nn.Sequential(layer))
    with pytest.raises(RuntimeError) as own:
        model(torch.zeros(shape))
    with pytest.raises(RuntimeError) as raised:
        estimate(model, torch.zeros(shape))
    assert str(raised.value).startswith(str(own.value))
    assert f"1.0 ({type(layer).__name__}), input shapes {shape}" in str(raised.value)


def test_it_prints_as_a_table_and_shows_in_a_notebook():
    result = estimate(nn.ModuleDict({"<b>": nn.Linear(16, 32)})["<b>"], torch.empty(2, 10, 16))
    assert "10,240" in str(result)
    assert "<table>" in result._repr_html_()


@pytest.mark.parametrize(
    "use",
    [
        lambda y: torch.distributions.Normal(y, y.exp()).rsample(),
        lambda y: torch.vmap(torch.sin)(y),
        lambda y: y * torch.tensor([y.sum(), y.mean()])[0],
    ],
)
def test_distributions_vmap_and_tensors_of_tensors(use):
    layer = nn.Linear(16, 32)
    assert estimate(lambda x: use(layer(x)), torch.randn(8, 16)).backward_macs == 4096


def test_what_cannot_be_estimated_gives_a_clear_error():
    with pytest.raises(ValueError, match="sparse"):
        estimate(nn.Linear(4, 4), torch.eye(4).to_sparse())
