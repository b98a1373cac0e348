"""Finds the best changes: each proposal is timed against the best so far, and kept if faster."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress

from fitprof.analysis.units import share
from fitprof.record.tuning import Changes, Loser, Purpose, spelled
from fitprof.tune import losses
from fitprof.tune.history import OutOfBudget, TrialEntry, TrialHistory
from fitprof.tune.proposals import BestSoFar, combined, proposals
from fitprof.tune.statistics import LEAST_GAIN

_MOST_ROUNDS = 3
_STALE_AFTER = 3  # trials: the machine may have changed its pace since
_SURE = 2.0  # standard errors
_KEPT_PAIRS = 3
_SHARE_CORES = ("num_workers", "threads")


class Search:
    """The search's state. What it has learned stays valid wherever it is interrupted."""

    def __init__(
        self, history: TrialHistory, findings: Mapping[str, float], allowed: Collection[str]
    ) -> None:
        self._history, self._findings, self._allowed = history, findings, allowed
        self._workload = history.baseline.workload
        self._tried: list[Changes] = [self._cores({})]
        self.best: Changes = {}
        self.losers: list[Loser] = []
        self.gains: dict[str, float] = {}  # of the best over the best without each change
        self.caveats: list[tuple[Changes, str]] = []  # each holds while its change is kept

    def run(self) -> None:
        with suppress(OutOfBudget):
            while waiting := self.waiting():
                self._try(waiting[0])
        with suppress(OutOfBudget):
            self._ablate()

    def waiting(self) -> list[Changes]:
        """What is yet to be tried on top of the best."""
        latest = self._history.searched(self.best)[-1].attempt.measurement
        assert latest is not None
        so_far = BestSoFar(self._workload, self._findings, self.best, latest)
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
        return self._cores(best | change) if change.keys() & _SHARE_CORES else change

    def _cores(self, changes: Changes) -> Changes:
        return {name: (self._workload.settings | changes).get(name) or 0 for name in _SHARE_CORES}

    def _run(
        self, changes: Changes, purpose: Purpose = "search", draws: int = 0, leads: bool = False
    ) -> TrialEntry:
        """Leaves time for the confirmation, if there may be a winner and the budget allows."""
        pair_s = self._history.expected_s({}) + self._history.expected_s(self.best)
        keeps = (self.best or leads) and self._history.left_s() > 2 * pair_s
        return self._history.run(changes, purpose, _KEPT_PAIRS * pair_s if keeps else 0.0, draws)

    def _try(self, change: Changes) -> None:
        candidate, best = self._with(change), self.best
        try:
            reason = self._check(candidate, change) or self._race(candidate, best, "search")
        except OutOfBudget:
            if not self._history.searched(candidate) or change.keys() & losses.ROUNDING:
                raise
            reason = self._why_lost(candidate, best)
        self._tried.append(self._identity(best, change))
        if reason is None:
            self.best = candidate
        else:
            self._lose(change, candidate, best, reason)

    def _lose(self, change: Changes, candidate: Changes, rival: Changes, reason: str) -> None:
        timed = self._history.searched(candidate)
        speedup = math.exp(self._history.gain(candidate, rival)) if timed else None
        self.losers.append(Loser(changes=change, on_top_of=rival, speedup=speedup, reason=reason))

    def _check(self, candidate: Changes, change: Changes) -> str | None:
        entry = self._run(candidate)
        if entry.attempt.measurement is None:
            return _failure(entry)
        return self._moved_losses(entry, change) if change.keys() & losses.ROUNDING else None

    def _race(self, candidate: Changes, rival: Changes, purpose: Purpose) -> str | None:
        """Why the candidate loses, or None. The two take turns until one is clearly ahead."""
        history = self._history
        for turn in range(2 * _MOST_ROUNDS):
            ours, theirs = history.timed(candidate), history.timed(rival)
            lead = history.gain(candidate, rival) - LEAST_GAIN
            error = history.variance().error(len(ours), len(theirs))
            stale = len(history.entries) - theirs[-1].row.number > _STALE_AFTER
            # With cold caches, the first trial can be several times too slow: no lead is enough.
            cold = theirs[-1].row.purpose == "profile"
            margin = 2 if stale or cold else 1
            if (lead > margin * _SURE * error and not cold) or lead < -(margin - 0.5) * error:
                break
            if turn and min(len(ours), len(theirs)) >= _MOST_ROUNDS:
                break
            behind = margin > 1 or len(theirs) < len(ours)
            entry = self._run(rival if behind else candidate, purpose, leads=lead > 0)
            if entry.attempt.measurement is None and not behind:
                return _failure(entry)
        return self._why_lost(candidate, rival)

    def _why_lost(self, candidate: Changes, rival: Changes) -> str | None:
        gain = self._history.gain(candidate, rival)
        return None if gain >= LEAST_GAIN else "slower" if gain < -LEAST_GAIN else "no clear gain"

    def _moved_losses(self, entry: TrialEntry, change: Changes) -> str | None:
        """Compares the first losses under the same seeds. Returns why the change is rejected."""
        changes = entry.row.changes
        plain = {name: value for name, value in changes.items() if name not in losses.ROUNDING}
        # Of the rest, only these two change what the batches hold.
        alike = (
            each
            for each in self._history.entries
            if each.attempt.measurement
            and each.row.purpose != "losses"
            and not each.row.changes.keys() & losses.ROUNDING
            and all(each.row.changes.get(k) == plain.get(k) for k in ("num_workers", "batch_size"))
        )
        reference = self._losses(next(alike, None) or self._run(plain), changes)
        moved = losses.distance(reference, self._losses(entry, changes))
        if moved is None:
            return "it was not checked, since no loss went through Lightning's backward"
        if moved <= losses.tolerance(self._workload, changes):
            return None
        if math.isinf(moved):
            return "it makes a loss infinite or NaN"
        # Dropout draws differently once it is compiled, or laid out anew.
        redrawn = [e for e in self._history.searched(plain) if e.row.purpose == "losses"]
        other = redrawn[0] if redrawn else self._run(plain, "losses", draws=1)
        spread = losses.distance(reference, self._losses(other, changes)) or 0.0
        if moved > 2 * spread:
            return (
                f"it moves the first losses by {share(moved)}, which is more than rounding explains"
            )
        caveat = (
            f"With {spelled(change)}, the first losses move by {share(moved)}. Other random "
            f"draws alone move them by {share(spread)}, so a smaller error would go unnoticed."
        )
        self.caveats.append((change, caveat))
        return None

    def _losses(self, entry: TrialEntry, changes: Changes) -> losses.Losses:
        seen = entry.attempt.measurement.losses if entry.attempt.measurement else []
        return losses.compared(self._workload, changes, seen)

    def _ablate(self) -> None:
        """Leaves out each change in turn. One that is not missed is dropped."""
        for name in reversed(list(self.best)):
            if name not in self.best:
                continue
            best = self.best
            rest = combined(self._workload, {k: v for k, v in best.items() if k != name})
            if not self._history.searched(rest) and not self._run(rest, "part").attempt.measurement:
                continue
            self.gains[name] = self._history.gain(best, rest)
            if rest and (reason := self._race(best, rest, "part")):
                self._lose({k: v for k, v in best.items() if k not in rest}, best, rest, reason)
                self.best = rest
            self.gains[name] = self._history.gain(best, rest)


def _failure(entry: TrialEntry) -> str:
    return f"{entry.row.status}: {entry.row.reason}"
