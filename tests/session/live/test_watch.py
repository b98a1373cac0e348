"""`fitprof watch`, on real jobs."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import pytest
from mlflow import MlflowClient

import fitprof
from fitprof.cli.watching import current
from fitprof.record.live import LIVE_FILE
from fitprof.render.status import Status, aged
from fitprof.render.watching import fitted_view
from tests.live_jobs import beat, job, kill, line_of, plain, stop, wait_for_step, watch
from tests.servers import running, wait_for
from tests.training import At, Tiny, loader, profiler, run, trainer


def test_a_job_whose_storage_degrades_shows_it_everywhere_while_it_runs(store):
    client = MlflowClient(store)
    with job(workers=1, tracking_uri=store, trace=False) as process:
        wait_for_step(120)
        before = watch()
        slow_from = beat()["totals"]["steps"]
        Path("slow").touch()
        wait_for(lambda: "the data loader" in Path("log").read_text())
        now = watch()
        (tracked,) = wait_for(
            lambda: client.search_runs(["1"], "tags.`profile.verdict` = 'loader_bound'")
        )
        sent = msgspec.json.decode(tracked.data.tags["profile.live"], type=Status)
        on_screen = fitted_view(current("fitprof_logs", None), 12).splitlines()
        by_id = watch(tracked.info.run_id, "--tracking-uri", store)
        shown = plain(run("fitprof", "show", "fitprof_logs").stdout)
        age_s = json.loads(run("fitprof", "show", "fitprof_logs", "--json").stdout)["age_s"]
        with running(
            ["fitprof", "watch", "fitprof_logs"], stdout=subprocess.PIPE, text=True
        ) as view:
            first = view.stdout.readline()
            stop(process)
            views = plain(view.stdout.read())

    assert (before["status"], now["status"], by_id["status"]) == ("running",) * 3
    assert max(before["age_s"], now["age_s"], by_id["age_s"], aged(sent).age_s - 60) < 10
    assert before["step"] + before["steps_left"] == 10_000
    assert before["verdict"] != "loader_bound" == now["verdict"] == by_id["verdict"]
    assert 20 < before["step_ms"] < 100
    assert 110 < now["step_ms"] < 250
    assert 20 < now["usual"]["step_ms"] < 100
    assert now["phases_ms"]["loader"] > 80
    assert now["time_left_s"] == pytest.approx(now["steps_left"] * now["step_ms"] / 1000, rel=0.1)
    assert now["findings"][0]["where"].endswith(line_of("the storage"))

    (told,) = [x for x in Path("log").read_text().splitlines() if "the data loader takes" in x]
    assert f"ms more, in {line_of('the storage')} in __getitems__" in told
    assert 0 <= int(told.split()[3]) - slow_from < 30
    assert "The job is running" in shown and "old." in shown and 0 <= age_s < 40
    assert first.startswith("fitprof watch")
    assert len(on_screen) == 12 and on_screen[1].startswith("The job is running")
    assert "The job is running" in views and "The job has ended (finished)" in views

    tags = client.get_run(tracked.info.run_id).data.tags
    assert "profile.live" not in tags
    assert tags["profile.verdict"] == fitprof.load("fitprof_logs").findings()[0].id
    assert watch(tracked.info.run_id, "--tracking-uri", store)["status"] == "finished"
    assert not list(Path().glob(f"fitprof_logs/*/{LIVE_FILE}"))


def test_it_tells_a_hang_a_frozen_job_a_silent_one_and_a_dead_one(monkeypatch):
    with job(hang_after_s=1, trace=False) as process:
        wait_for_step(30)
        Path("stuck").touch()
        wait_for(lambda: beat()["hang"])
        hangs = watch()
        Path("stuck").unlink()
        wait_for(lambda: not beat()["hang"])
        goes_on = current("fitprof_logs", None)
        os.kill(process.pid, signal.SIGSTOP)
        later = time.time() + 60
        with monkeypatch.context() as patch:
            patch.setattr("time.time", lambda: later)
            frozen = current("fitprof_logs", None)
            patch.setattr("fitprof.host.process_space", lambda: "a login node")
            silent = current("fitprof_logs", None)
        kill(process)
        dead = plain(run("fitprof", "watch", "fitprof_logs").stdout)
    assert (hangs["status"], hangs["verdict"], hangs["time_left_s"]) == ("hangs", "unknown", None)
    assert line_of("the lost mount") in hangs["message"]
    assert (goes_on.status, frozen.status, silent.status) == ("running", "hangs", "silent")
    assert "still exists" in frozen.message
    assert "The job has died" in dead


def test_the_heartbeat_can_come_between_any_two_lines_of_the_timing():
    callback, beats = profiler(trace=False, estimate=False), []

    def on_line(frame, event, argument):
        beats.append(callback._session._recorder.totals.until_now().steps)
        callback._session._live.heartbeat._state()
        return on_line

    def on_call(frame, *_):
        return on_line if "fitprof/session/timing" in frame.f_code.co_filename else None

    hooks = [At(3, lambda: sys.settrace(on_call)), At(6, lambda: sys.settrace(None))]
    try:
        trainer(callback, *hooks).fit(Tiny(), loader())
    finally:
        sys.settrace(None)
    assert set(beats) == {3, 4, 5, 6}


def test_a_run_of_the_first_release_and_bad_input():
    status = watch(Path(__file__).parents[2] / "record/profile_v1.json")
    assert (status["status"], status["step_ms"] > 0) == ("finished", True)
    Path("empty").mkdir()
    assert "holds no profile.json" in run("fitprof", "watch", "empty", code=2).stderr
