"""Made-up secrets, which all hold the word hunter, stay out of all that is stored."""

import os
from pathlib import Path

import pytest
import yaml

import fitprof
from fitprof.record.redact import redact_override, redact_source, redact_text
from tests.training import python

OVERRIDES = [
    *(f"+{key}=hunter2" for key in ("openai_key", "db_pw", "redis_pass", "hftoken", "a.PAT")),
    *(f"+{key}=hunter2" for key in ("cosmos_primary_key", "secret_data_key", "api_query_key")),
    *(f"+{key}=hunter2" for key in ("auth_start_token", "first_pass_password", "kms_data_key")),
    *(f"+{key}=hunter2" for key in ("hf_token_write", "token_hf", "slack_token_prod")),
    "+storage.primary_key=hunter2",
    "+db.table.primary_key=Zm9vhunterYmFyMTIzNDU2Nzg5MGFi==",
    "+tokens=[hunter2,hunter3]",
    "+aws={secret_access_key:a/hunter2}",
    "+hook='https://hooks.slack.com/services/T0/B0/hunter2'",
    "+command='login --password hunter2'",
    "+connection='AccountName=a;AccountKey=hunter2=='",
    "+store='mysql://me:12/hunter2@db/x'",
    "+header='Basic aGhunter2='",
    f"+hub=hf_{'hunter' * 6}",
]


@pytest.mark.parametrize("override", OVERRIDES)
def test_an_override_loses_its_secret(override):
    assert "hunter" not in redact_override(override)


@pytest.mark.parametrize(
    "text",
    [
        "tokens=4096 max_tokens=5 pad_token=x image_key=img forward_pass=fast monitor_key=val/loss",
        "primary_key=id table.primary_key=user_id data_key=pixel_values_2 secret_keys=[a]",
        "wandb.metric_key=val/accuracy/top5/macro",
        "placeholder_token=<cat> rng_key=42 token_type=word",
        "KeyError: 'label'",
        "Token indices sequence length is longer",
        "http://host:80/a@b --batch-size 32 task-specific-learning-rate-schedule",
    ],
)
def test_ordinary_text_stays(text):
    assert redact_text(text) == text


def test_code_loses_only_its_literals():
    assert redact_source("tokens = split(text, key=len)") == "tokens = split(text, key=len)"
    for line in ('login(token="hunter2")', "get('http://a/b?sig=hunter2')", "c['pw'] = 'hunter2'"):
        assert "hunter" not in redact_source(line)


def test_the_value_of_a_secret_variable_is_known_anywhere():
    os.environ["SERVICE_TOKEN"] = "hunter2hunter2"
    assert redact_text("login=hunter2hunter2 failed") == "login=*** failed"


APP = """
import hydra
from hydra.utils import instantiate
from tests.training import Tiny, loader, trainer

class Model(Tiny):
    def __init__(self, badge):
        super().__init__()
        self.save_hyperparameters()

@hydra.main(".", "config", version_base="1.3")
def main(config):
    trainer(instantiate(config.profiler)).fit(Model(config.badge), loader(3))

main()
"""
CONFIG = """
defaults: [{profiler: fitprof}, _self_]
login: ${oc.env:WHO}
greeting: hello ${login}
fallback: ${oc.env:NO_TOKEN,hunter4}
badge: hunter5
copy: ${badge}
width: 3
wider: ${width}
"""


def test_a_stored_config_has_no_variables_values_and_users_name_more_keys_or_store_none():
    Path("app.py").write_text(APP), Path("config.yaml").write_text(CONFIG)
    settings = ["secret_keys=[badge]", "store_config=true,false", "mlflow=false", "estimate=false"]
    arguments = [f"profiler.{each}" for each in (*settings, "output_dir=None", "peak_flops=None")]
    python("app.py", "-m", *arguments, "badge=hunter6", env=os.environ | {"WHO": "hunter3"})
    stored, bare = (file.parent for file in sorted(Path().glob("multirun/*/*/*/*/profile.json")))
    config = yaml.safe_load((stored / "config.yaml").read_text())
    assert (config["login"], config["greeting"]) == ("${oc.env:WHO}", "hello ${oc.env:WHO}")
    assert (config["copy"], config["wider"]) == ("***", 3)
    assert not [file for file in stored.glob("*.*") if "hunter" in file.read_text()]
    setup = fitprof.load(bare).setup
    assert not (
        list(bare.glob("*.yaml")) or setup.overrides or setup.config or setup.hyperparameters
    )
