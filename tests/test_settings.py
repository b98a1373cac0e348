import dataclasses
import inspect
import os
from pathlib import Path

import pytest
import pytorch_lightning
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from omegaconf import OmegaConf

from fitprof import Profiler, ProfilingCallback
from fitprof.settings import Settings, help_texts
from tests.training import QUIET, Tiny, loader, profiler, trainer


def test_the_callbacks_keywords_are_the_settings():
    defaults = {
        name: p.default for name, p in inspect.signature(ProfilingCallback).parameters.items()
    }
    assert list(defaults) == [field.name for field in dataclasses.fields(Settings)]
    assert Settings(**defaults) == Settings()
    for kind in (ProfilingCallback, Profiler):
        assert all(f"{name}: {help_texts()[name]}" in kind.__doc__ for name in defaults)
    assert list(inspect.signature(Profiler).parameters) == ["model", "optimizer", *defaults]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"active": 0}, "active=0 .* at least 1"),
        ({"wait": -1}, "wait=-1 .* at least 0"),
        ({"wait": 1.5}, "whole number"),
        ({"wiat": 1}, "'wiat'. Did you mean 'wait'"),
        ({"trace": "maybe"}, "true or false"),
        ({"activities": ["gpu"]}, "cpu, cuda"),
        ({"trace_ranks": [-1]}, "trace_ranks"),
        ({"trace_on_slowdown": 0.5}, "above 1"),
        ({"table_sort_by": "speed"}, "self_cpu_time_total"),
        ({"spans": {"x": ["on_train_start", "on_nothing"]}}, "on_nothing"),
    ],
)
def test_a_wrong_setting_raises_at_once_and_says_what_is_allowed(settings, words):
    with pytest.raises(ValueError, match=words):
        ProfilingCallback(**settings)


def test_settings_as_people_write_them():
    settings = Settings(
        activities="CPU",
        trace_ranks=OmegaConf.create([1, 0]),
        output_dir="~/my runs",
        peak_flops="312e12",
    )
    assert (settings.activities, settings.trace_ranks, settings.peak_flops) == (
        ["cpu"],
        [0, 1],
        312e12,
    )
    assert settings.output_dir == str(Path.home() / "my runs")
    assert Settings(trace_ranks=1).trace_ranks == [1]


def test_a_users_hydra_app_gets_our_profiler_and_none_of_our_other_groups(tmp_path):
    (tmp_path / "app.yaml").write_bytes(
        b"\xef\xbb\xbfdefaults:\r\n  - profiler: fitprof\r\n  - _self_\r\nmodel: mine\r\n"
    )
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        config = compose("app", ["profiler.wait=1", "profiler.activities=[CPU]", "model=lenet"])
    assert config.model == "lenet"
    assert instantiate(config.profiler)._settings == Settings(wait=1, activities=["cpu"])


@pytest.mark.parametrize("override", ["profiler=simple", "++profiler=simple", "~profiler"])
def test_another_hydra_app_keeps_its_plain_key_named_profiler(override, tmp_path):
    (tmp_path / "app.yaml").write_text("profiler: advanced\nwidth: 1\n")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        config = compose("app", [override])
    assert config == ({"width": 1} if "~" in override else {"profiler": "simple", "width": 1})


def test_a_hydra_app_with_a_profiler_group_of_its_own_can_also_choose_ours(tmp_path):
    (tmp_path / "profiler").mkdir()
    (tmp_path / "profiler/theirs.yaml").write_text("name: theirs\n")
    (tmp_path / "app.yaml").write_text("defaults:\n  - profiler: theirs\n")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert compose("app").profiler == {"name": "theirs"}
        assert compose("app", ["profiler=fitprof", "profiler.wait=1"]).profiler.wait == 1


def test_lightning_cli_from_yaml_and_the_command_line(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    Path("cli.yaml").write_text(
        "trainer: {callbacks: [{class_path: fitprof.ProfilingCallback, "
        "init_args: {active: 4, trace_ranks: [0, 1]}}]}"
    )
    by_flags = ["--trainer.callbacks+=fitprof.ProfilingCallback", "--trainer.callbacks.wait=1"]
    for arguments, expected in (
        (["-c", "cli.yaml"], Settings(active=4, trace_ranks=[0, 1])),
        (by_flags, Settings(wait=1)),
    ):
        cli = LightningCLI(Tiny, args=arguments, run=False, seed_everything_default=False)
        (callback,) = (c for c in cli.trainer.callbacks if isinstance(c, ProfilingCallback))
        assert callback._settings == expected


class Subclass(ProfilingCallback):
    def __init__(self, colour: str = "red", **settings):
        super().__init__(**settings)


def test_lightning_cli_shows_the_help_and_follows_a_subclass():
    parser = LightningArgumentParser()
    parser.add_class_arguments(Subclass, "profiler")
    parsed = parser.parse_args(["--profiler.wait=1", "--profiler.colour=blue"])
    assert parser.instantiate_classes(parsed).profiler._settings == Settings(wait=1)
    assert "Traced steps in each cycle." in " ".join(parser.format_help().split())


def test_a_pytorch_lightning_trainer():
    methods = {
        name: vars(Tiny)[name]
        for name in ("forward", "loss", "training_step", "configure_optimizers")
    }
    model, callback = type("Old", (pytorch_lightning.LightningModule,), methods)(), profiler()
    model.net = Tiny().net
    pytorch_lightning.Trainer(
        callbacks=callback, max_epochs=1, logger=False, accelerator="cpu", **QUIET
    ).fit(model, loader())
    assert callback.profile.estimate.forward_macs == 4 * 160
    assert len(callback.profile.steps.phases_ms) == 6


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("0", []),
        ("", []),
        ("1", [Settings()]),
        (
            "wait=1, activities=[CPU,cuda],mlflow=false,experiment=007",
            [Settings(wait=1, activities=["cpu", "cuda"], mlflow=False, experiment="007")],
        ),
    ],
)
def test_the_variable_attaches_one_callback(value, expected):
    os.environ["FITPROF"] = value
    own = profiler()
    assert [c._settings for c in trainer().callbacks] == expected
    assert trainer(own).callbacks == [own]


@pytest.mark.parametrize(
    ("value", "words"), [("wiat=1", "wiat"), ("2", "'2' is not"), ("wait=1,wait=2", "twice")]
)
def test_an_ambiguous_variable_is_named(value, words):
    os.environ["FITPROF"] = value
    with pytest.raises(ValueError, match=words):
        trainer()
