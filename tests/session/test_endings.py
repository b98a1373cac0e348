import signal
import sys
from pathlib import Path

import optuna
import pytest
from mlflow import MlflowClient

import fitprof
from fitprof import processes
from tests.servers import running, wait_for
from tests.training import (
    At,
    Tiny,
    fit,
    has_note,
    loader,
    profiler,
    run,
    trace_files,
    traced_steps,
    trainer,
)


def logged(store):
    client = MlflowClient(store)
    (only,) = client.search_runs([client.get_experiment_by_name("fitprof").experiment_id])
    return only, {artifact.path for artifact in client.list_artifacts(only.info.run_id, "profile")}


@pytest.mark.parametrize(
    ("error", "status"), [(KeyError("mine"), "FAILED"), (KeyboardInterrupt(), "KILLED")]
)
def test_after_an_exception_all_so_far_is_saved_and_the_exception_is_unchanged(
    store, error, status
):
    def fail():
        raise error

    callback, handler = profiler(tracking_uri=store), signal.getsignal(signal.SIGINT)
    with pytest.raises((KeyError, SystemExit)) as raised:
        trainer(callback, At(9, fail)).fit(Tiny(), loader())
    signal.signal(signal.SIGINT, handler)
    assert error in (raised.value, raised.value.__context__)
    assert fitprof.load(callback.run_dir).totals.steps == 9
    assert traced_steps(trace_files(callback)[0])[:2] == [7, 8]
    assert has_note(callback.profile, "ended early")
    only, artifacts = logged(store)
    assert only.info.status == status
    assert {"profile/report.html", "profile/traces"} <= artifacts


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_after_a_signal_a_recent_profile_opens(store, ending, tmp_path):
    with running([sys.executable, "-m", "tests.jobs", "endless", store]) as job:
        wait_for(Path("ready").exists)
        job.send_signal(ending)
        job.wait(60)
    (folder,) = tmp_path.glob("fitprof_logs/*")
    assert "fitprof verdict" in run("fitprof", "show", folder).stdout
    assert fitprof.load(folder).totals.steps > (250 if ending == signal.SIGTERM else 10) - 1
    assert bool(list(folder.glob("traces/*.gz"))) == (ending == signal.SIGTERM)
    if ending == signal.SIGKILL:
        run("fitprof", "upload", folder)
    only, artifacts = logged(store)
    assert only.info.status == "KILLED"
    assert "profile/report.html" in artifacts


def test_a_launchers_sigterm_waits_for_the_ending_and_then_arrives():
    order = []
    earlier = signal.signal(signal.SIGTERM, lambda *_: order.append("signal"))
    with processes.terminating_later(True):
        signal.raise_signal(signal.SIGTERM)
        order.append("ending")
    signal.signal(signal.SIGTERM, earlier)
    assert order == ["ending", "signal"]


def test_a_trial_that_optuna_prunes_has_ended_normally(store):
    class Pruned(Tiny):
        def on_train_epoch_end(self):
            self.log("score", 0.5)
            raise optuna.TrialPruned

    baseline, callback, study = fit().profile, profiler(tracking_uri=store), optuna.create_study()
    study.optimize(lambda _: trainer(callback, max_epochs=3).fit(Pruned(), loader()), n_trials=1)
    profile = fitprof.load(callback.run_dir)
    assert study.trials[0].state == optuna.trial.TrialState.PRUNED
    assert (profile.status, profile.error, profile.totals.steps) == ("finished", None, 20)
    assert has_note(profile, "Optuna pruned")
    assert MlflowClient(store).get_run(callback.run_id).info.status == "FINISHED"
    assert not fitprof.compare(baseline, profile, limits={"run/steps": "5%"}).regression
