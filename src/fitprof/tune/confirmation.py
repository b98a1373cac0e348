"""Measures the search's winner against the baseline again, in new pairs of trials."""

from contextlib import suppress

from fitprof.record.tuning import Changes
from fitprof.tune import edits
from fitprof.tune.history import OutOfBudget, TrialEntry, TrialHistory
from fitprof.tune.statistics import GainInterval, confirmed

_PAIRS = 4
_MOST_PAIRS = 100
_MOST_FAILURES = 2  # of the baseline
_SETTINGS_OF_THE_LOADER = ("persistent_workers", "prefetch_factor", "pin_memory")


class Confirmation:
    """The pairs so far. The winner runs with the overrides that the user will be given."""

    def __init__(self, history: TrialHistory, changes: Changes) -> None:
        self._history, self._changes = history, changes
        self.overrides = edits.overrides(history.baseline.workload, changes)
        self.implied: list[str] = []  # the changes that the script makes once it has those
        self.pairs: list[tuple[TrialEntry, TrialEntry]] = []  # the baseline and the winner
        self.failure: TrialEntry | None = None
        self._verified = not self.overrides

    def run(self) -> None:
        """The number of pairs is raised once at most: repeated testing gives false positives."""
        with suppress(OutOfBudget):
            self._run_pairs(_PAIRS)
            if (result := self.result()) and not (result.wins or result.rules_out_a_gain):
                self._run_pairs(max(2 * _PAIRS, self.needed_pairs()))

    def needed_pairs(self) -> int:
        result = self.result()
        return min(_MOST_PAIRS, result.needed_pairs(len(self.pairs))) if result else _PAIRS

    def result(self) -> GainInterval | None:
        gains = [baseline.log_cost - winner.log_cost for baseline, winner in self.pairs]
        return confirmed(gains, self._history.variance(False)) if len(gains) > 1 else None

    def _run_pairs(self, count: int) -> None:
        history, failures = self._history, 0
        while len(self.pairs) < count and not self.failure:
            if history.expected_s({}) + history.expected_s(self._changes) > history.left_s():
                raise OutOfBudget
            if len(self.pairs) % 2:  # taking turns to go first cancels a drift
                baseline, winner = history.run({}, "confirm"), self._run_winner()
            else:
                winner, baseline = self._run_winner(), history.run({}, "confirm")
            if winner.attempt.measurement is None:
                self.failure = winner
            elif baseline.attempt.measurement is None:
                failures += 1
                self.failure = baseline if failures >= _MOST_FAILURES else None
            else:
                self.pairs.append((baseline, winner))

    def _run_winner(self) -> TrialEntry:
        inside = {k: v for k, v in self._changes.items() if k not in self.overrides}
        outside = edits.on_command_line(self.overrides), inside
        entry = self._history.run(self._changes, "confirm", outside=outside)
        if self._verified:
            return entry
        found = entry.attempt.measurement.workload.settings if entry.attempt.measurement else {}
        held = [name for name, value in self._changes.items() if found.get(name) == value]
        if self.overrides.keys() <= set(held):
            self._verified = True
            self.implied = [
                name for name in inside if name in held and name in _SETTINGS_OF_THE_LOADER
            ]
            return entry
        entry.row.purpose, entry.row.changes = (
            "overrides",
            {k: self._changes[k] for k in [*inside, *held]},
        )
        self.overrides = {name: words for name, words in self.overrides.items() if name in held}
        self._verified = not self.overrides
        return self._run_winner()
