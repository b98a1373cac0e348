import json
from pathlib import Path

import pytest

import fitprof
from fitprof.record.redact import redact, redact_override, redact_text
from fitprof.render import pages

SAMPLE = Path(__file__).with_name("profile_v1.json")


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_a_profile_of_format_1_opens_whole():
    stored, profile = json.loads(SAMPLE.read_text()), fitprof.load(SAMPLE)
    profile.save("again.json")
    assert holds(json.loads(Path("again.json").read_text()), stored)
    assert profile.metrics()["profile/step/total_ms"] == stored["steps"]["total_ms"]
    assert profile.modules["net.conv1"].parameters == 6 * (3 * 25 + 1)
    assert "net.conv1" in pages.report(profile)
    for table in ("metrics", "steps", "modules", "sections", "operators", "estimate", "findings"):
        assert len(profile.to_dataframe(table)) > 0


def test_the_first_releases_notes_get_their_kinds_and_later_ones_keep_theirs():
    notes = ["No trace: trace=False.", "There are no module times: modules=False.", "Else."]
    stored = json.loads(SAMPLE.read_text()) | {"notes": notes, "traces": [], "modules": {}}
    Path("old.json").write_text(json.dumps(stored))
    assert fitprof.load("old.json").note_kinds == ["traces", "modules", "run"]

    Path("new.json").write_text(json.dumps(stored | {"note_kinds": ["run", "run", "traces"]}))
    section = pages.report(fitprof.load("new.json")).partition('id="traces"')[2]
    assert "Else." in section.partition("</section>")[0]
    assert "No trace:" not in section.partition("</section>")[0]


def test_unknown_fields_are_ignored():
    stored = json.loads(SAMPLE.read_text())
    stored["later"] = stored["steps"]["later"] = {"x": 1}
    Path("later.json").write_text(json.dumps(stored))
    assert fitprof.load("later.json") == fitprof.load(SAMPLE)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: "", "empty"),
        (lambda text: "[]", "not a fitprof profile"),
        (
            lambda text: json.dumps(json.loads(text) | {"format_version": 2, "steps": 7}),
            "Upgrade fitprof",
        ),
        (lambda text: json.dumps(json.loads(text) | {"steps": "many"}), r"\$\.steps"),
    ],
)
def test_a_damaged_or_newer_file_names_its_cause(change, cause):
    Path("profile.json").write_text(change(SAMPLE.read_text()))
    with pytest.raises(ValueError, match=cause):
        fitprof.load(".")


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://ada:hunter2@db:5432/mlflow",
        "postgresql://ada:hun/t@hunter2@db/mlflow",
        "https://hunter2@host/path",
        "https://host/x?sig=a/hunter2&b=1",
        "mssql://db/x?PWD=hunter2;",
        "Authorization: Bearer hunter2",
        "{'api_key': 'hunter2'}",
    ],
)
def test_credentials_in_text_are_hidden(text):
    assert "hunter2" not in redact_text(text)


def test_secrets_in_a_config_are_hidden_and_settings_are_kept():
    kept = {"pad_token": "<pad>", "max_tokens": 5, "tokenizer": "gpt2", "url": "http://host:80/a@b"}
    secret = {"db": {"password": 1234}, "hf_token": "x", "awsSecretAccessKey": "x"}
    assert redact(kept | secret) == kept | {
        "db": {"password": "***"},
        "hf_token": "***",
        "awsSecretAccessKey": "***",
    }
    assert redact_override("+db.password=a b/c") == "+db.password=***"
