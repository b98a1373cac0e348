import gc
import os
import random
import sqlite3
import tempfile
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate
from torchmetrics import MeanMetric

import fitprof
from tests.fake_time import InBackward
from tests.training import Tiny, dataset, fit, has_note, loader, profiler, trainer


class Slow(Dataset):
    def __init__(self, batches, wait):
        self.batches, self.wait = batches, wait

    def __len__(self):
        return self.batches

    def __getitem__(self, index):
        self.wait()
        return torch.ones(8), 0


@pytest.fixture
def planted(clock, monkeypatch):
    fake = SimpleNamespace(perf_counter=lambda: clock.ns / 1e9)
    for module in ("loader", "model"):
        monkeypatch.setattr(f"fitprof.collect.benchmark.{module}.time", fake)
    spend = clock.spend

    class Planted(Tiny):
        def loss(self, batch):
            spend(4 if self.training else 3)
            return InBackward.apply(super().loss(batch), lambda: spend(6))

    return Planted(), lambda batches: DataLoader(Slow(batches, lambda: spend(25)))


@pytest.mark.parametrize("batches", [50, 4, 1])
def test_each_part_alone_per_iteration_and_per_epoch(planted, batches):
    model, make_loader = planted
    result = fitprof.benchmark(model, make_loader(batches))
    times = (result.eval_forward_ms, result.forward_ms, result.backward_ms, result.loader_ms)
    assert times == pytest.approx((3, 4, 6, 25))
    assert result.loader_overhead == pytest.approx((25 - 10) / 10)
    assert result.epoch_forward_backward_s == pytest.approx(0.010 * batches)


def test_in_the_callback(planted):
    model, make_loader = planted
    metrics = fit(model, make_loader(20), benchmark=True).profile.metrics()
    assert metrics["profile/benchmark/loader_overhead"] == pytest.approx(1.5)
    assert metrics["profile/benchmark/epoch_loader_s"] == pytest.approx(0.5)


def test_the_loaders_figure_is_its_sustained_rate():
    data = DataLoader(Slow(100, lambda: time.sleep(0.04)), num_workers=2, prefetch_factor=10)
    assert 18 < fitprof.benchmark(Tiny(), data, iterations=10).loader_ms < 38


def test_nothing_is_left_changed(capsys):
    class Stateful(Tiny):
        def __init__(self):
            super().__init__()
            self.net.insert(1, torch.nn.BatchNorm1d(16))
            self.net.insert(2, torch.nn.Dropout())
            self.mean, self.calls = MeanMetric(), 0

        def training_step(self, batch):
            self.calls += 1 + random.random()
            self.log("mean", self.mean(loss := self.loss(batch)))
            return loss

    def state():
        tensors = [*model.state_dict().values(), model.net[0].weight.grad, model.mean.mean_value]
        tensors += [torch.get_rng_state(), data.generator.get_state()]
        modes = [module.training for module in model.modules()]
        return [t.tolist() for t in tensors], modes, model.calls, random.getstate()

    model, data = Stateful(), loader(5, shuffle=True, generator=torch.Generator().manual_seed(1))
    model.training_step(next(iter(data))).backward()
    model.net[2].eval()
    before = state()
    assert fitprof.benchmark(model, data, iterations=3).backward_ms > 0
    assert state() == before
    assert "fitprof times the model" in capsys.readouterr().err


def test_a_plain_module_with_a_loss():
    result = fitprof.benchmark(
        torch.nn.Linear(8, 2), loader(), lambda model, batch: model(batch[0]).sum()
    )
    assert result.forward_backward_ms == pytest.approx(result.forward_ms + result.backward_ms)


def test_an_empty_loader_and_a_one_shot_one_get_clear_errors():
    with pytest.raises(ValueError, match="empty"):
        fitprof.benchmark(Tiny(), DataLoader(dataset(0)))
    batches = iter(loader(3))
    with pytest.raises(ValueError, match="cannot be read twice"):
        fitprof.benchmark(Tiny(), batches)
    assert len(list(batches)) == 3


def test_in_the_callback_a_one_shot_stream_loses_no_batch():
    class Once(IterableDataset):
        def __init__(self):
            self.items = ((torch.ones(8), 0) for _ in range(48))

        def __iter__(self):
            return self.items

    profile = fit(data=DataLoader(Once(), 4), benchmark=True).profile
    assert profile.totals.samples == 48
    assert profile.benchmark.loader_ms is None
    assert profile.benchmark.forward_ms > 0
    assert has_note(profile, "did not time the loader")


def test_a_model_of_thousands_of_modules_is_left_unchanged():
    model = torch.nn.Sequential(*(torch.nn.BatchNorm1d(8) for _ in range(2100)))
    fitprof.benchmark(model, loader(), warmup=0, iterations=1)
    assert all(layer.weight.grad is None and layer.num_batches_tracked == 0 for layer in model)


def test_an_open_file_and_tensors_changed_in_place_are_as_before(tmp_path):
    class Lines(IterableDataset):
        def __iter__(self):
            return (self.count.add_(len(line)).expand(8) * 1 for line in self.file)

    (tmp_path / "lines").write_text("a\nb\n")
    data = Lines()
    with (tmp_path / "lines").open() as data.file:
        data.count = torch.zeros(1)
        fitprof.benchmark(torch.nn.Linear(8, 1), DataLoader(data), warmup=0, iterations=1)
        assert (data.file.read(), data.count.item()) == ("a\nb\n", 0)


class Rows(Dataset):
    """It owns a database and a temporary file, and passes other attributes on."""

    def __init__(self):
        self.rows, self.database = dataset(48), sqlite3.connect(":memory:")
        self.scratch = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.mapped = np.memmap("mapped", np.uint8, "w+", shape=8)

    def __len__(self):
        return 48

    def __getitem__(self, index):
        assert self.database.execute("select 1") and os.path.exists(self.scratch.name)
        assert isinstance(self.mapped, np.memmap) and self.mapped.filename
        return self.rows[index]

    def __getattr__(self, name):
        return getattr(self.rows, name)

    def __del__(self):
        self.database.close()


class Hooked(Tiny):
    def __init__(self):
        super().__init__()
        self.net.insert(1, torch.nn.BatchNorm1d(16))
        self.features = features = {"all": []}
        self.net[0].register_forward_hook(lambda *call: features["all"].append(call[2]))

    def training_step(self, batch):
        return self.loss(batch) + self.features["all"].pop().square().mean()


@pytest.mark.parametrize("compiled", [False, True])
def test_closures_finalizers_and_compiling_do_not_lead_back_to_the_original(compiled):
    def trained(*callbacks):
        torch.manual_seed(0)
        model, noise = Hooked(), torch.Generator()

        def collate(rows):
            x, y = default_collate(rows)
            return x + torch.rand(8, generator=noise), y

        given = torch.compile(model, backend="eager") if compiled else model
        trainer(*callbacks).fit(given, DataLoader(Rows(), 4, collate_fn=collate))
        gc.collect()
        return [value.tolist() for value in model.state_dict().values()]

    callback = profiler(benchmark=True, trace=False)
    assert trained(callback) == trained()
    assert callback.profile.benchmark.loader_overhead is not None
