"""Puts what the search and its confirmation found into the result."""

import math
import shlex
from statistics import geometric_mean

from fitprof.record.tuning import Changes, Loser, Tuning, Winner
from fitprof.tune import edits, losses
from fitprof.tune.confirmation import Confirmation
from fitprof.tune.history import TrialHistory
from fitprof.tune.search import Search

_WARNINGS = {
    ("num_workers",): "Workers have random generators of their own, so another number of them "
    "changes the random draws of augmentation. The recipe stays the same, but a seeded run does "
    "not repeat bit for bit.",
    ("persistent_workers",): "Persistent workers keep their own copy of the dataset. If the script "
    "changes the dataset between epochs, they do not see it.",
    losses.ROUNDING: "The first losses were checked against the baseline's. Rounding differs, so "
    "a long run does not repeat bit for bit.",
    ("batch_size",): "A larger batch changes the optimisation: an epoch has fewer updates, and "
    "the learning rate may need tuning. The speed-up is in samples a second, not in the time to "
    "reach an accuracy.",
}


def conclude(
    tuning: Tuning, history: TrialHistory, search: Search, confirmation: Confirmation | None
) -> None:
    baseline = history.baseline
    tuning.length, tuning.lead, tuning.losers = baseline.length, search.best, list(search.losers)
    tuning.baseline_s = geometric_mean(each.row.training_s or 0 for each in history.baselines())
    tuning.untried, tuning.notes = search.waiting(), list(baseline.notes)
    _compiling(tuning, history)
    result = confirmation.result() if confirmation else None
    if confirmation and confirmation.failure:
        row = confirmation.failure.row
        _lost(tuning, None, f"{row.status} when it was measured again: {row.reason}")
    elif confirmation and result:
        tuning.pairs = len(confirmation.pairs)
        speedup, low, high = map(math.exp, result)
        if result.wins:
            tuning.speedup, tuning.interval = speedup, (low, high)
            _won(tuning, history, search, confirmation)
        elif not tuning.interrupted:
            pairs = f"{tuning.pairs} fresh pairs gave {low:.2f}× to {high:.2f}×"
            _lost(tuning, speedup, f"not confirmed: {pairs}")
    elif not search.best and not tuning.interrupted and (search.losers or not tuning.untried):
        _no_gain(tuning)
    kept = tuning.lead if tuning.status != "no gain" else {}
    tuning.warnings = [text for names, text in _WARNINGS.items() if kept.keys() & names]
    tuning.notes += [text for change, text in search.caveats if change.items() <= kept.items()]
    if tuning.status == "unconfirmed":
        tuning.winners = _winners(history, search, tuning.lead)


def _no_gain(tuning: Tuning) -> None:
    tuning.status, tuning.speedup, tuning.interval = "no gain", 1.0, (1.0, 1.0)


def _lost(tuning: Tuning, speedup: float | None, reason: str) -> None:
    tuning.losers.append(Loser(changes=tuning.lead, on_top_of={}, speedup=speedup, reason=reason))
    _no_gain(tuning)


def _won(tuning: Tuning, history: TrialHistory, search: Search, confirmation: Confirmation) -> None:
    tuning.status, tuning.changes = "faster", search.best
    tuning.baseline_s, tuning.tuned_s = (
        geometric_mean(each.row.training_s or 0 for each in side)
        for side in zip(*confirmation.pairs)
    )
    tuning.winners = _winners(history, search, search.best)
    if len(tuning.winners) == 1:
        tuning.winners[0].speedup, tuning.winners[0].share = tuning.speedup, 1.0
    for winner in tuning.winners:
        winner.override = " ".join(confirmation.overrides.get(winner.name, [])) or None
        if winner.name in confirmation.implied:
            winner.edit = None
    if confirmation.overrides:
        arguments, variables = edits.on_command_line(confirmation.overrides)
        words = [*map("=".join, variables), tuning.command, *map(shlex.quote, arguments)]
        tuning.tuned_command = " ".join(words)


def _winners(history: TrialHistory, search: Search, changes: Changes) -> list[Winner]:
    workload = history.baseline.workload
    gains = {name: search.gains[name] for name in changes if name in search.gains}
    whole = sum(max(gain, 0.0) for gain in gains.values()) if len(gains) == len(changes) else 0.0
    return [
        Winner(
            name=name,
            before=workload.settings.get(name),
            after=value,
            edit=edits.edit(workload, name, value),
            speedup=math.exp(gains[name]) if name in gains else None,
            share=max(gains[name], 0.0) / whole if whole else None,
        )
        for name, value in changes.items()
    ]


def _compiling(tuning: Tuning, history: TrialHistory) -> None:
    """From the first compiled trial: the later ones find the compiler's cache filled."""
    first = next((each for each in history.entries if each.row.changes.get("compile")), None)
    if first is None or (compiled := first.attempt.measurement) is None:
        return
    rest = {name: value for name, value in first.row.changes.items() if name != "compile"}
    eager = [each.attempt.measurement for each in history.timed(rest) if each.attempt.measurement]
    steps = [e.row.step_ms / 1000 for e in history.measured(first.row.changes) if e.row.step_ms]
    saved_s = geometric_mean(each.step_s for each in eager) - geometric_mean(steps)
    paid_s = max(0.0, compiled.first_s - eager[-1].first_s)
    text = f"torch.compile took {paid_s:,.1f} s at first, and "
    if saved_s > 0:
        tuning.compile_break_even_steps = steps_needed = math.ceil(paid_s / saved_s)
        text += f"breaks even after {steps_needed:,} steps. The fit has {compiled.batches:,.0f}."
    else:
        text += "never breaks even, since its steps are no faster."
    tuning.notes.append(text)
