from pathlib import Path

import numpy as np
import pytest
import yaml
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from mlflow import MlflowClient
from PIL import Image

import fitprof
from fitprof.app import schema
from tests.training import run

CONF = Path(__file__).parents[2] / "conf"
SHORT = ("trainer.max_epochs=1", "trainer.limit_val_batches=1", "trainer.accelerator=cpu")


@pytest.fixture
def runs(store):
    Path(store.removeprefix("sqlite:///")).rename("mlflow.db")
    client = MlflowClient(f"sqlite:///{Path('mlflow.db').absolute()}")
    return lambda: client.search_runs([client.get_experiment_by_name("fitprof").experiment_id])


def test_the_default_job_learns_the_digits(runs):
    out = run("fitprof-train", "profiler.wait=1", "+mlflow.password=hunter2").stdout
    (only,) = runs()
    stored = {
        name: Path(only.info.artifact_uri, "profile", name).read_text()
        for name in ("config.yaml", "overrides.yaml", "profile.json")
    }
    assert only.data.metrics["val_accuracy"] > 0.9
    assert only.data.params["profiler.wait"] == "1"
    assert yaml.safe_load(stored["config.yaml"])["profiler"]["wait"] == 1
    assert yaml.safe_load(stored["overrides.yaml"])[0] == "profiler.wait=1"
    assert "hunter2" not in f"{stored} {only} {out}"


@pytest.mark.parametrize(
    ("sweep", "ranks"),
    [
        (("data.num_workers=0,2", "hydra.job.chdir=true"), None),
        (("data.batch_size=16,32", "trainer.devices=2", "trainer.strategy=ddp"), 2),
    ],
)
def test_a_sweep_gives_one_named_run_a_job(runs, sweep, ranks, tmp_path):
    run("fitprof-train", "-m", *sweep, *SHORT)
    key, _, values = sweep[0].partition("=")
    assert sorted(r.info.run_name for r in runs()) == [
        f"{key}={value}" for value in values.split(",")
    ]
    assert len(list(tmp_path.rglob("*.db"))) == 1
    for each in runs():
        assert fitprof.load(each.info.run_id).traces
        assert each.data.metrics.get("profile/ranks/count") == ranks


def test_the_estimate_of_a_users_own_module_without_training():
    Path("mine.py").write_text(
        "from tests.training import Tiny, lightning, loader\n"
        "class Data(lightning.LightningDataModule):\n"
        "    def train_dataloader(self): return loader(batch_size=1000)\n"
    )
    out = run(
        "fitprof-train", "task=estimate", "model._target_=mine.Tiny", "data._target_=mine.Data"
    ).stdout
    assert "160,000" in out
    assert not Path("mlflow.db").exists()


def test_the_benchmark_of_resnet18_on_a_folder_of_images(runs):
    for index in range(12):
        Path(f"my images/{index % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((40, 40, 3), index, np.uint8)).save(
            f"my images/{index % 3}/{index}.jpg"
        )
    data = (
        "data=imagefolder",
        "data.root=my images",
        "data.image_size=32",
        "data.batch_size=2",
        "data.num_workers=0",
    )
    assert (
        "loader overhead" in run("fitprof-train", "task=benchmark", "model=resnet18", *data).stdout
    )
    metrics = runs()[0].data.metrics
    assert metrics["profile/estimate/parameters"] == 11_176_512 + 3 * 513
    assert metrics["profile/benchmark/backward_ms"] > 0


@pytest.mark.parametrize(("override", "code"), [("+profiler.wiat=1", 2), ("profiler.wait=abc", 1)])
def test_a_wrong_setting_fails_before_training(override, code):
    assert "wait" in run("fitprof-train", override, code=code).stderr
    assert not Path("mlflow.db").exists()


@pytest.mark.parametrize(
    "file",
    [f for group in ("profiler", "model") for f in sorted(CONF.glob(f"{group}/*"))]
    + [CONF / "data/cifar10.yaml"],
    ids=lambda f: f.stem,
)
def test_each_option_composes_and_builds(file):
    schema.register()
    with initialize_config_dir(str(CONF), version_base="1.3"):
        config = compose("config", [f"{file.parent.name}={file.stem}", "model.num_classes=10"])
    node = config[file.parent.name]
    assert type(instantiate(node)).__name__ == node._target_.rpartition(".")[2]
