"""Changes of the step's time: on simulated steps, and in a real Trainer on a fake clock."""

import pickle

import lightning
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset

import fitprof
from fitprof.session.timing.stretches import MOST_STRETCHES
from tests.fake_time import InBackward
from tests.step_times import NOISES, cut, steady
from tests.training import Tiny, dataset, fit, loader


def test_of_twenty_steady_runs_at_most_one_has_a_change():
    kinds = [*NOISES] * 3
    runs = [steady(kinds[n], 500 + n, 1500, (10, 35, 300)[n % 3]) for n in range(20)]
    assert sum(cut(times).changes > 0 for times in runs) <= 1


@given(st.integers(200, 1500), st.sampled_from([0.2, 0.5, 2.0, 5.3]), st.sampled_from([35, 2000]))
def test_a_change_is_found_at_its_step_with_both_levels(at, factor, step_ms):
    noise = np.exp(np.random.default_rng(at).normal(0, 0.03, at + 600))
    before, after = cut(step_ms * noise * np.repeat([1, factor], [at, 600])).result()
    assert abs(after.step - at) <= 2
    assert (before.step, before.end, after.end) == (0, after.step, at + 600)
    assert (before.total_ms, after.total_ms) == pytest.approx((step_ms, factor * step_ms), rel=0.02)


def test_an_early_change_in_a_run_of_slow_steps():
    assert [each.step for each in cut(np.repeat([200.0, 500], [9, 20])).result()] == [0, 9]


def test_a_stall_is_no_change_and_hides_no_later_one():
    times = np.repeat([35.0, 10_000, 35, 70], [500, 1, 1500, 1500])
    assert [each.step for each in cut(times).result()] == [0, pytest.approx(2001, abs=2)]


def test_a_hiccup_is_no_change_in_a_long_run():
    assert cut(np.repeat([35.0, 100, 35], [30_000, 100, 3000])).changes == 0


def test_the_last_minute_ends_at_a_change_and_then_moves_on():
    assert cut(np.repeat([35.0, 186], [3000, 150])).recent().total_ms == pytest.approx(186)
    recent = cut(np.repeat([35.0, 186], [3000, 1000])).recent()
    assert recent.steps * 0.186 == pytest.approx(60, abs=1.5)


def test_the_size_is_flat_over_a_million_steps_that_keep_changing():
    levels = np.tile([2.0, 4.0], 50)
    levels[61] = 20
    short, long = (cut(np.repeat(levels[:count], 25_000)) for count in (40, 100))
    assert long.changes == 99
    assert len(long.result()) == MOST_STRETCHES
    assert max(each.total_ms for each in long.result()) == pytest.approx(20, rel=0.01)
    assert len(pickle.dumps(long)) < 1.1 * len(pickle.dumps(short))


class Timed(Tiny):
    """`extra` gives the ms that a place adds in a step."""

    def __init__(self, clock, extra):
        super().__init__()
        self.spend = lambda place, ms=0: clock.spend(ms + extra(place, self.global_step))

    def training_step(self, batch):
        self.spend("forward", 15)
        return InBackward.apply(self.loss(batch), lambda: self.spend("backward", 20))


def timed_fit(clock, extra, steps=300, **options):
    model, hook = Timed(clock, extra), type("Plotter", (lightning.Callback,), {})
    hook.on_train_batch_end = lambda *_: model.spend("hook")

    class Data(Subset):
        def __getitems__(self, indices):
            model.spend("loader")
            return super().__getitems__(indices)

    data = DataLoader(Data(dataset(4 * steps), range(4 * steps)), 4)
    quick = {"trace": False, "estimate": False, "modules": False}
    return fit(model, data, others=[hook()], **quick | options)


def slowdown(profile):
    return next((each for each in profile.findings() if each.id == "slowdown"), None)


@pytest.mark.parametrize(
    ("place", "words"),
    [
        ("loader", "the data loader"),
        ("backward", "backward"),
        ("hook", "Plotter.on_train_batch_end"),
    ],
)
def test_a_change_has_its_step_and_its_phase_and_is_logged_once(clock, capfd, place, words):
    callback = timed_fit(
        clock, lambda at, step: 151 * (at == place and step >= 200 + (at == "hook"))
    )
    finding, told = (
        slowdown(fitprof.load(callback.run_dir)),
        f"From step 200 {words} takes 151 ms more",
    )
    assert finding.evidence.startswith(told)
    assert finding.evidence.endswith("A step went from 35 ms to 186 ms.")
    assert (finding.kind, finding.saving_ms) == ("fault", pytest.approx(151))
    assert callback.profile.findings()[0] == finding
    assert capfd.readouterr().err.count(told) == 1


def test_a_slow_stretch_that_is_over_costs_its_share_and_shows_in_the_chart(clock, page):
    callback = timed_fit(clock, lambda at, step: 70 * (at == "loader" and 100 <= step < 200), 400)
    finding = slowdown(callback.profile)
    assert finding.evidence.startswith("From step 100 to 199 the data loader took 70 ms more")
    assert finding.saving_ms == pytest.approx(70 * 100 / 400)
    page.goto((callback.run_dir / "report.html").as_uri())
    chart = page.locator("#series .plot svg").first.bounding_box()
    marks = [each.bounding_box() for each in page.locator("#series .change").all()]
    places = [399 * (m["x"] + m["width"] / 2 - chart["x"]) / chart["width"] for m in marks]
    assert places == pytest.approx([100, 200], abs=2)
    assert "From step 200 the data loader takes 70 ms less" in page.locator("#changes").inner_text()


def test_a_slow_start_is_no_slowdown(clock):
    profile = timed_fit(clock, lambda at, step: 70 * (at == "loader" and step < 100)).profile
    assert [each.step for each in profile.stretches] == [0, 100]
    assert slowdown(profile) is None


def test_a_shared_machines_brief_drift_is_no_change(clock):
    def extra(place, step):
        return {"forward": 7.5, "backward": 10}.get(place, 0) * (step >= 150)

    assert len(timed_fit(clock, extra).profile.stretches) == 1


def test_larger_batches_are_named_and_are_no_fault(clock):
    class Curriculum(Tiny):
        def training_step(self, batch):
            clock.spend(10 * len(batch[0]))
            return self.loss(batch)

    batches = [[torch.ones(size, 8), torch.zeros(size).long()] for size in [2] * 150 + [6] * 150]
    finding = slowdown(fit(Curriculum(), DataLoader(batches, None), trace=False).profile)
    assert "Its batches are 3 times as large." in finding.evidence
    assert finding.kind == "tip"


def test_a_run_of_one_step_epochs_has_stretches_too(clock):
    model = Timed(clock, lambda place, step: 100 * (place == "forward" and step >= 80))
    profile = fit(
        model, loader(1), options={"max_epochs": 130}, trace=False, estimate=False
    ).profile
    assert [each.step for each in profile.stretches] == [0, pytest.approx(80, abs=1)]
