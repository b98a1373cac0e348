import os
import runpy
import sys
from pathlib import Path

import mlflow
import nbformat
import pytest
import yaml
from nbclient import NotebookClient

import fitprof
from tests.training import python

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(store, monkeypatch, tmp_path):
    def run(name, *arguments, logs=False):
        if not logs:  # each run would wait seconds for MLflow's import
            monkeypatch.setattr("fitprof.session.output.Output._connect", lambda *_: None)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        folders = list(tmp_path.glob("**/fitprof_logs/*"))
        return fitprof.load(*folders) if folders else None

    os.environ["MLFLOW_TRACKING_URI"] = store
    monkeypatch.syspath_prepend(EXAMPLES)
    return run


def test_quickstart(example):
    assert {"profile/step/total_ms", "profile/test/step/total_ms"} <= example(
        "quickstart.py", logs=True
    ).metrics().keys()


def test_unchanged_script(example):
    assert example("unchanged_script.py") is None
    os.environ["FITPROF"] = "wait=1,active=5"
    assert example("unchanged_script.py").metrics()["profile/trace/steps"] == 5


def test_hydra_app(example, tmp_path):
    python(
        EXAMPLES / "hydra_app.py",
        "profiler.wait=1",
        "+key=${oc.env:MY_TOKEN}",
        "+hint=${oc.env:MY_TOKEN}",
        env=os.environ | {"MY_TOKEN": "hunter2"},
    )
    (run,) = mlflow.search_runs(experiment_names=["fitprof"], output_format="list")
    config = yaml.safe_load(Path(run.info.artifact_uri, "profile/config.yaml").read_text())
    assert (config["width"], config["profiler"]["wait"], config["hint"]) == (256, 1, "***")
    assert run.data.params["profile.overrides"].startswith("profiler.wait=1")
    assert len(list(tmp_path.glob("outputs/*/*/*/profile.json"))) == 1


def test_lightning_cli(example):
    profile = example(
        "lightning_cli.py",
        "fit",
        "-c",
        EXAMPLES / "lightning_cli.yaml",
        "--trainer.callbacks.active=5",
    )
    assert (profile.traces[0].first_step, profile.traces[0].figures["steps"]) == (3, 5)


def test_shared_server(example, server):
    os.environ["MLFLOW_TRACKING_URI"] = server
    python(EXAMPLES / "shared_server.py")
    (run,) = mlflow.search_runs(experiment_names=["shared"], output_format="list")
    assert {"optimizer_name", "profiler.wait"} <= run.data.params.keys()
    assert fitprof.load(run.info.run_id).totals.steps == 50


def test_gan(example):
    generator, critic = 64 * 512 + 512 * 784, 784 * 512 + 512
    profile = example("gan.py")
    assert profile.estimate.forward_macs == 128 * (generator + 3 * critic)
    assert profile.modules["critic"].calls == 3
    assert abs(profile.metrics()["profile/estimate/peak_error"]) < 0.03


def test_image_folder(example):
    sections = example("image_folder.py").sections
    transforms = {
        name: row.total_ms for name, row in sections.items() if name.startswith("transform/")
    }
    assert max(transforms, key=transforms.get) == "transform/GaussianBlur"
    assert sections["transform/GaussianBlur"].count == 160


def test_language_model(example):
    profile = example("language_model.py")
    assert profile.estimate.route == "shapes"
    assert profile.metrics()["profile/throughput/tokens_per_s"] > 0
    assert profile.metrics()["profile/throughput/tflops_per_s"] > 0


@pytest.mark.parametrize("name", ["plain_loop.py", "fabric_loop.py", "hugging_face.py"])
def test_other_loops(example, name):
    metrics = example(name, logs=True).metrics()
    assert metrics["profile/step/backward_ms"] > 0
    assert metrics["profile/throughput/tflops_per_s"] > 0
    assert len(mlflow.search_runs(search_all_experiments=True)) == 1


def test_other_loggers(example):
    example("other_loggers.py")
    (table,) = Path().glob("logs/*/*/metrics.csv")
    assert "profile/step/total_ms" in table.read_text()


def test_without_a_trainer(example, capsys):
    example("without_a_trainer.py")
    out = capsys.readouterr().out
    assert all(
        words in out
        for words in ("11,689,512", "Modules, per step", "activations", "BasicBlock", "Sections")
    )


def test_the_notebook_runs_and_shows_its_charts(page):
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", as_version=4)
    NotebookClient(notebook, timeout=200).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [each.data["text/html"] for each in outputs if each.output_type == "execute_result"]
    page.set_content("".join(shown))
    assert len(shown) == 3 and page.locator(".plot .axis span").count() > 4
    assert page.locator("h1").last.inner_text().startswith("width=2048 ")
