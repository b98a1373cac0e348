"""The attempts of a job that is killed and resumed."""

import math
import os
import shutil
import signal
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient

import fitprof
from fitprof.helpers import is_alive
from fitprof.record.attempts import Attempt
from tests.live_jobs import beat, job, kill, plain, watch
from tests.loops.test_hugging_face import callback as hugging_face_callback
from tests.loops.test_hugging_face import gpt2_trainer
from tests.records import simulated
from tests.restarted_jobs import (
    QUICK,
    STEP_S,
    NodeFails,
    attempt,
    hugging_face_attempt,
    under_slurm,
)
from tests.servers import free_port, wait_for
from tests.training import Tiny, has_note, loader, profiler, run, trainer


def job_figures(profile):
    return {k.rpartition("/")[2]: v for k, v in profile.metrics().items() if "/job/" in k}


@pytest.mark.parametrize(
    ("ending", "ranks"),
    [(signal.SIGKILL, 1), (signal.SIGKILL, 2), (signal.SIGTERM, 1), (signal.SIGTERM, 2)],
)
def test_a_killed_job_is_resumed_and_the_dead_attempt_is_delivered(store, ending, ranks):
    options = {"strategy": "ddp_fork", "devices": ranks} if ranks > 1 else {}
    given, began = {"waits": True, "options": options, "tracking_uri": store}, time.time()
    with job(attempt, 35, **given) as first:
        wait_for(lambda: Path("there").exists() and beat()["totals"]["steps"] == 35)
        pid = beat()["ranks"][0]["process"]["pid"]
        kill(first, ending)
        wait_for(lambda: not is_alive(pid))  # a launcher does not wait for its ranks
    killed_at = time.time()
    (folder,) = Path().glob("fitprof_logs/*")
    time.sleep(1.5)
    started_at = time.time()
    with job(attempt, None, 20, **given) as second:
        second.join(200)
    wall_s, profile, dead = time.time() - began, fitprof.load("fitprof_logs"), fitprof.load(folder)

    found, done = job_figures(profile), int(Path("done").read_text())
    # The end of their launcher interrupts the ranks a second time, at any point.
    slack = int(ending == signal.SIGTERM and ranks > 1)
    assert (found["attempts"], found["steps"] - found["repeated_steps"]) == (2, 60)
    assert found["repeated_steps"] == pytest.approx(done - 20, abs=slack)
    assert found["downtime_s"] >= started_at - killed_at - 0.1
    assert found["downtime_s"] + found["restore_s"] < found["wall_s"] < wall_s
    assert 0 < found["restore_s"] < profile.totals.wall_s + profile.started_at - started_at
    assert (
        60 * STEP_S
        < found["goodput"] * found["wall_s"]
        < profile.totals.steps_s + dead.totals.steps_s
    )
    assert (dead.status, dead.totals.steps) == ("killed", pytest.approx(done, abs=slack))
    assert watch(folder)["status"] in ["died"] * (slack or ending == signal.SIGKILL) + [
        "killed"
    ] * (ending == signal.SIGTERM)
    client = MlflowClient(store)
    earlier, later = (client.get_run(each.tracking.run_id) for each in (dead, profile))
    assert (earlier.info.status, later.info.status) == ("KILLED", "FINISHED")
    assert "profile.live" not in earlier.data.tags
    assert earlier.data.metrics["profile/run/steps"] == dead.totals.steps
    assert later.data.metrics["profile/job/repeated_steps"] == found["repeated_steps"]
    assert later.data.tags["profile.job"] == dead.id
    assert "profile/report.html" in {
        f.path for f in client.list_artifacts(earlier.info.run_id, "profile")
    }


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_that_slurm_requeues_goes_on_in_its_mlflow_run(store, ranks):
    """Lightning saves at SLURM's signal and calls scontrol, and SLURM then kills the job."""
    Path("scontrol").write_text("#!/bin/sh\ntouch asked\nsleep 600\n")
    Path("scontrol").chmod(0o755)
    client = MlflowClient(store)
    run_id = client.create_run(client.create_experiment("mine")).info.run_id
    os.environ.update(MLFLOW_TRACKING_URI=store, MLFLOW_RUN_ID=run_id, MASTER_ADDR="127.0.0.1")
    for restarts in range(2):
        os.environ["MASTER_PORT"] = str(free_port())
        with ExitStack() as tasks:
            started = [
                tasks.enter_context(job(under_slurm, restarts, ranks, r, mlflow=True))
                for r in range(ranks)
            ]
            if restarts:
                started[0].join(200)
                break
            wait_for(lambda: Path("there").exists() and beat()["totals"]["steps"] == 35)
            wait_for(lambda: "profile.live" in client.get_run(run_id).data.tags)
            for task in started:
                os.kill(task.pid, signal.SIGUSR1)
            wait_for(Path("asked").exists)
    profile, logged = fitprof.load("fitprof_logs"), client.get_run(run_id)
    assert Path(profile.attempts[-1].resumed_from).name == "hpc_ckpt_1.ckpt"
    assert logged.data.metrics["profile/job/repeated_steps"] == 0
    assert logged.data.metrics["profile/job/steps"] == 60
    assert logged.data.metrics["profile/run/steps"] == 25
    assert "checkpoint_interval" not in [each.id for each in profile.findings()]
    assert fitprof.load(run_id, store).id == profile.id
    assert "profile/report.html" in {each.path for each in client.list_artifacts(run_id, "profile")}
    assert logged.info.status == "RUNNING"  # it is the user's


def test_attempts_that_die_before_they_save_and_one_that_goes_further_back():
    for until, resume in ((45, None), (50, 40), (47, 40), (30, 20)):
        attempt(until, resume)
    profile = attempt(resume=40).profile
    assert [(each.steps, each.kept_steps) for each in profile.attempts[:-1]] == [
        (45, 40),
        (10, 0),
        (7, 0),
        (10, 0),
    ]
    assert job_figures(profile)["repeated_steps"] == 5 + 10 + 7 + 10
    assert job_figures(profile)["steps"] == 60 + 32


def test_a_step_that_hangs_until_the_kill_is_no_progress():
    with job(attempt, 35, waits=True):
        wait_for(lambda: Path("there").exists() and beat()["ranks"][0]["quiet_s"] > 2)
        totals, hung_s = beat()["totals"], beat()["ranks"][0]["quiet_s"]
    for _ in range(2):  # the second time, its record has been finished
        (first, *_) = attempt(resume=20).profile.attempts
        assert 35 * STEP_S < first.steps_s < totals["steps_s"] - hung_s + 0.5


def test_steps_are_batches_under_accumulation():
    options = {"accumulate_grad_batches": 2}
    attempt(35, options=options)
    assert job_figures(attempt(resume=20, options=options).profile)["repeated_steps"] == 30


def test_a_checkpoint_leads_to_the_run_that_saved_it_and_to_no_other():
    attempt(45)
    mine = attempt(25)  # it writes step=20-v1.ckpt
    profile = attempt(resume="20-v1").profile
    assert [each.id for each in profile.attempts] == [mine.profile.id, profile.id]
    again = attempt(resume="20-v1").profile  # the job has finished, so this is a branch of it
    assert [each.id for each in again.attempts] == [mine.profile.id, again.id]
    assert job_figures(attempt().profile) == {}


def test_the_run_is_found_from_another_output_folder_and_for_a_copied_checkpoint():
    attempt(25, output_dir="outputs/2027-01-01/10-00-00")
    shutil.copytree("saved", "local/saved")
    callback = profiler(output_dir="outputs/2027-01-02/09-00-00", **QUICK)
    trainer(callback, max_epochs=3).fit(Tiny(), loader(10), ckpt_path="local/saved/step=20.ckpt")
    assert job_figures(callback.profile)["repeated_steps"] == 5


def test_a_checkpoint_that_is_saved_after_the_fit_and_one_without_a_run():
    (first := trainer(profiler(**QUICK))).fit(Tiny(), loader(10))
    first.save_checkpoint("mine.ckpt")
    trainer(linked := profiler(**QUICK), max_epochs=2).fit(
        Tiny(), loader(10), ckpt_path="mine.ckpt"
    )
    shutil.rmtree("fitprof_logs")
    trainer(alone := profiler(**QUICK), max_epochs=2).fit(Tiny(), loader(10), ckpt_path="mine.ckpt")
    assert job_figures(linked.profile)["repeated_steps"] == 0
    assert job_figures(alone.profile) == {}
    assert has_note(alone.profile, "found no run that saved it")
    assert "Profiling" not in str(torch.load("mine.ckpt", weights_only=False))


@pytest.mark.parametrize("host", ["this one", "another"])
def test_a_job_that_still_runs_is_not_taken_for_dead(monkeypatch, host):
    with job(attempt, 35, waits=True):
        wait_for(Path("there").exists)
        (folder,) = Path().glob("fitprof_logs/*")
        if host == "another":
            monkeypatch.setattr("fitprof.host.process_space", lambda: host)
            monkeypatch.setattr("fitprof.session.restarts.linking._SILENT_S", 3)
        assert job_figures(attempt(resume=20).profile) == {}
        assert fitprof.load(folder).status == "running"
    assert job_figures(attempt(resume=20).profile)["attempts"] == 2


def test_a_requeued_job_without_a_checkpoint_repeats_everything(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "seven")
    attempt(15)
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    assert job_figures(attempt(12).profile)["repeated_steps"] == 15


def test_a_loop_of_ones_own_has_attempts_and_no_goodput(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    for restarts in range(2):
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
        own = fitprof.Profiler(
            model := Tiny().net, mlflow=False, verbose=False, strict=True, **QUICK
        )
        with suppress(NodeFails), own:
            for x, _ in own.steps(loader(5)):
                model(x).sum().backward()
            raise NodeFails
    assert job_figures(own.profile).keys() == {
        "attempts",
        "wall_s",
        "downtime_s",
        "restore_s",
        "steps",
    }
    assert has_note(own.profile, "does not show where it resumes")


def test_hugging_faces_trainer():
    arguments = {"save_strategy": "steps", "save_steps": 5, "gradient_accumulation_steps": 2}
    with job(hugging_face_attempt, **arguments):
        wait_for(lambda: Path("there").exists() and beat()["totals"]["steps"] >= 15)
        time.sleep(0.5)
    (folder,) = Path().glob("out/fitprof_logs/*")
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # an older Trainer's random state
    gpt2_trainer(second := hugging_face_callback(**QUICK), **arguments).train(True)
    assert job_figures(second.profile)["repeated_steps"] == 6
    assert fitprof.load(folder).status == "killed"
    assert "2 attempts" in plain(run("fitprof", "show", "out/fitprof_logs").stdout)


def a_week(failures, every_s, save_s=60):
    """Steps of 100 ms. Each failure comes half an interval after a save."""
    profile, length_s = simulated(), 7 * 86400 / (failures + 1)
    for n in range(failures + 1):
        began, saves = 1e9 + n * (length_s + 900), round(length_s / every_s)
        steps_s = length_s - saves * save_s
        kept_s = steps_s - every_s / 2
        times = {
            "began_at": began - 300 * bool(n),
            "trained_from": began,
            "ended_at": began + length_s,
        }
        work = {
            "steps": round(10 * steps_s),
            "steps_s": steps_s,
            "kept_steps": round(10 * kept_s),
            "kept_s": kept_s,
        }
        saving = {"checkpoints": saves, "checkpoint_s": saves * save_s}
        profile.attempts.append(
            Attempt(id=str(n), folder="", status="died", **times | work | saving)
        )
    return profile


def test_the_figures_and_the_advised_interval_follow_their_formulas():
    profile, week_s = a_week(failures=6, every_s=8 * 3600), 7 * 86400
    found, (finding,) = job_figures(profile), profile.findings()
    assert (found["downtime_s"], found["restore_s"]) == pytest.approx((6 * 600, 6 * 300))
    assert found["goodput"] == pytest.approx((week_s - 21 * 60 - 6 * 4 * 3600) / (week_s + 6 * 900))
    best_s = math.sqrt(2 * 60 * week_s / 6)
    assert (finding.id, finding.kind) == ("checkpoint_interval", "fault")
    assert (
        f"every {best_s / 60:.1f} min: ModelCheckpoint(every_n_train_steps=35000)" in finding.advice
    )
    assert a_week(failures=6, every_s=best_s).findings() == []
