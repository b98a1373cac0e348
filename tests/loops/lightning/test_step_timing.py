"""A real Trainer on a fake clock: each phase takes a planted time, so each figure is exact."""

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.profilers import SimpleProfiler
from torch.utils.data import DataLoader

from fitprof.collect.traces.recording import Recording
from tests.fake_time import Device, InBackward
from tests.training import Tiny, dataset, fit, has_note, loader, profiler, trainer

PLANTED = {"loader": 10, "transfer": 30, "forward": 7, "backward": 13, "optimizer": 5, "other": 0}
BARE = {"trace": False, "estimate": False, "modules": False, "lines": False}


class Unsized:
    def __init__(self, clock, batches=20, fetch_ms=10, start_ms=0):
        self.spend, self.batches = clock.spend, list(loader(batches))
        self.fetch_ms, self.start_ms = fetch_ms, start_ms

    def __iter__(self):
        self.spend(self.start_ms / 2)
        return self.items()

    def items(self):
        self.spend(self.start_ms / 2)
        for batch in self.batches:
            self.spend(self.fetch_ms)
            yield batch


class Sized(Unsized):
    def __len__(self):
        return len(self.batches)


class Stepping(torch.optim.Optimizer):
    def __init__(self, parameters, spend, closure_calls=1):
        super().__init__(parameters, {"lr": 0})
        self.spend, self.closure_calls = spend, closure_calls

    def step(self, closure=None):
        for _ in range(self.closure_calls if closure else 0):
            closure()
        self.spend(5)


class Planted(Tiny):
    closure_calls = 1

    def __init__(self, clock):
        super().__init__()
        self.spend = clock.spend

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.spend(30)
        return batch

    def loss(self, batch):
        self.spend(7)
        return InBackward.apply(super().loss(batch), lambda: self.spend(13))

    def configure_optimizers(self):
        return Stepping(self.parameters(), self.spend, self.closure_calls)


def split(callback, prefix="profile/step/"):
    metrics = callback.profile.metrics()
    phases = {name: metrics[key] for name in PLANTED if (key := f"{prefix}{name}_ms") in metrics}
    assert sum(phases.values()) == pytest.approx(metrics[f"{prefix}total_ms"])
    return pytest.approx(phases)


@pytest.mark.parametrize("kind", [Sized, Unsized])
def test_each_phase_gets_its_time_and_loader_start_is_apart(clock, kind):
    callback = fit(Planted(clock), kind(clock, start_ms=500), options={"max_epochs": 3})
    metrics = callback.profile.metrics()
    assert split(callback) == PLANTED
    assert 3 * 0.51 <= metrics["profile/run/loader_startup_s"] + 1e-9 <= 3 * 0.521
    assert metrics["profile/run/steps"] == 60
    assert metrics["profile/step/loader_share"] == pytest.approx(10 / 65)
    assert metrics["profile/step/loader_overhead"] == pytest.approx(10 / 25)
    assert metrics["profile/step/p95_ms"] == pytest.approx(65, rel=0.002)
    assert metrics["profile/throughput/samples_per_s"] == pytest.approx(4 / 0.065)


def test_validation_and_checkpoints_are_in_no_step(clock):
    class Saving(Planted):
        def on_save_checkpoint(self, checkpoint):
            self.spend(200)

    options = {"val_check_interval": 5, "enable_checkpointing": True, "num_sanity_val_steps": 1}
    saver = ModelCheckpoint(every_n_train_steps=4)
    callback = fit(Saving(clock), Sized(clock), Sized(clock, 2, 100), options, [saver], **BARE)
    metrics = callback.profile.metrics()
    assert split(callback) == PLANTED
    assert metrics["profile/run/validation_s"] == pytest.approx(4 * 2 * 0.137)
    assert metrics["profile/run/checkpoint_s"] == pytest.approx(5 * 0.2)
    assert metrics["profile/step/count"] == 18


def test_a_closure_that_runs_three_times_is_one_step(clock):
    model = Planted(clock)
    model.closure_calls = 3
    callback = fit(model, Sized(clock), **BARE)
    assert split(callback) == PLANTED | {"forward": 21, "backward": 39}
    assert callback.profile.metrics()["profile/run/steps"] == 20


def test_accumulation_spreads_the_optimizer_over_its_batches(clock):
    callback = fit(Planted(clock), Sized(clock, 24), options={"accumulate_grad_batches": 4})
    assert split(callback) == PLANTED | {"optimizer": 5 / 4}


class Manual(Planted):
    def __init__(self, clock, way):
        super().__init__(clock)
        self.automatic_optimization, self.way = False, way

    def training_step(self, batch):
        for optimizer in self.optimizers(use_pl_optimizer=self.way != "raw"):
            if self.way == "closure":
                optimizer.step(closure=lambda: self.manual_backward(self.loss(batch)))
                continue
            loss = self.loss(batch)
            loss.backward() if self.way == "plain backward" else self.manual_backward(loss)
            optimizer.step()

    def configure_optimizers(self):
        return [Stepping(self.net[i].parameters(), self.spend) for i in (0, 2)]


@pytest.mark.parametrize("way", ["usual", "raw", "closure"])
def test_manual_optimization_with_two_optimizers(clock, way):
    callback = fit(Manual(clock, way), Sized(clock))
    assert split(callback) == PLANTED | {"forward": 14, "backward": 26, "optimizer": 10}


def test_a_backward_that_lightning_does_not_see_is_absent_with_its_reason(clock):
    callback = fit(Manual(clock, "plain backward"), Sized(clock), **BARE)
    assert split(callback) == {
        "loader": 10,
        "transfer": 30,
        "forward": 40,
        "optimizer": 10,
        "other": 0,
    }
    assert has_note(callback.profile, "Backward is absent")


def test_several_loaders_add_up(clock):
    class Both(Planted):
        def training_step(self, batch):
            return self.loss(batch["a"])

    callback = fit(Both(clock), {"a": Sized(clock), "b": Sized(clock, fetch_ms=3)})
    assert split(callback) == PLANTED | {"loader": 13}
    assert callback.profile.metrics()["profile/run/samples"] == 160


def test_a_step_that_fetches_for_itself(clock):
    class Fetching(Planted):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    callback = fit(Fetching(clock), Sized(clock), options={"max_epochs": 2})
    assert split(callback) == {name: ms for name, ms in PLANTED.items() if name != "transfer"}
    assert callback.profile.metrics()["profile/run/samples"] == 160
    assert has_note(callback.profile, "transfer is absent")
    assert has_note(callback.profile, "dataloader_iter")


def test_skipped_steps(clock):
    class Skipping(Planted):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 12 else None

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            return None if batch_idx % 2 else loss

    callback = fit(Skipping(clock), Sized(clock), options={"max_epochs": 2}, **BARE)
    assert callback.profile.metrics()["profile/run/steps"] == 24
    assert split(callback) == PLANTED | {"backward": 13 * 10 / 21}


def test_a_resume_in_mid_epoch(clock):
    saver = ModelCheckpoint(".", "seven", every_n_train_steps=7)
    trainer(saver, max_steps=9, enable_checkpointing=True).fit(Planted(clock), Sized(clock))
    callback = profiler(**BARE)
    trainer(callback, max_epochs=2).fit(Planted(clock), Sized(clock), ckpt_path="seven.ckpt")
    assert split(callback) == PLANTED
    assert callback.profile.metrics()["profile/run/steps"] == 33


def test_the_trainers_own_profiler_still_works_and_comes_back(clock):
    theirs, callback = SimpleProfiler(), profiler()
    fitter = trainer(callback, profiler=theirs)
    fitter.fit(Planted(clock), Sized(clock))
    assert split(callback) == PLANTED
    assert fitter.profiler is theirs
    assert len(theirs.recorded_durations["run_training_batch"]) == 20


def test_hooks_and_logging_are_other_and_named(clock):
    class Plotter(Callback):
        def on_train_batch_end(self, *_):
            clock.spend(40)

        def on_after_backward(self, *_):
            clock.spend(2)

    class SlowLogger(Logger):
        name, version = "slow", 0

        def log_hyperparams(self, *_):
            pass

        def log_metrics(self, metrics, step=None):
            clock.spend(3)

    class Logging(Planted):
        def training_step(self, batch):
            self.log("one", 1.0)
            return self.loss(batch)

    options = {"logger": SlowLogger(), "log_every_n_steps": 1}
    callback = fit(Logging(clock), Sized(clock), options=options, others=[Plotter()])
    assert split(callback) == PLANTED | {"other": 45}
    assert "Plotter.on_train_batch_end" in callback.profile.findings()[0].evidence


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_an_evaluation_is_timed_under_its_own_name_and_leaves_the_fit_alone(clock, stage):
    callback, model = profiler(), Planted(clock)
    fitter = trainer(callback)
    fitter.fit(model, Sized(clock))
    before = callback.profile.metrics()
    getattr(fitter, stage)(model, [Sized(clock, start_ms=500), Sized(clock, start_ms=500)])
    after = callback.profile.metrics()
    assert split(callback, f"profile/{stage}/step/") == {
        "loader": 10,
        "transfer": 30,
        "forward": 7,
        "other": 0,
    }
    assert after[f"profile/{stage}/run/loader_startup_s"] == pytest.approx(1.02)
    assert after[f"profile/{stage}/trace/steps"] == 3
    assert before.items() <= after.items()


def test_epochs_of_one_batch_have_steps_without_the_loader(clock):
    callback = fit(Planted(clock), Sized(clock, 1), options={"max_epochs": 30})
    assert split(callback) == {name: ms for name, ms in PLANTED.items() if name != "loader"}
    assert has_note(callback.profile, "began or ended an epoch")


def test_a_run_without_clean_steps_says_so_and_logs_no_times():
    profile = fit(data=loader(2), trace=False).profile
    assert not [key for key in profile.metrics() if "/step/" in key or "/throughput/" in key]
    assert has_note(profile, "no clean steps")


def test_a_short_last_batch_counts_its_own_samples():
    profile = fit(data=DataLoader(dataset(10), 4), trace=False).profile
    assert profile.metrics()["profile/run/samples"] == 10


def test_mfu_follows_from_the_macs_and_the_given_peak(clock):
    metrics = fit(Planted(clock), Sized(clock), peak_flops=1e6).profile.metrics()
    macs = 4 * (2 * 8 * 16 + 3 * 16 * 2)  # the first layer's input needs no gradient
    assert metrics["profile/throughput/mfu"] == pytest.approx(2 * macs / 0.065 / 1e6)


@pytest.mark.parametrize(("fetch_ms", "felt_ms"), [(10, 0), (120, 40)])
def test_a_device_behind_the_host(clock, monkeypatch, fetch_ms, felt_ms):
    device = Device(clock)
    monkeypatch.setattr("fitprof.session.session.clock_for", lambda _: device)

    class Launching(Tiny):
        def work(self, device_ms):
            device.launch(device_ms)
            clock.spend(5)

        def loss(self, batch):
            self.work(30)
            return InBackward.apply(super().loss(batch), lambda: self.work(60))

    callback = fit(Launching(), Sized(clock, fetch_ms=fetch_ms), **BARE)
    idle = dict.fromkeys(PLANTED, 0)
    assert split(callback) == idle | {"loader": felt_ms, "forward": 30, "backward": 60}
    assert callback.profile.metrics()["profile/step/host_loader_ms"] == pytest.approx(fetch_ms)
    assert device.waits == 1  # after the last step


@pytest.mark.parametrize("after", ["an epoch", "a validation"])
def test_starting_a_trace_is_fitprofs_time(clock, monkeypatch, after):
    start = Recording.start
    monkeypatch.setattr(Recording, "start", lambda self: (clock.spend(9000), start(self)))
    options = {"max_epochs": 2} if after == "an epoch" else {"val_check_interval": 7}
    data, val = Sized(clock, 7 if after == "an epoch" else 12), Sized(clock, 1)
    totals = fit(Planted(clock), data, val, options).profile.totals
    assert totals.profiler_s == pytest.approx(9)
    assert totals.loader_startup_s + totals.validation_s < 1
