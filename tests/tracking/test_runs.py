import os
import sys
from contextlib import ExitStack

import mlflow
import pytest
from hypothesis import given, strategies
from lightning.pytorch.loggers import MLFlowLogger
from mlflow import MlflowClient
from mlflow.utils.validation import _validate_metric_name

import fitprof
from fitprof.analysis.metrics import valid_key
from tests.servers import running
from tests.training import At, Tiny, fit, loader, trainer


@pytest.fixture(params=["store", "server"])
def uri(request):
    return request.getfixturevalue(request.param)


def artifacts(client, run_id, path="profile"):
    found = client.list_artifacts(run_id, path)
    return {p for a in found for p in (artifacts(client, run_id, a.path) if a.is_dir else [a.path])}


def test_everything_lands_in_a_run_of_our_own(uri):
    callback = fit(data=loader(40), tracking_uri=uri, wait=1, options={"log_every_n_steps": 10})
    client = MlflowClient(uri)
    run = client.get_run(callback.run_id)
    series = ("profile/live/", "system/")
    summary = {key: v for key, v in run.data.metrics.items() if not key.startswith(series)}
    assert summary == callback.profile.metrics() == fitprof.load(callback.run_id, uri).metrics()
    assert [
        m.step for m in client.get_metric_history(callback.run_id, "profile/live/total_ms")
    ] == [9, 19, 29, 39, 40]
    assert run.data.metrics["profile/live/process_memory_bytes"] > 1e8
    expected = {
        "profiler.wait": "1",
        "profile.model": "Tiny",
        "profile.batch_size": "4",
        "profile.num_workers": "0",
    }
    assert expected.items() <= run.data.params.items()
    assert run.data.tags["profile.verdict"] in run.data.tags["mlflow.note.content"].replace(
        "\\", ""
    )
    local = {
        f"profile/{f.relative_to(callback.run_dir)}"
        for f in callback.run_dir.rglob("*")
        if f.is_file()
    }
    assert (
        artifacts(client, callback.run_id)
        == local
        >= {"profile/tables/modules.csv", "profile/report.html"}
    )
    assert run.info.status == "FINISHED"


def test_with_nothing_configured_the_store_is_mlflow_db_even_after_a_chdir(tmp_path):
    callback = fitprof.ProfilingCallback()
    (tmp_path / "elsewhere").mkdir()
    trainer(callback, At(3, lambda: os.chdir("elsewhere"))).fit(Tiny(), loader())
    assert fitprof.load(callback.run_id, f"sqlite:///{tmp_path}/mlflow.db").totals.steps == 20
    assert not list((tmp_path / "elsewhere").iterdir())


def test_a_loggers_run_is_used_whatever_the_global_uri(uri, tmp_path):
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{tmp_path}/other.db"
    logger = MLFlowLogger("theirs", tracking_uri=uri)
    logger.experiment.set_tag(logger.run_id, "mlflow.note.content", "their words")
    assert fit(mlflow=True, options={"logger": logger}).run_id == logger.run_id
    assert "profile/profile.json" in artifacts(MlflowClient(uri), logger.run_id)
    assert (
        MlflowClient(uri).get_run(logger.run_id).data.tags["mlflow.note.content"] == "their words"
    )
    assert not (tmp_path / "other.db").exists()


def test_two_fits_and_a_test_in_one_active_run_overwrite_nothing(store, recwarn):
    mlflow.set_tracking_uri(store)
    with mlflow.start_run(experiment_id="0") as active:
        run_id, client = active.info.run_id, MlflowClient(store)
        fit(mlflow=True)
        second = fit(data=loader(15, 8), mlflow=True, wait=1)
        trainer(second).test(Tiny(), loader(12), verbose=False)
        assert client.get_run(run_id).info.status == "RUNNING"
    folders = {
        path.removesuffix("/profile.json")
        for path in artifacts(client, run_id)
        if path.endswith(".json")
    }
    assert folders == {"profile", "profile/fit-2", "profile/fit-2/test"}
    params = client.get_run(run_id).data.params
    assert (params["profiler.wait"], params["profiler.wait.fit-2"]) == ("5", "1")
    loaded = fitprof.load(run_id, store).metrics()
    assert (loaded["profile/run/steps"], loaded["profile/test/run/steps"]) == (15, 12)
    assert loaded == second.profile.metrics() == fitprof.load(second.run_dir).metrics()
    assert not [w for w in recwarn if "fitprof" in str(w.message)]


def test_odd_names_are_logged_under_distinct_keys(store):
    names = ["a[0]", "a(0)", "x//y", "x/y", "/lead", "..", "n" * 300, "n" * 301]

    def mark():
        for name in names:
            with fitprof.section(name):
                pass

    callback = fit(tracking_uri=store, others=[At(3, mark)])
    logged = MlflowClient(store).get_run(callback.run_id).data.metrics
    assert len([key for key in logged if "/sections/" in key and key.endswith("/count")]) == len(
        names
    )


@given(strategies.sets(strategies.text(min_size=1, max_size=300), min_size=2, max_size=6))
def test_any_name_gives_a_key_that_mlflow_accepts(names):
    keys = {valid_key(f"profile/sections/{name}/count") for name in names}
    assert len(keys) == len(names)
    for key in keys:
        _validate_metric_name(key)


def test_four_jobs_that_start_at_once_on_a_new_store(tmp_path):
    store = f"sqlite:///{tmp_path}/new.db"
    with ExitStack() as stack:
        command = [sys.executable, "-m", "tests.jobs", "plain", store]
        jobs = [stack.enter_context(running(command)) for _ in range(4)]
        assert [job.wait(280) for job in jobs] == [0] * 4
    client = MlflowClient(store)
    runs = client.search_runs([client.get_experiment_by_name("fitprof").experiment_id])
    assert [run.data.metrics["profile/run/steps"] for run in runs] == [20] * 4
