"""The search and its statistics, on simulated trials whose true times are known."""

import math
import random
import threading

import pytest

from fitprof.record.parts import Setup
from fitprof.record.tuning import Tuning
from fitprof.render import terminal
from fitprof.tune.protocol import FitFacts, Measurement
from fitprof.tune.runner import TrialResult
from fitprof.tune.tuner import explore

SETTINGS = {"num_workers": 0, "persistent_workers": False, "prefetch_factor": None}
SETTINGS |= {"pin_memory": False, "threads": 8, "batch_size": 32, "precision": "32-true"}
SETTINGS |= {"matmul_precision": "highest", "compile": False, "fused_optimizer": False}
TUNED = {"num_workers": 4, "persistent_workers": True, "threads": 4}
CONFIG = "data: {num_workers: 0, batch_size: 32}\nother: {workers: 7}\n"


class Machine:
    """Eight cores. A step loads for 40 ms and computes for 10 ms, and a trial takes 10 s."""

    def __init__(self, seed=0, noise=0.0, drift=0.0, script=(), hydra=None, device="cpu"):
        self.random, self.noise, self.drift = random.Random(seed), noise, drift
        self.script, self.hydra, self.device = SETTINGS | dict(script), hydra, device
        self.now, self.stop, self.orders = 0.0, threading.Event(), []

    def times(self, s):
        """Of a step, of its wait, and of what is paid once."""
        workers, crowding = s["num_workers"], max(1, (s["num_workers"] + s["threads"]) / 8)
        compute = 0.01 * crowding**2 * (0.5 if s["compile"] else 1)
        compute *= (3 if "16" in s["precision"] else 1) * (0.8 if s["fused_optimizer"] else 1)
        compute *= (s["batch_size"] / 32) ** (0.5 if s["batch_size"] <= 128 else 1.2)
        load = 0.04 * s["batch_size"] / 32
        wait = max(0, load / workers - compute) if workers else load
        return compute + wait, wait, 30.0 * s["compile"]

    def total_s(self, changes):
        s = self.script | changes
        step, _, once = self.times(s)
        starts = 0.5 * bool(s["num_workers"]) * (1 if s["persistent_workers"] else 200)
        return once + starts + step * 640_000 / s["batch_size"]

    def failure(self, s):
        return None

    def losses(self, s, draws):
        return [2.0, 1.9]

    def overridden(self, overrides):
        words = dict(word.split("=") for word in overrides.arguments)
        found = {"num_workers": int(words.get("data.num_workers", self.script["num_workers"]))}
        found |= {"threads": int(overrides.variables[0][1])} if overrides.variables else {}
        return found | ({"persistent_workers": True} if words else {})

    def __call__(self, number, order, overrides, limit_s, left_s):
        self.orders.append((order, overrides))
        script = self.script | self.overridden(overrides)
        s, wall_s = script | order.changes, min(10.0, left_s)
        self.now += wall_s
        if failure := TrialResult("cut short", "late") if left_s < 10 else self.failure(s):
            failure.wall_s = wall_s
            return failure
        step, wait, once = self.times(s)
        slowness = math.exp(self.random.gauss(0, self.noise) + self.drift * self.now)
        setup = Setup(device_type=self.device, cpu_cores=8, precision=s["precision"])
        setup.optimizer, setup.optimizer_can_fuse = "Adam", True
        workload = FitFacts(
            setup=setup,
            settings=script,
            places={"loader": ["a.py:3"], "fit": ["a.py:9"]},
            loader_is_plain=True,
            batch_is_plain=True,
            loader_starts=200,
            epoch_batches=3200 / s["batch_size"],
            hydra_config=self.hydra,
        )
        figures = Measurement(
            workload=workload,
            training_s=self.total_s(s) * slowness,
            step_s=step * slowness,
            first_s=once,
            batches=640_000 / s["batch_size"],
            samples=640_000,
            wait_share=wait / step,
            length="200 epochs",
            losses=self.losses(s, order.draws),
        )
        return TrialResult("measured", None, figures, wall_s)

    def tune(self, *allowed, budget_s=600):
        tuning = Tuning(command="python a.py", budget_s=budget_s, started_at=0)
        explore(tuning, self, allowed, lambda: budget_s - self.now, self.stop, lambda _: None)
        assert self.now <= budget_s
        assert "fitprof tune: " in terminal.tuning(tuning)
        return tuning


def lost(tuning, name):
    return next(each for each in tuning.losers if name in each.changes)


def test_winning_changes_are_combined_and_each_gets_its_part():
    machine = Machine()
    tuning = machine.tune()
    grid = [{"num_workers": w, "threads": t} for w in range(9) for t in range(1, 9)]
    best_s = min(machine.total_s(cell | {"persistent_workers": True}) for cell in grid)
    assert machine.total_s(tuning.changes) == pytest.approx(best_s)
    assert tuning.speedup == pytest.approx(machine.total_s({}) / best_s)
    assert sum(each.share for each in tuning.winners) == pytest.approx(1)
    lasting = next(each for each in tuning.winners if each.name == "persistent_workers")
    assert lasting.speedup == pytest.approx((best_s + 99.5) / best_s)
    assert lasting.edit == "Pass persistent_workers=True to each DataLoader at a.py:3"
    assert "random draws of augmentation" in tuning.warnings[0]


def test_by_default_the_recipe_is_kept():
    machine = Machine(device="cuda")
    machine.tune()
    tried = {name for order, _ in machine.orders for name in order.changes}
    assert "pin_memory" in tried
    assert tried <= {
        "num_workers",
        "persistent_workers",
        "prefetch_factor",
        "pin_memory",
        "threads",
    }


@pytest.mark.parametrize(("noise", "drift"), [(0.03, 0), (0.15, 0), (0.05, 0.002)])
def test_the_interval_holds_the_true_speedup(noise, drift):
    held = 0
    for seed in range(100):
        machine = Machine(seed, noise, drift)
        tuning = machine.tune()
        true = machine.total_s({}) / machine.total_s(tuning.changes)
        held += tuning.status == "faster" and tuning.interval[0] <= true <= tuning.interval[1]
    assert held >= 92


@pytest.mark.parametrize(("noise", "drift"), [(0.03, 0), (0.15, 0), (0.05, -0.002)])
def test_noise_is_not_taken_for_a_gain(noise, drift):
    class Indifferent(Machine):
        def total_s(self, changes):
            return 100.0

    tunings = [Indifferent(seed, noise, drift, TUNED).tune() for seed in range(100)]
    quiet = [t for t in tunings if (t.changes, t.speedup, t.interval) == ({}, 1.0, (1.0, 1.0))]
    assert len(quiet) >= 95
    assert "Nothing that was tried" in terminal.tuning(quiet[0])


def test_the_speedup_comes_from_fresh_pairs_that_take_turns():
    tuning = Machine(3, 0.1).tune()
    pairs = [row for row in tuning.trials if row.purpose == "confirm"]
    assert [bool(row.changes) for row in pairs] == [True, False, False, True] * 2
    gains = [math.log(row.training_s) * (-1 if row.changes else 1) for row in pairs]
    assert tuning.speedup == pytest.approx(math.exp(sum(gains) / 4))


def test_a_clear_loser_gets_one_trial():
    tuning = Machine(script=TUNED).tune("rounding")
    assert lost(tuning, "precision").reason == "slower"
    assert sum("precision" in row.changes for row in tuning.trials) == 1


@pytest.mark.parametrize("budget_s", [10, 25, 45, 65, 85, 125])
def test_a_small_budget_is_kept_and_claims_only_what_it_confirmed(budget_s):
    tuning = Machine().tune(budget_s=budget_s)
    assert tuning.status == ("faster" if budget_s >= 65 else "unconfirmed")
    assert (tuning.speedup is None, not tuning.changes) == (budget_s < 65, budget_s < 65)
    assert bool(tuning.lead) == (budget_s > 20)


def test_an_interruption_keeps_what_was_learned():
    class Interrupting(Machine):
        def failure(self, s):
            if len(self.orders) == 4:
                self.stop.set()
                return TrialResult("cut short", "it was interrupted")
            return None

    tuning = Interrupting().tune()
    assert (tuning.interrupted, tuning.speedup, len(tuning.trials)) == (True, None, 4)
    assert tuning.lead["num_workers"] and "To try it" in terminal.tuning(tuning)


def test_batches_grow_while_samples_a_second_do_and_a_failure_is_a_result():
    class Small(Machine):
        def times(self, s):
            return 0.01 * (s["batch_size"] / 32) ** 0.5, 0, 0

        def failure(self, s):
            return TrialResult("out of memory", "CUDA") if s["batch_size"] > 128 else None

    tuning = Small(script=TUNED).tune("batch")
    assert tuning.changes == {"batch_size": 128}
    assert lost(tuning, "batch_size").reason == "out of memory: CUDA"
    assert "changes the optimisation" in tuning.warnings[0]


class Computing(Machine):
    """Its loader keeps up whatever the step does."""

    def times(self, s):
        step, wait, once = super().times(s | {"num_workers": 4, "threads": 4})
        return step - wait, 0, once


def test_compile_gets_its_break_even():
    tuning = Computing(script=TUNED).tune("rounding")
    assert tuning.changes == {"fused_optimizer": True, "compile": True}
    assert tuning.compile_break_even_steps == pytest.approx(30 / (0.008 - 0.004), abs=1)


@pytest.mark.parametrize(
    ("second", "redrawn", "reason"),
    [
        (1.9001, 1.9, None),
        (2.1, 1.9, "it moves the first losses by 10%"),
        (None, 1.9, "it makes a loss infinite or NaN"),
        (2.1, 1.7, None),
    ],
)
def test_what_moves_the_losses_is_rejected(second, redrawn, reason):
    class Moving(Computing):
        def losses(self, s, draws):
            return [2.0, second if s["fused_optimizer"] else redrawn if draws else 1.9]

    tuning = Moving(script=TUNED).tune("rounding")
    assert ("fused_optimizer" in tuning.changes) == (reason is None)
    assert reason is None or lost(tuning, "fused_optimizer").reason.startswith(reason)


def test_a_hydra_app_gets_the_overrides_that_were_measured():
    machine = Machine(hydra=CONFIG)
    tuning = machine.tune()
    workers, threads = tuning.changes["num_workers"], tuning.changes["threads"]
    command = f"OMP_NUM_THREADS={threads} python a.py data.num_workers={workers}"
    assert tuning.tuned_command == command
    assert machine.orders[-1][1].arguments == (f"data.num_workers={workers}",)
    assert "DataLoader" not in terminal.tuning(tuning)  # the app makes its workers persist


def test_an_override_that_does_nothing_is_not_offered():
    tuning = Machine(hydra="unused: {num_workers: 0}").tune()
    assert tuning.status == "faster" and "unused" not in terminal.tuning(tuning)
    assert "Pass num_workers=" in terminal.tuning(tuning)


def test_a_cold_first_trial_makes_no_winner_and_is_not_the_baseline():
    class Cold(Machine):
        def total_s(self, changes):
            return 300.0 if len(self.orders) == 1 else 100.0

    tuning = Cold().tune()
    assert (tuning.status, tuning.lead) == ("no gain", {})
    assert tuning.baseline_s == pytest.approx(100)


def test_a_gain_that_the_noise_hides_is_not_called_none():
    class Erratic(Machine):
        def total_s(self, changes):
            plain = changes == self.script
            return (100.0 if plain else 80.0) * (1.6 if plain and len(self.orders) % 3 else 0.8)

    tunings = [Erratic().tune(budget_s=budget_s) for budget_s in range(60, 120, 10)]
    unsure = [t for t in tunings if t.status == "no gain" and t.pairs]
    assert unsure and all("scatter too much" in terminal.tuning(t) for t in unsure)


def test_the_caveat_of_a_change_that_lost_is_dropped():
    class Redrawing(Computing):
        def losses(self, s, draws):
            return [2.0, 2.1 if "16" in s["precision"] else 1.7 if draws else 1.9]

    tuning = Redrawing(script=TUNED).tune("rounding")
    assert lost(tuning, "precision").reason == "slower"
    assert not any("first losses move" in note for note in tuning.notes)
