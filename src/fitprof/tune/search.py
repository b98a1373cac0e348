"""Finds the best changes: each proposal is timed against the best so far, and kept if faster."""

import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from fitprof.record.tuning import Changes, Loser, spelled
from fitprof.tune.checks import Checks, TrialFailed
from fitprof.tune.history import OutOfBudget, TrialHistory
from fitprof.tune.proposals import BestSoFar, combined, proposals
from fitprof.tune.race import Outcome, Race
from fitprof.tune.statistics import LEAST_GAIN

_ROUNDS, _PART_ROUNDS, _MOST_ROUNDS = 3, 5, 12
_KEPT_PAIRS, _LEAST_PAIRS = 3, 2
_SHARE_CORES = ("num_workers", "threads")
_TAKE_MEMORY = ("batch_size", "checkpointing")  # to run out of it is their answer


@dataclass
class Rejected:
    """A change that was not kept, and its race."""

    loser: Loser
    outcome: Outcome


class Search:
    """The search's state. What it has learned stays valid wherever it is interrupted."""

    def __init__(
        self, history: TrialHistory, findings: Mapping[str, float], allowed: Collection[str]
    ) -> None:
        self._history, self._findings, self._allowed = history, findings, allowed
        self._workload = history.baseline.workload
        self._tried: list[Changes] = [self._cores({})]
        self._won: dict[str, Outcome] = {}  # by the two sides of the race
        self.checks = Checks(history, self._kept_s)
        self.best: Changes = {}
        self._earned: tuple[Changes, dict[str, float]] | None = None  # an earlier best, with gains
        self.rejected: list[Rejected] = []
        self.gains: dict[str, float] = {}  # of the best over the best without each change

    def run(self) -> None:
        with suppress(OutOfBudget):
            self._try_proposals()
            # The time that is left goes to the races that their scatter left open.
            for each in sorted(self.rejected, key=lambda each: -(each.outcome.gain or 0.0)):
                if self._is_worth_more_trials(each):
                    self._try(each.loser.changes, _MOST_ROUNDS if self.best else math.inf)
                    self._try_proposals()
        with suppress(OutOfBudget):
            self._settle()
        if not self.is_earned and self._earned:  # the budget ended amid a later winner's parts
            self.best, self.gains = self._earned

    def _try_proposals(self) -> None:
        while waiting := self.waiting():
            self._try(waiting[0], _ROUNDS)

    def _settle(self) -> None:
        """Tests the best's parts once more. Without a dropped one, there may be more to try."""
        led = self.best
        self._ablate(led, anew=True)
        if (kept := self.best) != led:
            self._try_proposals()
            if self.best != kept:
                self._settle()

    def _is_worth_more_trials(self, each: Rejected) -> bool:
        is_open = not (each.loser.decided or each.outcome.failure)
        promising = not self.best or (each.outcome.gain or 0.0) >= LEAST_GAIN
        return is_open and promising and each.loser.on_top_of == self.best

    def waiting(self) -> list[Changes]:
        """What is yet to be tried on top of the best."""
        timed = self._history.measured(self.best)
        latest = timed[-1].attempt.measurement if timed else None
        so_far = BestSoFar(
            self._workload, self._findings, self.best, latest or self._history.baseline
        )
        so_far.repeats_data = bool(self.checks.remedies)
        found: dict[str, Changes] = {}
        for change in proposals(so_far, self._allowed):
            change = {name: v for name, v in change.items() if v != so_far.value(name)}
            identity = self._identity(self.best, change)
            if self._with(change) != self.best and identity not in self._tried:
                found.setdefault(spelled(identity), change)
        return list(found.values())

    def _with(self, change: Changes) -> Changes:
        return combined(self._workload, self.best | change)

    def _identity(self, best: Changes, change: Changes) -> Changes:
        """Workers and threads share the cores, so each pair of them is a thing of its own."""
        if not change.keys() & _SHARE_CORES:
            return change
        # Where persistent workers are what spoils the data, the same ones may do without it.
        again = self.checks.remedies and "persistent_workers" not in change
        return self._cores(best | change) | ({"persistent_workers": False} if again else {})

    def _cores(self, changes: Changes) -> Changes:
        return {name: (self._workload.settings | changes).get(name) or 0 for name in _SHARE_CORES}

    def _kept_s(self, pairs: int = _KEPT_PAIRS) -> float:
        """For the confirmation, once there is a winner, and if the budget has room for one."""
        history = self._history
        pair_s = history.expected_s({}) + history.expected_s(self.best)
        return pairs * pair_s if self.best and history.left_s() >= _LEAST_PAIRS * pair_s else 0.0

    def _try(self, change: Changes, rounds: float) -> None:
        candidate, best = self._with(change), self.best
        identity = self._identity(best, change)
        outcome = Race(self._history, candidate, best).run("search", rounds, self._kept_s())
        if outcome.out_of_budget and (outcome.gain is None or rounds > _ROUNDS):
            raise OutOfBudget
        if outcome.wins_narrowly and not best and self._history.can_switch(candidate, best):
            # A false lead would spend the budget on its confirmation.
            again = Race(self._history, candidate, best, anew=True)
            second = again.run("search", max(rounds, _PART_ROUNDS), self._kept_s())
            outcome = outcome if second.out_of_budget else second
        objection = self._objection(candidate, change, outcome) if outcome.wins else None
        self.rejected = [
            each
            for each in self.rejected
            if (each.loser.changes, each.loser.on_top_of) != (change, best)
        ]
        self._tried += [identity, self._identity(best, change)]
        if outcome.wins and objection is None:
            self._earned = (best, dict(self.gains)) if best else None
            self.best, self._won[_sides(candidate, best)] = candidate, outcome
            self._credit(change, outcome.gain or 0.0)
        else:
            self._reject(change, best, outcome, objection)
        if outcome.out_of_budget:
            raise OutOfBudget

    def _credit(self, change: Changes, gain: float) -> None:
        """A better value of one change adds to its gain. Several must each earn their place."""
        [name, *others] = change
        if not others and name in self.gains and name in self.best:
            self.gains[name] += gain
            return
        for name in change:
            self.gains.pop(name, None)
        self._ablate(change)

    def _objection(self, candidate: Changes, change: Changes, outcome: Outcome) -> str | None:
        checks = self.checks
        try:
            return (
                checks.memory(candidate)
                or checks.losses(candidate, change)
                or checks.data(candidate)
            )
        except TrialFailed as failed:
            outcome.failure = failed.entry
            return None

    def _reject(
        self, change: Changes, rival: Changes, outcome: Outcome, objection: str | None = None
    ) -> None:
        gain, failure = outcome.gain, outcome.failure
        if objection:
            reason, decided = objection, True
        elif failure:
            too_large = failure.row.status == "out of memory" and change.keys() & _TAKE_MEMORY
            theirs = failure.row.changes == rival
            reason = f"its rival {failure.failure}" if theirs else failure.failure
            decided = not theirs and bool(too_large or failure.row.status == "too slow")
        elif outcome.loses:
            reason, decided = "slower" if outcome.interval[1] < 1 else "no clear gain", True
        else:
            reason, decided = "undecided: {:.2f}× to {:.2f}×".format(*outcome.interval), False
        speedup = None if gain is None or failure else math.exp(gain)
        loser = Loser(changes=change, on_top_of=rival, speedup=speedup, reason=reason)
        loser.decided = decided
        self.rejected.append(Rejected(loser, outcome))

    def _without(self, names: Collection[str]) -> Changes:
        return combined(self._workload, {k: v for k, v in self.best.items() if k not in names})

    def _ablate(self, names: Iterable[str], anew: bool = False) -> None:
        """Leaves out each of these changes in turn. One that is not clearly missed is dropped.

        In the end, a narrow win is repeated `anew`.
        """
        for name in reversed(list(names)):
            if name not in self.best:
                continue
            best, rest = self.best, self._without([name])
            outcome = self._won.get(_sides(best, rest))
            if outcome is None or (anew and rest and outcome.wins_narrowly):
                race = Race(self._history, best, rest, anew)
                # Until each change has earned its place, there is nothing to confirm.
                kept_s = self._kept_s(_LEAST_PAIRS) if anew or self._earned else 0.0
                outcome = race.run("part", _PART_ROUNDS, kept_s)
            if outcome.wins:
                self.gains[name], self._won[_sides(best, rest)] = outcome.gain or 0.0, outcome
            elif outcome.out_of_budget:
                raise OutOfBudget
            elif not rest or not self._can_stand(rest, outcome):  # the confirmation judges the last
                self.gains[name] = max(0.0, outcome.gain or 0.0)
            else:
                self._reject({k: v for k, v in best.items() if k not in rest}, rest, outcome)
                self.best = rest
                self.gains = {key: gain for key, gain in self.gains.items() if key in rest}

    def _can_stand(self, rest: Changes, outcome: Outcome) -> bool:
        """A change is also needed if the others crash, or repeat data, without it."""
        if outcome.failure and outcome.failure.row.changes == rest:
            return False
        with suppress(TrialFailed):
            return self.checks.data(rest) is None
        return False

    @property
    def is_earned(self) -> bool:
        """Whether each of the best changes is missed when it is left out."""
        return len(self.best) == 1 or self.best.keys() <= self.gains.keys()


def _sides(candidate: Changes, rival: Changes) -> str:
    return repr([sorted(candidate.items()), sorted(rival.items())])
