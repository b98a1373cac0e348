"""Where no child can run, `estimate` works on a copy."""

import functools
import threading

import pytest
import torch
from torch import nn

from fitprof import estimate
from fitprof.estimator.copying import Copier
from fitprof.estimator.errors import Obstacle
from fitprof.estimator.shapes.fake_tensor import FakeTensor

OUTSIDE = nn.BatchNorm1d(4)
pytestmark = pytest.mark.usefixtures("no_child")


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        self.history, self.lock, self.cached = {"outputs": []}, threading.Lock(), torch.zeros(4)
        self.head = lambda x: self.layer(x)

    def forward(self, x):
        with self.lock:
            self.last = OUTSIDE(self.head(x.mul_(2)))
        self.cached += self.last.sum(0).detach()
        self.history["outputs"].append(self.last)
        return torch.dropout(self.last, 0.5, True)


@pytest.mark.parametrize("through", ["module", "closure", "real step"])
def test_the_original_is_left_as_it_was(through):
    def state():
        tensors = [*model.state_dict().values(), *OUTSIDE.state_dict().values(), model.cached, x]
        assert not any(isinstance(tensor, FakeTensor) for tensor in tensors)
        values = [tensor.tolist() for tensor in (*tensors, torch.get_rng_state())]
        return values, sorted(vars(model)), len(model.history["outputs"]), len(optimizer.state)

    model, x = Stateful(), torch.randn(3, 4)
    optimizer, before = torch.optim.Adam(model.parameters()), None
    before = state()
    run = {
        "module": model,
        "closure": lambda x: model(x),
        "real step": lambda x: (y := model(x))[y > -1e9],
    }[through]
    result = estimate(run, x, optimizer=optimizer)
    assert state() == before
    assert result.operators["aten.addmm"].forward_macs == 48
    assert result.optimizer_bytes == 2 * 20 * 4 + 2 * 4
    assert all(weight.grad is None for weight in model.parameters())


def test_a_constant_that_a_cache_kept_still_has_its_values():
    table, layer = functools.cache(torch.arange), nn.Linear(4, 4)
    estimate(lambda x: layer(x) * table(4), torch.ones(2, 4))
    assert (torch.ones(4) * table(4)).tolist() == [0, 1, 2, 3]


def test_a_copy_takes_nothing_from_a_stream_and_shares_one_object_once():
    numbers, shared = (n for n in range(3)), [1]
    copy = Copier(lambda tensor: tensor)
    stream, first = copy((numbers, shared))
    with pytest.raises(Obstacle, match="generator"):
        next(stream)
    assert copy(shared) is first is not shared
    assert list(numbers) == [0, 1, 2]
