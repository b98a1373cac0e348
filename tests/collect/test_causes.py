"""The evidence for the causes on the host, from real runs."""

import gc
import os
import sys
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from fitprof.collect.garbage import _callback
from tests.servers import running
from tests.training import At, Tiny, fit, has_note, loader

BARE = {"trace": False, "estimate": False, "modules": False}


class With(Tiny):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def loss(self, batch):
        self.work(self)
        return super().loss(batch)


def found(profile):
    return {finding.id: finding for finding in profile.findings()}


@pytest.fixture
def _plain_collector():
    """With Python's own thresholds, and without other libraries' callbacks."""
    thresholds, callbacks = gc.get_threshold(), gc.callbacks[:]
    gc.set_threshold(700, 10, 10)
    gc.callbacks.clear()
    yield
    gc.set_threshold(*thresholds)
    gc.callbacks[:] = callbacks


@pytest.mark.usefixtures("_plain_collector")
@pytest.mark.parametrize("called", [False, True])
def test_garbage_collection_is_timed_and_told_from_a_call(called):
    pauses, objects = [], [[index] for index in range(60_000)]

    def stopwatch(phase, info):
        pauses.append(time.perf_counter() * (1 if phase == "stop" else -1))

    def work(model):
        if model.global_step == 2:
            gc.callbacks.append(stopwatch)
        model.kept = gc.collect() if called else [[index] for index in range(150_000)]

    profile = fit(With(work), loader(14), lines=False, **BARE).profile
    gc.callbacks.remove(stopwatch)
    assert profile.garbage.ms == pytest.approx(1000 * sum(pauses) / 12, rel=0.5)
    assert ("gc.collect()" in found(profile)["gc_pauses"].advice) == called
    del objects


@pytest.mark.usefixtures("_plain_collector")
def test_the_collectors_callback_runs_no_python_code():
    log, calls = [], []
    gc.callbacks.append(_callback(log))
    sys.setprofile(lambda frame, event, _: calls.append(event))
    gc.collect(0)
    sys.setprofile(None)
    gc.callbacks.pop()
    assert ([bool(counts) for _, counts in log[-2:]], "call" in calls) == ([True, False], False)


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs Linux's schedstat")
def test_another_job_on_the_same_core():
    cores, weights = os.sched_getaffinity(0), torch.ones(500, 500)
    os.sched_setaffinity(0, {min(cores)})
    try:
        with running([sys.executable, "-S", "-c", "while True: pass"]):
            profile = fit(With(lambda _: weights @ weights), loader(60), **BARE).profile
    finally:
        os.sched_setaffinity(0, cores)
    assert profile.cores.waiting_threads > 0.3
    assert "Another job" in found(profile)["cpu_contention"].evidence


@pytest.mark.parametrize("way", ["Trainer", "switch", None])
def test_anomaly_detection(way, request):
    request.addfinalizer(lambda: torch.autograd.set_detect_anomaly(False))
    switch = At(0, lambda: torch.autograd.set_detect_anomaly(way == "switch"))
    options, others = {"detect_anomaly": way == "Trainer"}, [switch] * (way == "switch")
    assert ("debug_mode" in found(fit(options=options, others=others, **BARE).profile)) == bool(way)


@pytest.mark.parametrize("real", [1, 6])
def test_padding_is_read_from_the_attention_mask(clock, real):
    class Masked(Tiny):
        def training_step(self, batch):
            clock.spend(20)
            return self(batch["x"]).sum()

    batch = {"x": torch.ones(4, 8), "attention_mask": (torch.arange(6) < real).repeat(4, 1)}
    profile = fit(Masked(), DataLoader([batch] * 12, None), **BARE).profile
    assert profile.padding == pytest.approx(1 - real / 6)
    saving = getattr(found(profile).get("padding"), "saving_ms", 0)
    assert saving == pytest.approx(20 * (1 - real / 6))


def test_stalls_are_counted_and_placed(clock):
    work = With(lambda model: clock.spend(410 if model.global_step in (25, 35) else 10))
    stalls = found(fit(work, loader(42), lines=False, **BARE).profile)["stalls"]
    assert stalls.saving_ms == pytest.approx(2 * 400 / 40, rel=0.01)
    assert "2 of 40" in stalls.evidence and "in forward, and step 25 is" in stalls.evidence


def test_time_that_grows_within_each_epoch(clock):
    work = With(lambda model: clock.spend(10 + 2 * (model.global_step % 20)))
    profile = fit(work, options={"max_epochs": 4}, **BARE).profile
    assert "Within each epoch" in found(profile)["slowdown"].evidence


class Keeping(Dataset):
    kept = []

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.kept.append(b"x" * (8 << 20))
        return torch.ones(4, 8), torch.zeros(4).long()


def test_memory_that_grows_in_a_worker():
    seen = []
    look = At(
        39, lambda: seen.extend(c.memory_full_info().uss for c in psutil.Process().children())
    )
    data = DataLoader(Keeping(), None, num_workers=1)
    profile = fit(With(lambda _: time.sleep(0.05)), data, others=[look], **BARE).profile
    assert profile.metrics()["profile/memory/workers_peak_bytes"] == pytest.approx(
        max(seen), rel=0.3
    )
    assert "worker" in found(profile)["memory_growth"].evidence


def test_memory_that_grows_within_each_epoch():
    def keep(model):
        time.sleep(0.045)
        model.kept = [*model.kept, b"x" * (40 << 20)] if model.global_step % 16 else []

    profile = fit(With(keep), loader(16), options={"max_epochs": 3}, **BARE).profile
    assert "within each epoch" in found(profile)["memory_growth"].evidence


def test_anomaly_detection_that_lightning_switches_off_is_a_note_and_no_finding():
    with torch.autograd.set_detect_anomaly(True):
        profile = fit(**BARE).profile
    assert "debug_mode" not in found(profile)
    assert has_note(profile, "Anomaly detection was on before the run")
