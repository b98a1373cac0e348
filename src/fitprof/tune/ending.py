"""For a tuning without a confirmed gain: whether there is none, or tune cannot tell."""

import math
from typing import NamedTuple

from fitprof.analysis.units import plural
from fitprof.record.tuning import spelled
from fitprof.tune.confirmation import Confirmation
from fitprof.tune.history import TrialHistory
from fitprof.tune.search import Search

_PAIRS = 4
_TRIALS_A_CHANGE = 4
_MARGIN = 1.25


class OpenQuestion(NamedTuple):
    """Why tune cannot tell, and the further time that would probably settle it."""

    reason: str
    needed_s: float


def open_questions(
    history: TrialHistory, search: Search, confirmation: Confirmation | None
) -> list[OpenQuestion]:
    """The weightiest first. Only without any is there no gain."""
    if search.best and (found := _of_the_lead(history, search, confirmation)):
        return found
    found = []
    for each in sorted(search.rejected, key=lambda each: each.outcome.failure is None):
        if not each.loser.decided:
            change, failure = spelled(each.loser.changes), each.outcome.failure
            low, high = each.outcome.interval
            reason = f"With {change}, trials scatter from {low:.2f}× to {high:.2f}×."
            if failure:
                failed = spelled(failure.row.changes)
                reason = f"A trial of {failed} gave no figures ({failure.failure})."
            found.append(OpenQuestion(reason, each.outcome.needed_s()))
    if untried := search.waiting():
        trials_s = sum(history.expected_s({}, history.can_switch({}, each)) for each in untried)
        reason = f"The budget ran out with {plural(len(untried), 'change')} still to try."
        found.append(OpenQuestion(reason, _TRIALS_A_CHANGE * trials_s))
    if found:  # a winner among them would still have to be confirmed
        found[0] = found[0]._replace(
            needed_s=found[0].needed_s + 2 * _PAIRS * history.expected_s({})
        )
    return found


def _of_the_lead(
    history: TrialHistory, search: Search, confirmation: Confirmation | None
) -> list[OpenQuestion]:
    lead, pair_s = spelled(search.best), history.expected_s({}) + history.expected_s(search.best)
    result = confirmation.result() if confirmation else None
    if confirmation and (failure := confirmation.failure):
        reason = (
            f"{lead} led the search, but a fresh trial of {spelled(failure.row.changes)} gave no "
            f"figures ({failure.failure})."
        )
        return [OpenQuestion(reason, _PAIRS * pair_s)]
    if confirmation is None or result is None:
        reason = f"{lead} led the search, and too little time was left to confirm it."
        return [OpenQuestion(reason, _PAIRS * pair_s)]
    if result.rules_out_a_gain and not result.wins:
        return []
    pairs, (speedup, low, high) = len(confirmation.pairs), map(math.exp, result)
    reason = f"With {lead}, {pairs} fresh pairs of trials gave {speedup:.2f}×"
    reason += f" ({low:.2f}× to {high:.2f}×)"
    if result.wins:
        trial_s = history.expected_s({}, history.can_switch({}, search.best))
        reason += ", but too little time was left to test each change alone."
        return [OpenQuestion(reason, _TRIALS_A_CHANGE * len(search.best) * trial_s)]
    more = max(1, confirmation.needed_pairs() - pairs)
    return [OpenQuestion(f"{reason}, which leaves it open.", more * pair_s)]


def needed_budget_s(history: TrialHistory, questions: list[OpenQuestion], budget_s: float) -> float:
    """In whole minutes. A new tuning repeats this one's trials."""
    rows = [each.row for each in history.entries]
    needed_s = sum(row.wall_s for row in rows) + sum(each.needed_s for each in questions)
    return 60.0 * math.ceil(max(_MARGIN * needed_s, _MARGIN * budget_s) / 60)
