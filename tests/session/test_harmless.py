import copy
import gc
import os
import pickle
import sys
import threading
import time
import warnings
from pathlib import Path

import psutil
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.tuner import Tuner

import fitprof
from tests.jobs import EVERYTHING, Noisy, digests
from tests.training import (
    At,
    Tiny,
    fit,
    has_note,
    loader,
    ours,
    profiler,
    trace_files,
    traced_steps,
    trainer,
)


@pytest.mark.parametrize(
    "options", [{}, {"workers": 1, "accumulate_grad_batches": 3}, {"precision": "bf16-mixed"}]
)
def test_with_every_feature_on_training_is_bit_identical(options, store):
    callback = profiler(tracking_uri=store, **EVERYTHING)
    assert digests([callback], **options) == digests([], **options)
    profile = callback.profile
    assert all(
        (
            profile.estimate,
            profile.benchmark.loader_ms,
            profile.modules,
            profile.sections,
            profile.traces,
        )
    )


@pytest.mark.parametrize("fails_at", [None, 3, 4, 11])
def test_nothing_is_left_behind(store, fails_at):
    def state():
        gc.collect()
        process = psutil.Process()
        files = {file.path for file in process.open_files() if "store.db" not in file.path}
        hooks = [(len(m._forward_hooks), sorted(vars(m))) for m in model.net.modules()]
        threads = {thread for thread in threading.enumerate() if "fitprof" in thread.name}
        return hooks, files, threads, process.children(), fitter.profiler, type(data.dataset)

    model, data = Tiny(), torch.utils.data.DataLoader(Noisy(), 4)
    fitter = trainer(profiler(tracking_uri=store, **EVERYTHING), At(fails_at, lambda: 1 / 0))
    before = state()
    with pytest.raises(ZeroDivisionError) if fails_at else warnings.catch_warnings():
        fitter.fit(model, data)
    assert state() == before
    assert not torch.autograd._profiler_enabled()
    assert not [value for value in vars(fitter.fit_loop).values() if "fitprof" in repr(value)]
    assert not torch.nn.modules.module._global_forward_hooks


def test_a_checkpoint_does_not_name_fitprof():
    fitter = trainer(profiler(**EVERYTHING), At(3, lambda: fitter.save_checkpoint("model.ckpt")))
    fitter.fit(Tiny(), loader())
    assert b"fitprof" not in Path("model.ckpt").read_bytes()


def test_the_callback_serves_a_second_fit_and_can_be_copied():
    callback = profiler()
    trainer(callback).fit(Tiny(), loader(12))
    first = callback.run_dir
    trainer(callback).fit(Tiny(), loader(15))
    assert fitprof.load(first).totals.steps == 12
    assert fitprof.load(callback.run_dir).totals.steps == 15
    for twin in (copy.deepcopy(callback), pickle.loads(pickle.dumps(callback))):
        assert twin.profile.metrics() == callback.profile.metrics()


@pytest.mark.parametrize("way", ["tuner", "callback"])
def test_a_tuners_trials_are_not_the_run(way, tmp_path):
    model, callback = Tiny(), profiler()
    model.lr = 0.1
    fitter = trainer(callback, *[LearningRateFinder(num_training_steps=15)] * (way == "callback"))
    if way == "tuner":
        Tuner(fitter).lr_find(model, loader(30), num_training=15)
        assert callback.profile is None
    fitter.fit(model, loader(30))
    assert callback.profile.totals.steps == fitter.global_step
    assert [traced_steps(file) for file in trace_files(callback)] == [[7, 8, 9]]
    assert len(list(tmp_path.glob("fitprof_logs/*"))) == 1


def test_a_disabled_callback_does_nothing(tmp_path):
    assert fit(enabled=False).profile is None
    assert not list(tmp_path.iterdir())


def broken(*_, **__):
    raise OSError("planted")


@pytest.mark.parametrize(
    "part",
    [
        "collect.traces.recording.Recording.export",
        "collect.modules.timer.ModuleTimer.claim",
        "collect.modules.timer.ModuleTimer.note_inputs",
        "collect.steps.batches.BatchReader.read",
        "collect.memory.MemoryCollector._sample",
        "collect.estimate.estimate_step",
        "session.timing.statistics.StepStatistics.add",
        "collect.sections.worker_files.Inbox.__init__",
        "loops.lightning.description.describe",
        "loops.lightning.description.planned_length",
        "analysis.derive.work.work_of",
        "session.session.Session._deliver",
    ],
)
def test_a_part_that_fails_gives_one_warning_and_training_goes_on(part, monkeypatch, recwarn):
    monkeypatch.setattr(f"fitprof.{part}", broken)
    model = Tiny()
    fit(model, strict=False)
    assert model.trainer.global_step == 20
    assert len(ours(recwarn)) == 1
    assert "planted" in ours(recwarn)[0]
    with pytest.raises(OSError, match="planted"):
        fit(strict=True)


def test_a_failing_handler_costs_no_trace_even_when_warnings_are_errors(capsys):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fitprof")
        callback = fit(strict=False, on_trace_ready=broken)
    assert len(trace_files(callback)) == 1
    assert "profile/step/total_ms" in callback.profile.metrics()
    assert has_note(callback.profile, "planted")
    assert "planted" in capsys.readouterr().err


def test_a_folder_that_cannot_be_made_gives_a_warning(tmp_path, recwarn):
    (tmp_path / "file").touch()
    assert fit(output_dir=tmp_path / "file/below", strict=False).profile.totals.steps == 20
    assert len(ours(recwarn)) == 1


def test_a_full_disk_gives_one_warning(monkeypatch, recwarn):
    def fill():
        write = Path.write_bytes
        monkeypatch.setattr(Path, "write_bytes", lambda _, data: write(Path("/dev/full"), data))

    callback = fit(others=[At(2, fill)], strict=False)
    assert callback.profile.totals.steps == 20
    assert len(ours(recwarn)) == 1
    assert "No space left" in ours(recwarn)[0]


@pytest.mark.parametrize("level", [None, "2"])
def test_kinetos_variable_is_left_as_it_was(level):
    os.environ.pop("KINETO_LOG_LEVEL")
    os.environ.update({"KINETO_LOG_LEVEL": level} if level else {})
    seen = []
    look = At(8, lambda: seen.append(os.environ.get("KINETO_LOG_LEVEL")))  # a traced step
    assert fit(others=[look], estimate=False).profile.traces
    assert [*seen, os.environ.get("KINETO_LOG_LEVEL")] == [level, level]


@pytest.mark.parametrize("puts_back", [False, True])
def test_a_switch_interval_that_the_user_sets_in_a_sampled_step_stays(puts_back, request):
    usual, saved = sys.getswitchinterval(), []
    request.addfinalizer(lambda: sys.setswitchinterval(usual + 1e-9))

    class Setting(Tiny):
        def on_train_batch_end(self, *_):
            time.sleep(0.005)
            if not saved and sys.getswitchinterval() < usual / 10:  # the sampler runs
                saved.append(sys.getswitchinterval())
                sys.setswitchinterval(0.25)

        def on_train_end(self):
            assert sys.getswitchinterval() == pytest.approx(0.25)
            sys.setswitchinterval(saved[0] if puts_back else 0.25)

    fit(Setting(), trace=False, estimate=False)
    assert sys.getswitchinterval() == pytest.approx(usual if puts_back else 0.25)
