"""`fitprof compare` and `fitprof.compare`: the headline, the ranking and the gate."""

import json
from pathlib import Path

import pytest
from lightning import Callback
from mlflow import MlflowClient

import fitprof
from fitprof.record.parts import Line
from tests.cli.test_commands import call
from tests.records import noise, simulated
from tests.training import Tiny, fit, loader, trainer

QUICK = {"trace": False, "estimate": False, "modules": False, "lines": False}


def saved(name, *overrides, seed=0, peak=1 << 30, **phases):
    run = simulated(noise(seed), name=name, **phases)
    run.setup.overrides, run.memory.peak_bytes = list(overrides), peak
    run.save(name)
    return run


def test_the_headline_has_the_run_the_amount_and_the_cause():
    before, after = (
        simulated(name="workers=0", loader=263, forward=438),
        simulated(name="workers=2", forward=438),
    )
    for run, ms in ((before, 250), (after, 1)):
        place = {"file": "/a/data.py", "line": ms, "function": "load", "source": "decode(x)"}
        run.lines = [Line(**place, phase="loader", ms=ms, own_ms=ms, activity="python")]
    result = fitprof.compare(before, after)
    assert (
        result.headline == "workers=2 is 34% faster than workers=0: the data loader fell by 262 ms"
    )
    lines = [" ".join(line.split()) for line in str(result).splitlines()]
    assert "phase workers=0 workers=2 change" in lines
    assert "loader 263 ms 1 ms -262 ms ------------|" in lines
    assert any(line.startswith("data.py, load: decode(x) 250 ms 1 ms") for line in lines)


def test_a_default_is_no_change_and_an_override_is_shown_once():
    before, after = saved("a"), saved("b", "data.num_workers=2", "lr=1e-3", "data.batch_size=32")
    before.setup.config, after.setup.num_workers = {"lr": "0.001"}, 2
    after.settings, after.setup.optimizer = {"lines": "True"}, "Adam"  # newer than `before`
    result = fitprof.compare(before, after)
    assert set(result.comparisons[0].settings) == {"data.num_workers", "profile.num_workers"}
    assert str(result).count("num_workers") == 1


def test_six_runs_give_one_table_with_the_seeds_grouped(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    names = []
    for workers, loader_ms in ((0, 100), (1, 40), (2, 1)):
        for seed in (0, 1):
            names.append(f"workers={workers} seed={seed}")
            run = saved(names[-1], *names[-1].split(), seed=seed, loader=loader_ms)
            run.logged = {"val_accuracy": 0.9 - workers / 10 + seed / 50}
            run.save(names[-1])
    out = call("compare", *names, "--metric", "val_accuracy")
    rows = [line.split() for line in out.splitlines() if line.startswith("  workers=")]
    assert [(row[0], row[1], row[-2]) for row in rows] == [
        ("workers=2", "2", "0.71"),
        ("workers=1", "2", "0.81"),
        ("workers=0", "2", "0.91"),
    ]
    assert out.startswith("workers=2 is 50% faster than workers=0") and out.count("\n") < 15
    assert len(json.loads(call("compare", *names, "--json"))["comparisons"]) == 5
    assert "Did you mean val_accuracy" in call("compare", *names, "--metric", "val_acc", code=2)


def test_more_memory_is_said_loudly_and_a_limit_catches_it():
    saved("a", loader=30), saved("b", peak=(1024 + 381) << 20)
    out = " ".join(call("compare", "a", "b", "--fail-over", "5%").split())
    assert out.startswith("b takes 381.0 MiB more memory than a, though its steps are")
    assert "WARNING" in out and "--limit memory/peak_bytes=10% would catch it" in out
    for name in ("memory/peak_bytes", "profile/memory/peak_bytes"):
        assert "+37.2%" in call("compare", "a", "b", "--limit", f"{name}=37%", code=1)
    assert "WARNING" not in call("compare", "a", "b", "--limit", "memory/peak_bytes=38%")


@pytest.mark.parametrize("owner", ["validation", "epoch hooks"])
def test_a_run_that_is_longer_between_its_steps_is_said_loudly(owner, clock):
    class Timed(Tiny):
        def training_step(self, batch, index):
            clock.spend(10)
            return self.loss(batch)

    def run(ms):
        hook = "on_validation_start" if owner == "validation" else "on_train_epoch_end"
        slow = type("Slow", (Callback,), {hook: lambda *_: clock.spend(ms)})()
        return fit(
            Timed(), val=loader(2), others=[slow], options={"max_epochs": 2}, **QUICK
        ).run_dir

    a, b = run(0), run(400)
    out = " ".join(call("compare", a, b, "--fail-over", "5%").split())
    assert "takes 3.0 times as long" in out and f"{owner} rose by 800 ms" in out
    assert "--limit run/wall_s=" in out
    call("compare", a, b, "--limit", "run/wall_s=5%", code=1)
    assert "WARNING" not in call("compare", b, a, "--limit", "run/wall_s=5%")


def test_a_limit_knows_which_way_is_worse():
    before, after = saved("a"), saved("b", loader=50)
    before.logged, after.logged = {"accuracy": 0.9, "loss": 0.0}, {"accuracy": 0.8, "loss": 0.1}
    for metric, limit, fails in [
        ("throughput/samples_per_s", "10%", True),
        ("step/forward_ms", "10%", False),
        ("accuracy", "-5%", True),
        ("accuracy", "5%", False),
        ("loss", "500%", True),
    ]:
        assert fitprof.compare(before, after, limits={metric: limit}).regression == fails, metric
    assert not fitprof.compare(after, before, limits={"throughput/samples_per_s": "1%"}).regression
    for text, cause in (
        ("5%", "METRIC=PERCENT"),
        ("run/wall_s=5", "such as 5%"),
        ("x=5%", "no metric x"),
    ):
        assert cause in call("compare", "a", "b", "--limit", text, code=2)


@pytest.mark.parametrize("early", [False, True])
def test_a_crashed_candidate_exits_with_1(early):
    saved("a")
    run = saved("b")
    run.status, run.error, run.steps = "failed", "ValueError: no", None if early else run.steps
    run.save("b")
    for options in ((), ("--fail-over", "5%"), ("--markdown",), ("--html",)):
        assert "b crashed: ValueError: no" in call("compare", "a", "b", *options, code=1)
    assert "did not finish" in call("compare", "a", "b", "a", code=1)


def test_a_fit_is_not_compared_with_a_test():
    callback = fit(**QUICK)
    trainer(callback).test(Tiny(), loader(), verbose=False)
    assert "one stage" in call("compare", callback.run_dir, callback.run_dir / "test", code=2)


def test_markdown_keeps_names_as_text():
    saved("a"), saved("<b>|@team", loader=50)
    call("compare", "a", "<b>|@team", "--fail-over", "5%", "--markdown", "pr.md", code=1)
    text = Path("pr.md").read_text()
    assert text.startswith("### \\<b\\>\\|@") and "@team" not in text
    assert "| loader | 1" in text and "A clear regression" in text


def test_a_metric_comes_from_the_profile_or_else_from_its_run(store):
    class Scored(Tiny):
        def validation_step(self, batch, index):
            self.log("val_accuracy", 0.75)

    runs = [fit(Scored(), val=loader(2), tracking_uri=store, **QUICK) for _ in range(2)]
    MlflowClient(store).log_metric(runs[1].run_id, "later", 3)
    result = fitprof.compare(*(run.run_dir for run in runs), metrics=["val_accuracy", "later"])
    rows = sorted(result.ranking, key=lambda row: row.against is not None)
    shown = [(row.figures["val_accuracy"], row.figures["later"]) for row in rows]
    assert shown == [(0.75, None), (0.75, 3)]


def test_lines_count_only_in_a_phase_that_changed_and_unnamed_runs_go_by_their_settings():
    runs = [simulated(noise(0), name=f"Net 0101-12000{n}", forward=30 * n) for n in (1, 2)]
    for n, run in enumerate(runs, 1):
        run.setup.hyperparameters = {"width": str(n)}
        run.lines = [
            Line(
                file="a.py",
                line=line,
                function="f",
                phase=phase,
                ms=ms,
                own_ms=0,
                activity="python",
            )
            for line, phase, ms in ((1, "forward", 90), (2, "backward", 20 * n))
        ]
    [pair] = fitprof.compare(*runs).comparisons
    assert pair.names == ("width=1", "width=2")
    assert [(c.name, round(c.after / c.before, 6)) for c in pair.lines] == [("a.py:1", 2)]


@pytest.mark.parametrize("limit", ["5%", "-5%"])
@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
def test_a_metric_that_is_no_longer_finite_fails_its_limit(value, limit):
    def logging(loss):
        model = Tiny()
        model.on_train_epoch_end = lambda: model.log("loss", loss)
        return fit(model, trace=False, estimate=False).run_dir

    sound, diverged = logging(0.25), logging(float(value))
    result = fitprof.compare(sound, diverged, limits={"loss": limit}, metrics=["loss"])
    assert result.regression and f"went from 0.25 to {value} (" in " ".join(str(result).split())
    assert value in result.to_markdown() and value in result._repr_html_()
    with pytest.raises(ValueError, match=f"loss is {value} in the baseline"):
        fitprof.compare(diverged, sound, limits={"loss": limit})
