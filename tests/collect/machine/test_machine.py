"""The machine's series and evidence, with a real helper process and a stand-in for NVML."""

import mmap
import os
import time
from pathlib import Path
from types import SimpleNamespace

import mlflow
import psutil
import pytest
import torch
from mlflow import MlflowClient
from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor
from torch.utils.data import DataLoader, Subset

from fitprof.analysis.findings.changes import explain
from fitprof.collect.machine.means import machine_use
from fitprof.collect.machine.reader import MachineReader
from fitprof.record.machine import GpuUse, MachineUse
from fitprof.record.parts import Rank
from fitprof.record.stretches import Stretch
from tests.live_jobs import monitors
from tests.nvml import stand_in
from tests.records import simulated
from tests.servers import wait_for
from tests.training import At, Tiny, dataset, fit, has_note, loader, profiler, trainer

OURS, SPLIT = (f"{digit * 8}-0000-0000-0000-000000000000" for digit in "03")
QUICK = {"trace": False, "estimate": False, "modules": False}


@pytest.fixture
def on_gpu(monkeypatch):
    """The training stays on the CPU, and only its machine has a GPU."""
    device, make = SimpleNamespace(uuid=OURS), MachineReader.__init__
    monkeypatch.setattr(MachineReader, "__init__", lambda self, _: make(self, torch.device("cuda")))
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: device)
    stand_in.report()
    return device


class UntilRead(Tiny):
    """Trains until the machine has been read for so long."""

    def __init__(self, callback, seconds):
        super().__init__()
        self.read = lambda: (use := callback._session._machine.use()) and use.seconds >= seconds

    def training_step(self, batch):
        time.sleep(0.02)
        self.trainer.should_stop = bool(self.read())
        return self.loss(batch)


def fit_until_read(seconds=0.5, data=None, **settings):
    callback = profiler(**QUICK | settings)
    trainer(callback).fit(UntilRead(callback, seconds), data or loader(5000))
    return callback


def system_metrics(store, run_id):
    logged = MlflowClient(store).get_run(run_id).data.metrics
    return {
        key.removeprefix("system/"): v for key, v in logged.items() if key.startswith("system/")
    }


def test_the_series_have_mlflows_names_and_only_this_jobs_gpu(store, on_gpu):
    callback = fit_until_read(tracking_uri=store)
    found, figures = system_metrics(store, callback.run_id), callback.profile.metrics()
    mlflow.set_tracking_uri(store)
    own = SystemMetricsMonitor(callback.run_id).collect_metrics()
    assert own.keys() <= found.keys()
    assert found["system_memory_usage_percentage"] == pytest.approx(
        own["system_memory_usage_percentage"][0], abs=20
    )
    assert {
        name: value for name, value in found.items() if name.startswith("gpu")
    } == pytest.approx(
        {
            "gpu_1_utilization_percentage": 90,
            "gpu_1_memory_usage_megabytes": 20_000,
            "gpu_1_memory_usage_percentage": 25,
            "gpu_1_power_usage_watts": 400,
            "gpu_1_power_usage_percentage": 100 * 400 / 700,
            "gpu_1_clock_megahertz": 1980,
            "gpu_1_temperature_celsius": 60,
            "gpu_1_throttled_percentage": 0,
        },
        rel=0.1,
    )
    device = {key.rpartition("/")[2]: value for key, value in figures.items() if "/device/" in key}
    energy_j = device.pop("energy_j")
    assert device == pytest.approx(
        {"utilization": 0.9, "power_w": 400, "throttled_share": 0}, rel=0.05
    )
    assert 400 * 0.5 < energy_j < 400 * callback.profile.totals.wall_s
    assert monitors(os.getpid()) == []


@pytest.mark.parametrize("way", ["logs them", "refuses them"])
def test_they_are_not_logged_for_a_user_who(way, store):
    mlflow.set_tracking_uri(store)
    if way == "refuses them":
        mlflow.disable_system_metrics_logging()
    with mlflow.start_run(log_system_metrics=way == "logs them") as run:
        callback = fit_until_read(mlflow=True)
    assert callback.profile.machine is not None
    assert "disk_read_megabytes_per_second" not in system_metrics(store, run.info.run_id)


def test_a_second_fit_in_one_run_goes_on_with_the_series(store):
    mlflow.set_tracking_uri(store)
    with mlflow.start_run() as run:
        for _ in range(2):
            fit_until_read(mlflow=True)
    logged = MlflowClient(store).get_metric_history(
        run.info.run_id, "system/cpu_utilization_percentage"
    )
    assert sorted(each.step for each in logged) == list(range(max(4, len(logged))))


def test_a_hot_gpu_is_named_as_the_cause(on_gpu):
    stand_in.report(100, mhz=990, celsius=88, reasons=stand_in.THERMAL | stand_in.POWER_CAP)
    profile = fit_until_read(lines=False).profile
    finding = profile.findings()[0]
    assert (finding.id, finding.saving_ms) == (
        "gpu_throttled",
        pytest.approx(profile.steps.total_ms / 2),
    )
    assert "GPU 1 is throttled by heat (88 °C) for 100% of the time" in finding.evidence
    assert "990 of 1,980 MHz" in finding.evidence
    assert profile.metrics()["profile/device/throttled_share"] == 1


def test_a_helper_that_dies_leaves_no_partial_figures(on_gpu):
    callback = profiler(strict=False, **QUICK)

    def crash():
        wait_for(callback._session._machine.use)
        (helper,) = monitors(os.getpid())
        helper.kill()
        wait_for(lambda: not monitors(os.getpid()))

    with pytest.warns(UserWarning, match="reading the machine failed"):
        trainer(callback, At(5, crash)).fit(Tiny(), loader())
    assert (callback.profile.machine, callback.profile.totals.steps) == (None, 20)


def read_gpu():
    reader = MachineReader(torch.device("cuda"))
    reader.start(None, None, 10)
    try:
        wait_for(reader.poll)
    finally:
        reader.close()
    return machine_use(None, reader.integrals), reader.problem


@pytest.mark.parametrize(
    ("state", "share", "named"),
    [
        ({"reasons": stand_in.IDLE | stand_in.FIXED_CLOCKS}, 0, False),
        ({"reasons": stand_in.POWER_CAP}, 1, False),
        ({"reasons": stand_in.POWER_CAP, "limit_w": 300}, 1, True),
        ({"reasons": stand_in.HARDWARE}, 1, True),
    ],
)
def test_what_counts_as_throttling_and_as_a_fault(on_gpu, state, share, named):
    stand_in.report(mhz=1200, **state)
    profile = simulated()
    profile.machine, _ = read_gpu()
    assert profile.machine.gpu.throttled_share == share
    assert [each.id for each in profile.findings()] == ["gpu_throttled"] * named


def test_what_a_gpu_does_not_report_is_absent(on_gpu):
    on_gpu.uuid = SPLIT
    gpu = read_gpu()[0].gpu
    assert (gpu.index, gpu.utilization, gpu.power_w, gpu.throttled_share) == (
        2,
        None,
        pytest.approx(400),
        0,
    )


def test_a_gpu_that_nvml_does_not_know_has_a_note_and_no_figures(on_gpu):
    on_gpu.uuid = "unknown"
    profile = fit(**QUICK).profile
    assert has_note(profile, "throttling are absent")
    assert [key for key in profile.metrics() if "/device/" in key] == []


def test_the_jobs_figures_need_every_rank_and_count_a_shared_gpu_once():
    def rank(number, uuid, watts):
        gpu = GpuUse(uuid=uuid, index=0, power_w=watts, energy_j=10 * watts)
        return Rank(rank=number, machine=MachineUse(seconds=10, gpu=gpu))

    profile = simulated()
    profile.setup.world_size, profile.ranks = (
        3,
        [rank(0, "a", 100), rank(1, "a", 100), rank(2, "b", 300)],
    )
    figures = profile.metrics()
    assert (figures["profile/device/power_w"], figures["profile/device/energy_j"]) == (200, 4000)
    profile.ranks[2].machine = None
    assert "profile/device/energy_j" not in profile.metrics()


def stretch(step, machine, **phases_ms):
    figures = {"clean": 100, "total_ms": sum(phases_ms.values()), "phases_ms": phases_ms}
    return Stretch(step=step, steps=100, global_step=step, machine=machine, **figures)


def gpu(mhz, throttled):
    clocks = {"clock_mhz": mhz, "max_clock_mhz": 2000, "throttled_by": "power cap"}
    return MachineUse(seconds=9, gpu=GpuUse(uuid="", index=3, throttled_share=throttled, **clocks))


SATURATED = MachineUse(seconds=9, storage_wait=0.9, disk="sda", disk_busy=0.99, read_bytes_per_s=1)


@pytest.mark.parametrize(
    ("before", "after", "phases_ms", "words"),
    [
        (gpu(2000, 0), gpu(1000, 1), (1, 20, 40), "GPU 3 is throttled"),
        (gpu(1500, 1), gpu(1500, 1), (1, 20, 40), None),
        (None, SATURATED, (100, 10, 20), "the disk sda is saturated"),
        (
            None,
            MachineUse(seconds=9, storage_wait=0.0, disk="sda", disk_busy=1),
            (100, 10, 20),
            None,
        ),
        (None, MachineUse(seconds=9, core_wait=0.5), (2, 20, 40), "waits for a free core 50%"),
    ],
)
def test_a_change_gets_the_machines_cause(before, after, phases_ms, words):
    later = stretch(100, after, **dict(zip(("loader", "forward", "backward"), phases_ms)))
    change = explain(stretch(0, before, loader=1, forward=10, backward=20), later, (None, []), 0)
    assert words in change.evidence if words else change.evidence is None


def test_a_saturated_disk_takes_the_place_of_the_advice_to_add_workers():
    profile = simulated(loader=200)
    profile.machine = SATURATED
    assert [each.id for each in profile.findings()] == ["storage_saturated"]


class FromDisk(Subset):
    def __getitems__(self, indices):
        file, block = os.open("shard", os.O_WRONLY | os.O_DIRECT | os.O_SYNC), mmap.mmap(-1, 4096)
        until = time.monotonic() + 0.1
        while time.monotonic() < until:
            os.pwrite(file, block, 0)
        os.close(file)
        return super().__getitems__(indices)


def test_a_worker_that_waits_for_a_real_disk_is_seen_to():
    Path("shard").write_bytes(bytes(4096))
    device, disks = os.stat("shard").st_dev, psutil.disk_io_counters(perdisk=True)
    if not (disks and Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").exists()):
        pytest.skip("the temporary folder is on no disk")
    data = DataLoader(FromDisk(dataset(4000), range(4000)), 4, num_workers=1)
    use = fit_until_read(4, data, lines=False).profile.machine
    assert use.storage_wait > 0.05
    assert fit_until_read(2, loader(5000, num_workers=1)).profile.machine.storage_wait < 0.4
