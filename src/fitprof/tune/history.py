"""The trials of one tuning: runs them within the budget, and keeps their results."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from fitprof.record.tuning import Changes, Purpose, TrialRow
from fitprof.tune.protocol import Measurement, TrialConfig
from fitprof.tune.runner import Overrides, TrialResult
from fitprof.tune.statistics import PooledVariance

_TOO_SLOW = 3  # times the baseline's trial
_LEAST_LIMIT_S = 20.0
_MEASURED_OF_BUDGET = 1 / 60
_CONFIRMING = ("confirm", "overrides")
_STEPS_A_WORKER = 6  # what the stopwatch's marks ask for, at most

RunOnce = Callable[[int, TrialConfig, Overrides, float, float], TrialResult]


class OutOfBudget(Exception):
    """The budget has no room for this trial."""


class Interrupted(Exception):
    """The user has asked to stop."""


@dataclass
class TrialEntry:
    """One trial."""

    row: TrialRow
    attempt: TrialResult

    @property
    def log_cost(self) -> float:
        assert self.attempt.measurement is not None
        return math.log(self.attempt.measurement.cost)


class TrialHistory:
    """Every trial so far. The first one is the baseline's profile."""

    def __init__(
        self,
        run: RunOnce,
        left_s: Callable[[], float],
        stop: threading.Event,
        seeded: bool,
        tell: Callable[[TrialRow], None],
    ) -> None:
        self._run, self._stop, self._seeded, self._tell = run, stop, seeded, tell
        self.left_s = left_s
        self._most_measure_s = _MEASURED_OF_BUDGET * left_s()
        self.entries: list[TrialEntry] = []

    @property
    def baseline(self) -> Measurement:
        assert self.entries[0].attempt.measurement is not None
        return self.entries[0].attempt.measurement

    def run(
        self,
        changes: Changes,
        purpose: Purpose,
        kept_s: float = 0.0,
        draws: int = 0,
        outside: tuple[Overrides, Changes] | None = None,
    ) -> TrialEntry:
        """Leaves `kept_s` of the budget. `outside` has overrides, and the changes they omit."""
        if self._stop.is_set():
            raise Interrupted
        overrides, inside = outside or (Overrides(), changes)
        config = TrialConfig(
            changes=inside, profile=not self.entries, draws=draws if self._seeded else None
        )
        config.most_measure_s = self._most_measure_s
        left_s, limit_s = self.left_s() - kept_s, math.inf
        if self.entries:
            if self.expected_s(changes) > left_s:
                raise OutOfBudget
            limit_s = self._limit_s(changes)
        number, started_at = len(self.entries) + 1, time.time()
        attempt = self._run(number, config, overrides, limit_s, left_s)
        row = TrialRow(
            number=number,
            purpose=purpose,
            changes=dict(changes),
            status=attempt.status,
            reason=attempt.reason,
            started_at=started_at,
            wall_s=attempt.wall_s,
        )
        if figures := attempt.measurement:
            row.training_s, row.step_ms = figures.training_s, 1000 * figures.step_s
            row.samples_per_s = figures.samples and 1 / figures.cost
        self.entries.append(entry := TrialEntry(row, attempt))
        self._compare_all()
        self._tell(row)
        if attempt.status == "cut short" and self._stop.is_set():
            raise Interrupted
        if attempt.status == "cut short" and number > 1:
            raise OutOfBudget
        return entry

    def searched(self, changes: Changes) -> list[TrialEntry]:
        """The trials of these changes that have figures, apart from the confirmation."""
        return [each for each in self.measured(changes) if each.row.purpose not in _CONFIRMING]

    def measured(self, changes: Changes) -> list[TrialEntry]:
        return [e for e in self.entries if e.row.changes == changes and e.attempt.measurement]

    def timed(self, changes: Changes) -> list[TrialEntry]:
        """Those of them to judge by. The profile's has cold caches and the profiler's own cost."""
        entries = self.searched(changes)
        return [each for each in entries if each.row.purpose != "profile"] or entries

    def baselines(self) -> list[TrialEntry]:
        """The unchanged script's trials, without the profile's once there is another."""
        entries = self.measured({})
        return entries[1:] or entries

    def gain(self, changes: Changes, over: Changes) -> float:
        first, second = ([e.log_cost for e in self.timed(each)] for each in (over, changes))
        return fmean(first) - fmean(second)

    def variance(self) -> PooledVariance:
        variants = {frozenset(e.row.changes.items()): e.row.changes for e in self.entries}
        # A compiled model's first trial fills the compiler's cache.
        return PooledVariance.within(
            [each.log_cost for each in self.timed(changes)][bool(changes.get("compile")) :]
            for changes in variants.values()
        )

    def expected_s(self, changes: Changes) -> float:
        return (self.measured(changes) or self.measured({}))[-1].row.wall_s

    def _limit_s(self, changes: Changes) -> float:
        if changes.get("compile"):  # compiling is silent, and may take any time
            return math.inf
        settings = self.baseline.workload.settings
        growth = int(changes.get("batch_size", 0)) / int(settings.get("batch_size") or 1)
        steps_s = _STEPS_A_WORKER * int(changes.get("num_workers", 0)) * self.baseline.step_s
        usual_s = max(each.row.wall_s for each in self.measured({})) + steps_s
        return max(_LEAST_LIMIT_S, (_TOO_SLOW + growth) * usual_s)

    def _compare_all(self) -> None:
        warm = [each.log_cost for each in self.baselines()]
        for entry in self.entries:
            if entry.attempt.measurement:
                entry.row.speedup = math.exp(fmean(warm) - entry.log_cost)
