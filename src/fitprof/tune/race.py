"""Times two settings against each other, in turns, until one is clearly ahead or they are level."""

import math
from dataclasses import dataclass
from statistics import fmean

from fitprof.record.tuning import Changes, Purpose
from fitprof.tune.history import OutOfBudget, TrialEntry, TrialHistory
from fitprof.tune.statistics import LEAST_GAIN, NOTABLE_GAIN, PooledVariance

_STRAY = 1.5  # a single trial may be one, so it has to be this much further off
_STALE_AFTER = {True: 8, False: 4}  # turns, or fresh trials: the machine may change its pace
_LEAST_FREEDOM = 2
_MOST_FAILURES = 2  # of the rival, which has run before


@dataclass
class Outcome:
    """The candidate's gain over its rival."""

    gain: float | None = None
    reach: float = math.inf  # of its 95% interval, to each side
    trials: int = 0  # of the side with fewer
    trial_s: float = 0.0
    failure: TrialEntry | None = None
    out_of_budget: bool = False

    @property
    def wins(self) -> bool:
        least = max(LEAST_GAIN, self.reach)
        return self.gain is not None and not self.failure and self.gain >= least

    @property
    def wins_narrowly(self) -> bool:
        """Among many races, some are won so by luck."""
        return self.wins and (self.gain or 0.0) < 2 * self.reach

    @property
    def loses(self) -> bool:
        """No notable gain is left within its scatter."""
        return self.gain is not None and self.gain + self.reach < NOTABLE_GAIN

    @property
    def interval(self) -> tuple[float, float]:
        gain = self.gain or 0.0
        return math.exp(gain - self.reach), math.exp(gain + self.reach)

    def needed_s(self) -> float:
        """For as many trials as would tell a gain like this one from none."""
        if self.gain is None:
            return 6 * self.trial_s
        room = max(self.gain, NOTABLE_GAIN - self.gain)
        return 2 * self.trial_s * self.trials * max(2.0, (self.reach / room) ** 2)


class Race:
    """One candidate and its rival. Unless it is `anew`, their latest trials count too."""

    def __init__(
        self, history: TrialHistory, candidate: Changes, rival: Changes, anew: bool = False
    ) -> None:
        self._history, self._sides, self._anew = history, (candidate, rival), anew
        self._since = len(history.entries)

    def run(self, purpose: Purpose, rounds: float, kept_s: float) -> Outcome:
        """Leaves `kept_s` of the budget."""
        history, failures = self._history, 0
        while True:
            in_turn = history.can_switch(*self._sides)
            ours, theirs = self._recent(in_turn)
            outcome = self._outcome(ours, theirs, in_turn)
            hopeless = outcome.loses and (outcome.gain or 0.0) < LEAST_GAIN
            # Turns are cheap, so none decides before the machine's noise has shown.
            informed = not in_turn or history.variance(in_turn).freedom >= _LEAST_FREEDOM
            if (informed and (outcome.wins or hopeless)) or outcome.trials >= rounds:
                return outcome
            rivals_turn = len(theirs) < len(ours)
            run = history.turn if in_turn else history.run
            try:
                entry = run(self._sides[rivals_turn], purpose, kept_s)
            except OutOfBudget:
                outcome.out_of_budget = True
                return outcome
            failures += entry.attempt.measurement is None
            if entry.attempt.measurement is None and (
                not rivals_turn or failures >= _MOST_FAILURES
            ):
                outcome.failure = entry
                return outcome

    def _recent(self, in_turn: bool) -> tuple[list[TrialEntry], list[TrialEntry]]:
        first = self._since - (0 if self._anew else _STALE_AFTER[in_turn])
        ours, theirs = (self._history.timed(side, in_turn) for side in self._sides)
        return [e for e in ours if e.row.number > first], [
            e for e in theirs if e.row.number > first
        ]

    def _outcome(self, ours: list[TrialEntry], theirs: list[TrialEntry], in_turn: bool) -> Outcome:
        trial_s = self._history.expected_s(self._sides[0], in_turn)
        if not (ours and theirs):
            return Outcome(trial_s=trial_s)
        costs = [[each.log_cost for each in side] for side in (ours, theirs)]
        pooled, trials = self._history.variance(in_turn), min(map(len, costs))
        reach = PooledVariance.within(costs).reach(pooled, len(ours), len(theirs))
        gain = fmean(costs[1]) - fmean(costs[0])
        return Outcome(gain, reach * (_STRAY if trials < 2 else 1), trials, trial_s)
