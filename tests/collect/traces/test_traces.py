import gzip
import json
import os
import textwrap
import time
import warnings

import pytest
import torch
from hypothesis import given, strategies
from lightning.pytorch.profilers import PyTorchProfiler
from torch.profiler import ProfilerAction, record_function
from torch.utils.data import DataLoader

from fitprof.collect.traces import schedule
from fitprof.settings import Settings
from tests.training import (
    At,
    Tiny,
    fit,
    has_note,
    loader,
    ours,
    profiler,
    python,
    trace_files,
    traced_steps,
    trainer,
)

counts = strategies.integers(0, 3)


def windows(callback):
    return [traced_steps(file) for file in trace_files(callback)]


@pytest.mark.filterwarnings("ignore:Profiler won't be using warmup")
@given(counts, counts, counts, strategies.integers(1, 3), counts)
def test_the_schedule_is_torchs(skip_first, wait, warmup, active, repeat):
    values = {
        "skip_first": skip_first,
        "wait": wait,
        "warmup": warmup,
        "active": active,
        "repeat": repeat,
    }
    names = dict(
        zip(ProfilerAction, [schedule.WAIT, schedule.WARMUP, schedule.RECORD, schedule.RECORD_LAST])
    )
    theirs, settings = torch.profiler.schedule(**values), Settings(**values)
    assert [schedule.action(settings, n) for n in range(50)] == [
        names[theirs(n)] for n in range(50)
    ]


def test_three_windows_give_three_files_and_three_calls():
    ready = []
    callback = fit(
        data=loader(40), wait=1, warmup=1, active=2, repeat=3, on_trace_ready=ready.append
    )
    assert windows(callback) == [[2, 3], [6, 7], [10, 11]]
    assert [file.name.split(".")[0] for file in trace_files(callback)] == ["rank0"] * 3
    calls = [
        {row.key: row.count for row in profile.key_averages()}["aten::addmm"] for profile in ready
    ]
    assert calls == [4, 4, 4]


def test_a_handler_can_export_the_trace_too(tmp_path):
    fit(
        on_trace_ready=torch.profiler.tensorboard_trace_handler(str(tmp_path / "tb"), use_gzip=True)
    )
    assert [traced_steps(file) for file in (tmp_path / "tb").iterdir()] == [[7, 8, 9]]


def test_training_that_ends_inside_the_window_keeps_its_steps():
    with pytest.warns(UserWarning, match="less than planned"):
        callback = fit(data=loader(9))
    assert windows(callback) == [[7, 8]]


def test_a_window_from_the_first_step_leaves_the_estimate_out():
    callback = fit(wait=0, warmup=0, active=2)
    counted = {operator.name: operator.count for operator in callback.profile.traces[0].operators}
    assert windows(callback) == [[0, 1]]
    assert counted["aten::addmm"] == 4
    assert callback.profile.estimate.forward_macs == 4 * 160


def test_a_run_too_short_warns_at_the_start_and_says_why_at_the_end(capsys):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        at_start = []
        fit(data=loader(5), others=[At(0, lambda: at_start.extend(ours(caught)))], verbose=True)
    assert len(at_start) == 1
    assert "needs 10 batches" in at_start[0]
    assert "No trace: the schedule needs 10" in capsys.readouterr().out


def test_fast_dev_run_and_a_finished_run_say_why_they_have_no_trace():
    assert has_note(fit(options={"fast_dev_run": True}).profile, "No trace: fast_dev_run")
    first, callback = trainer(), profiler()
    first.fit(Tiny(), loader())
    first.save_checkpoint("done.ckpt")
    trainer(callback).fit(Tiny(), loader(), ckpt_path="done.ckpt")
    assert has_note(callback.profile, "No trace: no step ran")


def test_by_epoch_and_its_limit():
    settings = {"by_epoch": True, "wait": 1, "warmup": 0, "active": 2, "options": {"max_epochs": 4}}
    assert windows(fit(data=loader(3), **settings)) == [[3, 4, 5, 6, 7, 8]]
    cut = fit(data=loader(3), max_trace_steps=2, **settings)
    assert windows(cut) == [[3, 4]]
    assert has_note(cut.profile, "max_trace_steps=2")


def test_endless_repeats_stop_at_their_limit():
    callback = fit(data=loader(40), wait=1, warmup=0, active=2, repeat=0, max_traces=3)
    assert windows(callback) == [[1, 2], [4, 5], [7, 8]]
    assert has_note(callback.profile, "max_traces=3")


def test_a_trace_asked_for_by_hand():
    callback = profiler(trace=False)
    trainer(callback, At(11, lambda: callback.trace_next(2))).fit(Tiny(), loader())
    assert windows(callback) == [[12, 13]]
    assert callback.profile.traces[0].reason == "request"


def test_a_lasting_slowdown_is_traced_and_marked(clock):
    class Slowing(Tiny):
        def training_step(self, batch, batch_idx):
            clock.spend(25 if batch_idx >= 60 else 500 if batch_idx == 30 else 10)
            return self.loss(batch)

    callback = fit(Slowing(), loader(120), trace_on_slowdown=2.0)
    scheduled, extra = callback.profile.traces
    assert (scheduled.reason, extra.reason) == ("schedule", "slowdown")
    assert 60 < extra.first_step < 75
    assert "started by a slowdown" in str(callback.profile)


def test_a_long_run_has_its_trace_analysed_while_it_goes_on(monkeypatch):
    monkeypatch.setattr("fitprof.collect.traces.analysis_queue._DELAY_S", 0)
    callback, fitter = profiler(), trainer(max_epochs=-1)

    class Waiting(Tiny):
        def on_train_batch_end(self, *_):
            time.sleep(0.02)
            fitter.should_stop = "rank0" in (callback.run_dir / "profile.json").read_text()

    fitter.callbacks.append(callback)
    fitter.fit(Waiting(), loader())
    assert callback.profile.metrics()["profile/trace/steps"] == 3


def test_a_trace_is_strict_json_with_phases_and_modules():
    class Named(Tiny):
        def training_step(self, batch):
            with record_function("tab\tand é"):
                return self.loss(batch)

    (file,) = trace_files(fit(Named(), with_stack=True))
    names = {
        event.get("name") for event in json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    }
    phases = {
        f"[phase] {name}" for name in ("loader", "transfer", "forward", "backward", "optimizer")
    }
    assert phases | {"[module] net.0"} <= names


def test_operator_times_agree_with_torch_and_count_once_inside_a_users_range():
    class Ranged(Tiny):
        def training_step(self, batch):
            with record_function("mine"):
                return self.loss(batch)

    ready = []
    found = {
        row.name: row
        for row in fit(Ranged(), on_trace_ready=ready.append).profile.traces[0].operators
    }
    for row in ready[0].key_averages():
        if row.key in ("aten::addmm", "aten::mm", "aten::relu", "aten::linear"):
            assert found[row.key].count == row.count
            assert found[row.key].self_us == pytest.approx(row.self_cpu_time_total, abs=1)
            assert found[row.key].total_us == pytest.approx(row.cpu_time_total, abs=1)


def test_the_operator_table_is_printed_and_stored(capsys):
    callback = fit(print_table=True, table_rows=4, table_sort_by="count")
    (table,) = callback.run_dir.glob("tables/operators.*.csv")
    calls = [int(line.split(",")[1]) for line in table.read_text().splitlines()[1:]]
    assert calls == sorted(calls, reverse=True)
    assert len(calls) == 4
    assert len(capsys.readouterr().out.strip().splitlines()) == 2 + 4


class SeesProfiler(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        assert not torch.autograd._profiler_enabled()
        return torch.ones(8), 0


def test_a_worker_forked_during_a_window_does_not_record():
    data = DataLoader(SeesProfiler(), 4, num_workers=1, multiprocessing_context="fork")
    assert windows(fit(data=data, options={"max_epochs": 3}, wait=1, warmup=0, active=4)) == [
        [1, 2, 3, 4]
    ]


def test_beside_lightnings_profiler_there_is_one_warning_and_their_trace(tmp_path, recwarn):
    callback = fit(options={"profiler": PyTorchProfiler(dirpath=tmp_path / "theirs", filename="f")})
    assert len(ours(recwarn)) == 1
    assert not trace_files(callback)
    assert list((tmp_path / "theirs").glob("*.json"))


def test_beside_another_profiler_in_any_phase_nothing_crashes():
    script = """
        import gc, torch, lightning
        from tests.training import *

        class Theirs(lightning.Callback):
            def __init__(self, start, wait, warmup):
                self.start, self.traces = start, []
                schedule = torch.profiler.schedule(wait=wait, warmup=warmup, active=2, repeat=2)
                self.profile = torch.profiler.profile(schedule=schedule, on_trace_ready=self.ready)

            def ready(self, profile):
                profile.export_chrome_trace("theirs.json")
                self.traces.append(open("theirs.json").read().count('"aten::addmm"'))

            def on_train_batch_end(self, trainer, module, output, batch, index):
                if index == self.start:
                    self.profile.start()
                elif index > self.start:
                    self.profile.step()

            def on_train_end(self, *_):
                self.profile.stop()

        for start in range(2, 11):
            for wait, warmup in ((0, 0), (0, 2), (2, 1)):
                theirs = Theirs(start, wait, warmup)
                fit(data=loader(24), others=[theirs], estimate=False)
                assert theirs.traces == [4, 4], (start, wait, warmup, theirs.traces)

        del theirs
        gc.collect()

        def briefly():
            with torch.profiler.profile():
                torch.ones(1)

        for start in range(5, 11):
            callback = fit(others=[At(start, briefly)], estimate=False)
            assert bool(trace_files(callback)) == (start not in (7, 8, 9)), start
        print("unharmed")
    """
    poisoned = os.environ | {"MALLOC_PERTURB_": "77", "MALLOC_MMAP_THRESHOLD_": "4096"}
    assert "unharmed" in python("-c", textwrap.dedent(script), env=poisoned).stdout
