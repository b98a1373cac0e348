"""The trials of one tuning: runs them within the budget, and keeps their results.

A fresh trial starts the script anew. Its process then stays, and takes turns with other settings.
A turn has no warm-up, so turns are compared only with turns.
"""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, median

from fitprof.record.tuning import Changes, Purpose, TrialRow
from fitprof.tune.protocol import Measurement, TrialConfig
from fitprof.tune.runner import Overrides, TrialResult
from fitprof.tune.statistics import PooledVariance

_TOO_SLOW = 3  # times the baseline's trial
_LEAST_LIMIT_S = 20.0
_MEASURED_OF_BUDGET = 1 / 60
_STEPS_A_WORKER = 6  # what the stopwatch's marks ask for, at most
_DRIFT = 1.25  # from each of the baseline's first three trials to the next
_FIRST_TURN_S = 3.0  # until one has been timed
_CONFIRMING = ("confirm", "overrides")
_NOT_TIMED = ("profile", "data")  # cold caches, or fitprof's own work
# What a running process can take on and give up again. A compiled model would be compiled anew.
_SWITCHED = ("num_workers", "persistent_workers", "prefetch_factor", "pin_memory", "gc")
_SWITCHED_IF_EAGER = (
    *("threads", "checkpointing", "no_sync"),
    *("detect_anomaly", "empty_cache"),
)

RunOnce = Callable[[int, TrialConfig, Overrides, float, float], TrialResult]


class OutOfBudget(Exception):
    """The budget has no room for this trial."""


class Interrupted(Exception):
    """The user has asked to stop."""


class FilesChange(Exception):
    """A trial has changed a file of the user's, or was about to."""


@dataclass
class TrialEntry:
    """One trial."""

    row: TrialRow
    attempt: TrialResult

    @property
    def log_cost(self) -> float:
        """Of the seconds a sample, by which trials are compared."""
        figures = self.attempt.measurement
        assert figures is not None and self.row.training_s is not None
        return math.log(self.row.training_s / (figures.samples or figures.batches))

    @property
    def failure(self) -> str:
        return f"{self.row.status}: {self.row.reason}"


class TrialHistory:
    """Every trial so far. The first one is the baseline's profile."""

    def __init__(
        self,
        run: RunOnce,
        left_s: Callable[[], float],
        stop: threading.Event,
        tell: Callable[[TrialRow], None],
    ) -> None:
        self._run, self._stop, self._tell, self.left_s = run, stop, tell, left_s
        self._most_measure_s = _MEASURED_OF_BUDGET * left_s()
        self._waiting: Changes | None = None  # what the process that stayed was started with
        self._takes_turns, self.drifts = True, False
        self.entries: list[TrialEntry] = []

    @property
    def baseline(self) -> Measurement:
        assert self.entries[0].attempt.measurement is not None
        return self.entries[0].attempt.measurement

    def _fixed(self, changes: Changes) -> Changes:
        compiled = changes.get("compile") or self.baseline.workload.settings.get("compile")
        switched = _SWITCHED if compiled else _SWITCHED + _SWITCHED_IF_EAGER
        return {name: value for name, value in changes.items() if name not in switched}

    def can_switch(self, first: Changes, second: Changes) -> bool:
        return self._takes_turns and self._fixed(first) == self._fixed(second)

    def turn(self, changes: Changes, purpose: Purpose, kept_s: float = 0.0) -> TrialEntry:
        """Gives a fresh trial in its place where the change fails, or the script takes no turn."""
        if self._waiting is None or not self.can_switch(self._waiting, changes):
            entry = self.run(changes, purpose, kept_s + self.expected_s(changes, in_turn=True))
            if self._waiting is None:
                return entry
        entry = self.run(changes, purpose, kept_s, in_turn=True)
        if entry.attempt.measurement or entry.row.status == "too slow":
            return entry
        # A loop that has run out of steps after some turns is worth starting again.
        served = entry.row.status == "ended" and all(e.row.in_turn for e in self.entries[-3:])
        entry = self.run(changes, purpose, kept_s)
        self._takes_turns &= served or entry.attempt.measurement is None
        return entry

    def run(
        self,
        changes: Changes,
        purpose: Purpose,
        kept_s: float = 0.0,
        draws: int = 0,
        outside: tuple[Overrides, Changes] | None = None,
        in_turn: bool = False,
    ) -> TrialEntry:
        """Leaves `kept_s` of the budget. `outside` has overrides, and the changes they omit."""
        if self._stop.is_set():
            raise Interrupted
        overrides, inside = outside or (Overrides(), changes)
        config = TrialConfig(changes=inside, profile=not self.entries, draws=draws, in_turn=in_turn)
        config.most_measure_s, config.checks_data = self._most_measure_s, purpose == "data"
        config.stays = self._takes_turns and purpose not in _CONFIRMING
        left_s, limit_s = self.left_s(), math.inf
        if self.entries:
            if self.expected_s(changes, in_turn) > left_s - kept_s:
                raise OutOfBudget
            limit_s = self._limit_s(changes, in_turn) + 10 * config.checks_data
            facts = self.baseline.workload
            config.accumulation = facts.accumulation
            if facts.epoch_is_known and "batch_size" not in changes:
                config.epoch_batches = facts.epoch_batches
        number, started_at = len(self.entries) + 1, time.time()
        attempt = self._run(number, config, overrides, limit_s, left_s)
        row = TrialRow(
            number=number,
            purpose=purpose,
            changes=dict(changes),
            status=attempt.status,
            in_turn=in_turn,
            reason=attempt.reason,
            started_at=started_at,
            wall_s=attempt.wall_s,
        )
        figures = attempt.measurement
        self._waiting = changes if figures and figures.stays else None
        self._takes_turns &= figures is None or figures.stays or not config.stays
        self.entries.append(entry := TrialEntry(row, attempt))
        self._project_all()
        self._compare_all()
        self._look_for_drift()
        self._tell(row)
        if attempt.status == "changes files":
            raise FilesChange
        if attempt.status == "cut short" and self._stop.is_set():
            raise Interrupted
        if attempt.status == "cut short" and number > 1:
            raise OutOfBudget
        return entry

    def measured(self, changes: Changes) -> list[TrialEntry]:
        return [e for e in self.entries if e.row.changes == changes and e.row.training_s]

    def timed(self, changes: Changes, in_turn: bool) -> list[TrialEntry]:
        """Those of them that the search judges by."""
        entries = [each for each in self.measured(changes) if each.row.in_turn == in_turn]
        return [each for each in entries if each.row.purpose not in _NOT_TIMED + _CONFIRMING]

    def baselines(self, in_turn: bool = False) -> list[TrialEntry]:
        """The unchanged script's trials, without the profile's once there is another."""
        entries = [each for each in self.measured({}) if each.row.in_turn == in_turn]
        return [each for each in entries if each.row.purpose != "profile"] or entries

    def variance(self, in_turn: bool) -> PooledVariance:
        variants = {frozenset(e.row.changes.items()): e.row.changes for e in self.entries}
        # A compiled model's first trial fills the compiler's cache.
        return PooledVariance.within(
            [each.log_cost for each in self.timed(changes, in_turn)][bool(changes.get("compile")) :]
            for changes in variants.values()
        )

    def expected_s(self, changes: Changes, in_turn: bool = False) -> float:
        for each in (changes, {}):
            times = [e.row.wall_s for e in self.measured(each) if e.row.in_turn == in_turn]
            if times:
                return median(times) if in_turn else times[-1]
        return min(_FIRST_TURN_S + 12 * self.baseline.step_s, self.entries[0].row.wall_s)

    def _limit_s(self, changes: Changes, in_turn: bool) -> float:
        if changes.get("compile"):  # compiling is silent, and may take any time
            return math.inf
        settings = self.baseline.workload.settings
        growth = int(changes.get("batch_size", 0)) / int(settings.get("batch_size") or 1)
        wanted = settings | changes
        steps = _STEPS_A_WORKER + 2 * int(wanted.get("prefetch_factor") or 2)  # two epochs drain
        steps_s = steps * int(wanted.get("num_workers") or 0) * self.baseline.step_s
        usual = self.baselines(in_turn) or self.measured({})
        usual_s = max(each.row.wall_s for each in (usual if in_turn else self.measured({})))
        return max(_LEAST_LIMIT_S, (_TOO_SLOW + growth) * (usual_s + steps_s))

    def pause_s(self) -> float:
        """What a step spends on average in a loop's rare, long ones. Fresh trials end too soon."""
        long = [e for e in self.entries if e.row.in_turn or e.row.purpose == "profile"]
        seen = [each.attempt.measurement for each in long if each.attempt.measurement]
        return sum(each.paused_s for each in seen) / max(1, sum(each.steps for each in seen))

    def _project_all(self) -> None:
        pause_s = self.pause_s()
        for row, figures in ((each.row, each.attempt.measurement) for each in self.entries):
            if figures and row.purpose != "data":
                row.training_s = figures.training_s + pause_s * figures.batches
                row.step_ms = 1000 * (figures.step_s + pause_s)
                row.samples_per_s = figures.samples and figures.samples / row.training_s

    def _look_for_drift(self) -> None:
        """A process that gets faster as it runs, as when a cache fills, compares nothing fairly."""
        first = [e for e in self.measured({}) if e.row.in_turn or e.row.purpose == "profile"]
        steps = [each.attempt.measurement.step_s for each in first[:3] if each.attempt.measurement]
        if len(steps) == 3 and min(steps[0] / steps[1], steps[1] / steps[2]) > _DRIFT:
            self.drifts, self._takes_turns = True, False

    def _compare_all(self) -> None:
        for in_turn in (False, True):
            usual = [each.log_cost for each in self.baselines(in_turn)]
            for entry in self.entries if usual else ():
                if entry.row.training_s and entry.row.in_turn == in_turn:
                    entry.row.speedup = math.exp(fmean(usual) - entry.log_cost)
