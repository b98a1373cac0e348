"""The helper processes run none of the user's code, and are none of their children."""

import os
import sys
from pathlib import Path

import pytest
from mlflow import MlflowClient

from tests.training import fit, python

LOOP = """
import torch, fitprof
model = torch.nn.Linear(8, 1)
with fitprof.Profiler(model, tracking_uri=sys.argv[1], verbose=False, strict=True) as run:
    for step, x in enumerate(run.steps([torch.ones(4, 8)] * 14)):
        model(x).sum().backward()
        during(step)
print(len(run.profile.traces), len(run.run_id))
"""


def test_no_file_of_the_users_runs_in_a_helper(store):
    """The training imports none of these names after it has put them on its path."""
    for folder in ("", "src", "elsewhere"):
        Path(folder).mkdir(exist_ok=True)
    mark = "open({!r}, 'a').write(__name__ + ' '); print('noise')\n".format(os.path.abspath("ran"))
    for name in ("tokenize", "statistics", "elsewhere/sitecustomize", "elsewhere/mlflow"):
        Path(f"{name}.py").write_text(mark)
    Path("src/sqlalchemy.py").write_text(mark)
    start = """
import os, pathlib, sys
os.environ["PYTHONPATH"] = os.environ["PYTHONSTARTUP"] = "elsewhere"
os.environ["PYTHONWARNINGS"] = "error"
sys.path += [pathlib.Path.cwd(), "elsewhere"]
during = lambda step: None
"""
    Path("src/train.py").write_text(start + LOOP)
    assert python("src/train.py", store).stdout == "1 32\n"
    assert not Path("ran").exists()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_wait_for_all_children_finds_only_the_users(store):
    start = """
import contextlib, os, sys
from fitprof.collect.traces import analysis_queue
analysis_queue._DELAY_S = 0

def during(step):
    if step >= 10:
        mine, found = os.fork() or os._exit(0), []
        with contextlib.suppress(ChildProcessError):
            while True:
                found.append(os.wait()[0])
        assert found == [mine]
"""
    assert python("-c", start + LOOP, store, timeout=120).stdout == "1 32\n"


def test_mlflow_gets_the_run_without_pipes_that_never_block(store, monkeypatch):
    monkeypatch.delattr(os, "set_blocking", raising=False)  # as on Windows before Python 3.12
    run = MlflowClient(store).get_run(fit(tracking_uri=store, trace=False).run_id)
    assert (run.info.status, run.data.metrics["profile/run/steps"]) == ("FINISHED", 20)


def test_a_plugin_of_mlflows_that_is_installed_for_editing_is_found(store, monkeypatch):
    installed, source = Path("libraries/plugin-1.dist-info"), Path("source").absolute()
    installed.mkdir(parents=True), source.mkdir()
    (installed / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (installed / "RECORD").write_text("plugin.pth,,\n")
    (installed / "entry_points.txt").write_text("[mlflow.tracking_store]\nmine = plugin:store\n")
    Path("libraries/plugin.pth").write_text(f"{source}\n")
    (source / "plugin.py").write_text(
        "def store(**_):\n"
        "    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore\n"
        f"    return SqlAlchemyStore({store!r}, 'artifacts')"
    )
    client = MlflowClient(store)
    monkeypatch.setattr(sys, "path", [*sys.path, os.path.abspath("libraries")])
    run_id = fit(tracking_uri="mine://store", trace=False, estimate=False).run_id
    assert client.get_run(run_id).data.metrics["profile/run/steps"] == 20


def test_mlflows_own_default_store_still_works_in_the_same_folder():
    script = """
from tests.training import fit
import fitprof, mlflow, os
fitprof.load(fit(mlflow=True, estimate=False).run_id)
print(os.path.exists("mlruns"))
with mlflow.start_run() as run:
    print(run.info.experiment_id)
"""
    assert python("-c", script).stdout.split() == ["False", "0"]
