import base64
import os
import random
import signal
import time

import pytest
from mlflow import MlflowClient

import fitprof
from tests.servers import Gateway, free_port, mlflow_helpers, wait_for
from tests.training import At, Tiny, fit, loader, ours, profiler, run, trainer

LIVE = "profile/live/process_memory_bytes"


def history(server, run_id, key):
    return [metric.step for metric in MlflowClient(server).get_metric_history(run_id, key)]


def runs_of(server, experiment):
    client = MlflowClient(server)
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def opened(callback):
    """Waits in the third batch until the run exists. Reading its id does that."""
    return At(2, lambda: callback.run_id)


@pytest.mark.parametrize("fault", ["refusing", "silent", 500, 403])
def test_a_server_that_never_works_costs_one_warning(server, fault, recwarn, capsys):
    state = random.getstate()
    with Gateway(server, fault) as gateway:
        uri = f"http://127.0.0.1:{free_port()}" if fault == "refusing" else gateway.uri
        callback = fit(tracking_uri=uri, verbose=True, options={"log_every_n_steps": 1})
        assert not mlflow_helpers()
    assert len(ours(recwarn)) == 1
    assert random.getstate() == state
    assert callback.run_id is None
    assert fitprof.load(callback.run_dir).status == "finished"
    assert (callback.run_dir / "report.html").exists()
    assert f"fitprof upload {callback.run_dir}" in capsys.readouterr().out


def test_a_server_that_dies_and_comes_back_gets_everything_once(server, recwarn):
    with Gateway(server) as gateway:
        callback = profiler(tracking_uri=gateway.uri)
        events = [At(3, lambda: setattr(gateway, "fault", "drop")), At(8, lambda: time.sleep(1))]
        events.append(At(12, lambda: wait_for(lambda: gateway.faults)))
        events.append(At(15, lambda: setattr(gateway, "fault", None)))
        trainer(callback, opened(callback), *events, log_every_n_steps=1).fit(Tiny(), loader())
    assert len(ours(recwarn)) == 1
    assert sorted(history(server, callback.run_id, LIVE)) == list(range(20))
    assert fitprof.load(callback.run_id, server).metrics() == callback.profile.metrics()


def test_upload_completes_a_run_and_doubles_nothing(server):
    with Gateway(server) as gateway, pytest.warns(UserWarning, match="trouble with MLflow"):
        callback = profiler(tracking_uri=gateway.uri, experiment="broken off")
        events = [At(5, lambda: time.sleep(1)), At(10, lambda: setattr(gateway, "fault", 429))]
        events.append(At(9, lambda: wait_for(lambda: history(server, callback.run_id, LIVE))))
        trainer(callback, opened(callback), *events, log_every_n_steps=1).fit(Tiny(), loader())
        gateway.fault = None
        for _ in range(2):
            run("fitprof", "upload", callback.run_dir)
    (only,) = runs_of(server, "broken off")
    steps = history(server, callback.run_id, LIVE)
    assert only.info.status == "FINISHED"
    assert len(steps) == len(set(steps)) > 9
    assert history(server, callback.run_id, "profile/step/total_ms") == [0]
    assert fitprof.load(callback.run_id, server).metrics() == callback.profile.metrics()


def test_a_deleted_run_costs_one_warning_and_upload_makes_a_new_one(server, recwarn):
    def delete():
        MlflowClient(server).delete_run(callback.run_id)

    callback = profiler(tracking_uri=server, experiment="deleted")
    trainer(callback, At(5, delete)).fit(Tiny(), loader())
    assert len(ours(recwarn)) == 1
    run("fitprof", "upload", callback.run_dir)
    (only,) = runs_of(server, "deleted")
    assert only.data.metrics["profile/run/steps"] == 20


def test_a_slow_upload_is_waited_for_with_a_progress_line(server, recwarn, capsys):
    with Gateway(server) as gateway:
        gateway.upload_delay_s = 1.2
        callback = fit(tracking_uri=gateway.uri, verbose=True, data=loader(12))
    assert not ours(recwarn)
    assert "uploading to MLflow" in capsys.readouterr().out
    assert MlflowClient(server).list_artifacts(callback.run_id, "profile/traces")


@pytest.mark.parametrize("fault", [None, "drop"])
def test_credentials_reach_the_server_and_nothing_else(server, fault, recwarn, capsys):
    with Gateway(server, fault) as gateway:
        callback = fit(tracking_uri=gateway.uri.replace("//", "//ada:hunter2@"), verbose=True)
    assert gateway.authorizations == {"Basic " + base64.b64encode(b"ada:hunter2").decode()}
    texts = [
        *capsys.readouterr(),
        *ours(recwarn),
        str(callback.run_id and MlflowClient(server).get_run(callback.run_id)),
    ]
    texts += [file.read_text() for file in callback.run_dir.glob("*.*")]
    assert "hunter2" not in " ".join(texts)


def test_a_helper_that_is_killed_costs_one_warning_even_when_sigpipe_is_fatal(store, recwarn):
    earlier = signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        callback = profiler(tracking_uri=store)
        kill = At(3, lambda: mlflow_helpers()[0].kill())
        trainer(callback, opened(callback), kill, log_every_n_steps=1).fit(Tiny(), loader())
    finally:
        signal.signal(signal.SIGPIPE, earlier)
    assert callback.profile.totals.steps == 20
    assert ["ended early" in warning for warning in ours(recwarn)] == [True]


def test_a_helper_that_gets_no_core_holds_up_no_step_and_is_started_again(store, recwarn):
    os.environ["MLFLOW_TRACKING_TOKEN"] = "new"  # so that a helper has to start
    stopped = []
    stop = At(0, lambda: stopped.append(mlflow_helpers()[0]) or stopped[0].suspend())
    options = {"log_every_n_steps": 1}
    callback = fit(data=loader(600), tracking_uri=store, others=[stop], options=options)
    assert not ours(recwarn)
    assert sorted(history(store, callback.run_id, LIVE)) == list(range(600))
    assert stopped[0] not in mlflow_helpers()
