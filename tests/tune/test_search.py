"""The search and its statistics, on simulated trials whose true times are known."""

import math
import random
import threading

import pytest

from fitprof.record.parts import Setup
from fitprof.record.tuning import Tuning
from fitprof.render import terminal
from fitprof.tune.protocol import DataFacts, FitFacts, Measurement
from fitprof.tune.runner import TrialResult
from fitprof.tune.tuner import explore

SETTINGS = {"num_workers": 0, "persistent_workers": False, "prefetch_factor": None}
SETTINGS |= {"pin_memory": False, "threads": 8, "batch_size": 32, "precision": "32-true"}
SETTINGS |= {"matmul_precision": "highest", "compile": False, "fused_optimizer": False}
TUNED = {"num_workers": 4, "persistent_workers": True, "threads": 4}
CONFIG = "data: {num_workers: 0, batch_size: 32}\nother: {workers: 7}\n"


class Machine:
    """Eight cores. A step loads for 40 ms and computes for 10 ms, and a trial takes 10 s."""

    turn_s = 2.0  # None for a script that takes no turns
    memory_share = 0.6  # without checkpointing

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

    def data(self, s):
        return DataFacts(workers=s["num_workers"])

    def overridden(self, overrides):
        words = dict(word.split("=") for word in overrides.arguments)
        found = {"num_workers": int(words.get("data.num_workers", self.script["num_workers"]))}
        found |= {"threads": int(overrides.variables[0][1])} if overrides.variables else {}
        return found | ({"persistent_workers": True} if words else {})

    def __call__(self, number, order, overrides, limit_s, left_s):
        self.orders.append((order, overrides))
        script = self.script | self.overridden(overrides)
        needed_s = self.turn_s if order.in_turn else 10.0
        s, wall_s = script | order.changes, min(needed_s, left_s)
        self.now += wall_s
        if failure := TrialResult("cut short", "late") if left_s < needed_s else self.failure(s):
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
            data=[self.data(s)] * order.checks_data,
            stays=order.stays and self.turn_s is not None,
            memory_share=0.5 if s.get("checkpointing", True) else self.memory_share,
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
    assert sum(bool(each.changes) for each in tunings) <= 3
    quiet = [t for t in tunings if (t.changes, t.speedup, t.interval) == ({}, 1.0, (1.0, 1.0))]
    assert len(quiet) >= (90 if noise < 0.1 else 40)
    assert "Nothing that was tried" in terminal.tuning(quiet[0])


@pytest.mark.parametrize("noise", [0.03, 0.1, 0.25])
@pytest.mark.parametrize("budget_s", [100, 600])
def test_a_gain_that_the_noise_hides_is_not_called_none(noise, budget_s):
    class Helped(Machine):
        def total_s(self, changes):
            return 100.0 if changes["threads"] == 4 else 80.0

    tunings = [Helped(seed, noise, 0, TUNED).tune(budget_s=budget_s) for seed in range(100)]
    assert sum(each.status == "no gain" for each in tunings) <= 5  # as 95% intervals allow
    for each in (each for each in tunings if each.status == "unconfirmed"):
        assert each.reason and each.needed_budget_s > budget_s
        assert "Keep it" not in terminal.tuning(each)


@pytest.mark.parametrize("noise", [0.03, 0.1])
def test_a_change_that_does_nothing_does_not_ride_along(noise):
    class OnlyWorkers(Machine):
        def total_s(self, changes):
            return 50.0 if changes["num_workers"] else 100.0

    tunings = [OnlyWorkers(seed, noise).tune() for seed in range(100)]
    assert sum(list(each.changes) == ["num_workers"] for each in tunings) >= 93
    # Once it is dropped, the rest of the budget goes to what that leaves to try.
    assert not any(each.untried for each in tunings)


def test_a_change_that_wins_later_is_not_also_listed_as_lost():
    class Later(Machine):
        def times(self, s):
            return 0.05, 0.04, 0.0

        def total_s(self, s):
            lasting = s["persistent_workers"] and s["num_workers"] > 7
            return 100.0 / (1 + min(8, s["num_workers"])) * (0.8 if lasting else 1)

    tuning = Later().tune()
    assert tuning.changes["persistent_workers"]
    assert {"persistent_workers": True} not in [each.changes for each in tuning.losers]


@pytest.mark.parametrize("status", ["crashed", "hung", "out of memory"])
@pytest.mark.parametrize("when", ["search", "confirmation"])
def test_trials_that_fail_do_not_add_up_to_no_gain(status, when):
    class Failing(Machine):
        def failure(self, s):
            now = when == "search" or not self.orders[-1][0].stays
            return TrialResult(status, "the cause") if s["num_workers"] and now else None

    tuning = Failing().tune()
    assert (tuning.status, tuning.speedup, tuning.changes) == ("unconfirmed", None, {})
    assert f"{status}: the cause" in tuning.reason and tuning.needed_budget_s


def test_workers_that_repeat_draws_are_rejected_and_one_that_does_not_is_found():
    class OwnGenerator(Machine):
        def data(self, s):
            restarts = bool(s["num_workers"]) and not s["persistent_workers"]
            workers = s["num_workers"]
            return DataFacts(workers=workers, same_in_workers=workers > 1, same_in_epochs=restarts)

    tuning = OwnGenerator().tune()
    assert tuning.changes.items() >= {"num_workers": 1, "persistent_workers": True}.items()
    assert "repeats the others' random draws" in tuning.warnings[0]


@pytest.mark.parametrize("memory_share", [0.6, 0.9])
def test_checkpointing_goes_only_if_memory_is_left(memory_share):
    class Recomputing(Machine):
        def total_s(self, changes):
            return 130.0 if changes["checkpointing"] else 100.0

    machine = Recomputing(script=TUNED | {"checkpointing": True})
    machine.memory_share = memory_share
    assert machine.tune().changes == ({"checkpointing": False} if memory_share < 0.8 else {})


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


def test_turns_decide_more_changes_than_fresh_trials_and_never_confirm():
    class Fresh(Machine):
        turn_s = None

    in_turns, fresh = Machine(noise=0.03).tune(budget_s=140), Fresh(noise=0.03).tune(budget_s=140)
    assert len(in_turns.losers) >= len(fresh.losers) + 3 and in_turns.status == "faster"
    assert {row.purpose for row in in_turns.trials if not row.in_turn} == {"profile", "confirm"}


def test_rare_long_steps_cost_every_trial_alike():
    class Pausing(Machine):
        def __call__(self, number, order, *rest):
            attempt = super().__call__(number, order, *rest)
            attempt.measurement.steps, attempt.measurement.paused_s = 100, 2.0
            return attempt

    machine, paused_s = Pausing(), 20_000 * 2.0 / 100
    tuning = machine.tune()
    before, after = (machine.total_s(each) + paused_s for each in ({}, tuning.changes))
    assert (tuning.baseline_s, tuning.speedup) == pytest.approx((before, before / after))


def test_a_process_that_gets_faster_as_it_runs_takes_no_more_turns():
    class Caching(Machine):
        def times(self, s):
            turns = sum(order.in_turn for order, _ in self.orders) * self.orders[-1][0].in_turn
            return [each * 0.8**turns for each in super().times(s)]

    tuning = Caching().tune()
    assert sum(row.in_turn for row in tuning.trials) <= 4 and "cache" in tuning.warnings[0]


def test_a_script_that_fails_in_turns_is_tuned_with_fresh_trials():
    class Brittle(Machine):
        def failure(self, s):
            return TrialResult("crashed", "no more") if self.orders[-1][0].in_turn else None

    tuning = Brittle().tune()
    assert tuning.status == "faster" and sum(row.in_turn for row in tuning.trials) == 1


@pytest.mark.parametrize("budget_s", [10, 15, 45, 75, 85, 125])
def test_a_small_budget_is_kept_and_claims_only_what_it_confirmed(budget_s):
    tuning = Machine().tune(budget_s=budget_s)
    assert tuning.status == ("faster" if budget_s >= 75 else "unconfirmed")
    assert (tuning.speedup is None, not tuning.changes) == (budget_s < 75, budget_s < 75)
    assert bool(tuning.lead) == (budget_s > 20)
    if budget_s < 75:
        assert f"--budget {tuning.needed_budget_s / 60:.0f}m" in " ".join(
            terminal.tuning(tuning).split()
        )
        assert Machine().tune(budget_s=tuning.needed_budget_s).status == "faster"


@pytest.mark.parametrize("turn_s", [2.0, None])
def test_no_budget_leaves_a_part_of_a_winner_that_is_slower_alone(turn_s):
    class Together(Machine):
        def total_s(self, s):
            both = s["num_workers"] and s["persistent_workers"] and s["threads"] < 8
            return 50.0 if both else 100.0 if s == self.script else 130.0

    Together.turn_s = turn_s
    for budget_s in range(20, 200, 3):
        machine = Together()
        lead = machine.tune(budget_s=budget_s).lead
        assert machine.total_s(machine.script | lead) == (50.0 if lead else 100.0)


def test_an_interruption_keeps_what_was_learned():
    class Interrupting(Machine):
        def failure(self, s):
            if len(self.orders) == 8:
                self.stop.set()
                return TrialResult("cut short", "it was interrupted")
            return None

    tuning = Interrupting().tune()
    assert (tuning.interrupted, tuning.speedup, len(tuning.trials)) == (True, None, 8)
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


def test_the_caveat_of_a_change_that_lost_is_dropped():
    class Redrawing(Computing):
        def losses(self, s, draws):
            return [2.0, 2.1 if "16" in s["precision"] else 1.7 if draws else 1.9]

    tuning = Redrawing(script=TUNED).tune("rounding")
    assert lost(tuning, "precision").reason == "slower"
    assert not any("first losses move" in note for note in tuning.notes)
