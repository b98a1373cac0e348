"""The docs' snippets run, and their tables stay in step with the code."""

import dataclasses
import re
import shutil
from pathlib import Path

import pytest

import fitprof
from fitprof.analysis.metrics import summary
from fitprof.analysis.traces.analyse import analyse_with_work
from fitprof.record.attempts import Attempt
from fitprof.record.job import Straggling
from fitprof.record.machine import GpuUse, MachineUse
from fitprof.record.parts import PredictedStep, Rank, Record
from fitprof.render.verdict import TITLES
from fitprof.settings import Settings, help_texts
from tests.training import Tiny, loader, run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def table(page, heading):
    """The rows of the table whose first heading is given, as the code spans of each cell."""
    text = (ROOT / "docs" / page).read_text().partition(f"\n| {heading} |")[2].partition("\n\n")[0]
    return [
        [re.findall("`(.+?)`", cell) for cell in line.split("|")[1:]]
        for line in text.splitlines()[2:]
    ]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_snippets_run(page, store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    names = {"model": Tiny(), "loader": loader()}
    for snippet in blocks(page, "python"):
        exec(snippet, names)
    assert bool(list(Path().glob("fitprof_logs/*/report.html"))) == (
        page.name in ("README.md", "loops.md")
    )


@pytest.mark.parametrize(
    ("guide", "last_code", "words"),
    [
        ("slow", 0, ["training waits for the data loader", "slow_loader.py:17", "report.html"]),
        ("running", 0, ["The job is running", "long_job.py:24", "worker 0", "The job: 2 attempts"]),
        ("faster", 0, ["fitprof tune: ", "tune.html"]),
        ("regressions", 1, ["width=3072 ", "Failed: memory/peak_bytes of width=3072"]),
    ],
)
def test_a_guides_commands_give_what_it_shows(guide, last_code, words, store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    shutil.copytree(ROOT / "examples", "examples")
    # The whole search has a test of its own.
    commands = (
        "".join(blocks(ROOT / f"docs/guides/{guide}.md", "sh"))
        .replace("10m", "20s")
        .replace("sleep 20", "sleep 4")
    )
    job = Path("examples/long_job.py")
    job.write_text(
        job.read_text().replace("=400", "=40").replace("=1000", "=200").replace("2048", "256")
    )
    out = run("bash", "-ec", commands, code=last_code).stdout
    assert [each for each in words if each not in " ".join(out.split())] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), (page.name, file)
            assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower(), (
                anchor
            )


def test_the_settings_table():
    """When a setting changes, paste in the rows that this prints."""
    defaults = dataclasses.asdict(Settings()).items()
    rows = "".join(
        f"| `{name}` | `{value!r}` | {help_texts()[name]} |\n" for name, value in defaults
    )
    print(rows)
    assert f"|---|\n{rows}\n" in (ROOT / "docs/settings.md").read_text()


def test_the_metrics_table():
    profile = fitprof.load(ROOT / "tests/record/profile_v1.json")
    profile.setup.world_size, profile.setup.peak_flops = 2, 1e12
    profile.totals.setup_s = profile.totals.steps_s = profile.totals.epoch_hooks_s = 1
    profile.totals.unaccounted_s = profile.memory.workers_peak_bytes = 1
    profile.memory.reserved_bytes = profile.steps.tokens = profile.steps.host_loader_ms = 1
    profile.straggling = Straggling(
        steps=1, step_ms=1, lag_ms=1, balanced_ms=1, late={}, shares={}, cause=None
    )
    profile.padding = profile.steps.recomputed_macs = profile.estimate.recomputed_macs = 0
    profile.prediction = PredictedStep(1, 0.1, "T4")
    gpu = GpuUse(uuid="", index=0, utilization=1, power_w=1, energy_j=1, throttled_share=0)
    figures = {
        "samples": 1,
        "tokens": 1,
        "steps": profile.steps,
        "machine": MachineUse(seconds=1, gpu=gpu),
    }
    profile.ranks = [Rank(rank=rank, **figures) for rank in range(2)]
    profile.attempts = [Attempt(id="", folder="", began_at=0, ended_at=1, kept_steps=0)] * 2
    rows = [(group, names) for (group,), names, *_ in table("mlflow.md", "group")]
    logged = {name for name in summary(profile) if not name.startswith(("trace/", "sections/"))}
    assert {group + name for group, names in rows for name in names} == logged


def test_the_tables_of_findings_and_of_the_file():
    assert {row[0][0] for row in table("results.md", "id")} == TITLES.keys()
    assert {name for row in table("api.md", "field") for name in row[0]} == set(
        Record.__struct_fields__
    )


def test_the_table_of_trace_keys(corpus):
    figures = analyse_with_work(next(corpus.glob("v100_resnet50_workers0*"))).figures
    assert {name for row in table("traces.md", "key") for name in row[0]} == figures.keys()
