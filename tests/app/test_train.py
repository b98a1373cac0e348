import json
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
from fitprof.app.plan import request_of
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
    ending = run("fitprof-train", "-m", *sweep, *SHORT).stdout.partition("on this sweep: ")[2]
    assert sweep[0].partition(",")[0] in ending and "val_accuracy" in ending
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
    own = ("model._target_=mine.Tiny", "data._target_=mine.Data")
    done = run("fitprof-train", "task=estimate", *own, "trainer.devices=8", "trainer.strategy=fsdp")
    assert "160,000" in done.stdout
    assert "ignores trainer.devices, trainer.strategy, which task=plan reads" in done.stderr
    assert not Path("mlflow.db").exists()


def test_the_plan_of_a_model_that_this_machine_could_not_hold(runs):
    Path("mine.py").write_text(
        "from tests.training import Tiny, nn\n"
        "class Huge(Tiny):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        layers = [nn.Linear(1 << 15, 1 << 15, bias=False) for _ in range(16)]\n"
        "        self.net = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), *layers)\n"
        "        self.net[1].register_forward_hook(lambda _, x, y: y[:, :1].repeat(1, 1 << 15))\n"
    )
    job = ("trainer.devices=8", "trainer.num_nodes=2", "plan.strategy=fsdp")
    plan = ("plan.gpu=[T4,H100-SXM-80GB]", "plan.price_per_hour=2", "trainer.precision=16-mixed")
    out = run("fitprof-train", "task=plan", "model._target_=mine.Huge", *job, *plan).stdout
    (only,) = runs()
    assert "Use 16 × H100-SXM-80GB, fsdp, 16-mixed" in out
    assert (only.data.params["plan.devices"], only.info.status) == ("16", "FINISHED")
    assert only.data.metrics["plan/cost"] == pytest.approx(32 * only.data.metrics["plan/hours"])
    folder = Path(only.info.artifact_uri, "plan")
    fitting, short = json.loads((folder / "plan.json").read_text())["options"]
    assert fitting["peak_parts"]["parameters"] == 4 * 16 * 2**30 / 16 and not short["fits"]
    assert "Use 16 × H100" in (folder / "plan.html").read_text()


@pytest.mark.parametrize(
    ("override", "devices", "strategy"),
    [
        ("trainer.devices=[0,3]", 2, None),
        ("trainer.devices='0,1,2'", 3, None),
        ("trainer.strategy=ddp_spawn", 1, "ddp"),
        ("trainer.strategy={_target_:a.FSDPStrategy,sharding_strategy:SHARD_GRAD_OP}", 1, "zero2"),
        ("trainer.devices=auto", None, "a number of devices"),
        ("trainer.strategy=deepspeed", 1, "zero2"),
        ("trainer.strategy=xla", None, "unknown strategy 'xla'.*fsdp2"),
    ],
)
def test_a_plan_reads_the_trainers_settings_as_lightning_does(override, devices, strategy):
    schema.register()
    with initialize_config_dir(str(CONF), version_base="1.3"):
        config = compose("config", [override])
    if devices is None:
        with pytest.raises(ValueError, match=strategy):
            request_of(config)
    else:
        assert request_of(config).choices[0][1:3] == (devices, strategy)


def test_a_trainers_bare_fsdp_is_planned_as_one_unit():
    schema.register()
    with initialize_config_dir(str(CONF), version_base="1.3"):
        (choice,) = request_of(compose("config", ["trainer.strategy=fsdp"])).choices
    assert not choice.own_sharding.in_blocks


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
