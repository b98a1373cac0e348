"""Puts what the search and its confirmation found into the result."""

import math
import shlex
from statistics import geometric_mean

from fitprof.analysis.units import ms
from fitprof.record.tuning import Changes, Loser, Tuning, Winner, spelled
from fitprof.tune import edits, losses
from fitprof.tune.confirmation import Confirmation
from fitprof.tune.ending import needed_budget_s, open_questions
from fitprof.tune.history import TrialHistory
from fitprof.tune.search import Search

_WARNINGS = {
    ("num_workers",): "Workers have random generators of their own, so another number of them "
    "changes the random draws of augmentation. A seeded run does not repeat bit for bit.",
    ("persistent_workers",): "Persistent workers keep their own copy of the dataset. If the script "
    "changes the dataset in a later epoch, they do not see it.",
    ("checkpointing",): "Without checkpointing, a step takes more memory. The trials' batches fit, "
    "but much longer ones may not.",
    ("find_unused_parameters",): "No parameter went unused in the trials' steps. If one does in a "
    "later step, DDP raises an error.",
    ("broadcast_buffers",): "Each rank then keeps its own buffers, such as BatchNorm's statistics. "
    "The first losses were checked against the baseline's.",
    losses.ROUNDING: "The first losses were checked against the baseline's. Rounding differs, so "
    "a long run does not repeat bit for bit.",
    ("batch_size",): "A larger batch changes the optimisation: an epoch has fewer updates, and "
    "the learning rate may need tuning. The speed-up is in samples a second, not in the time to "
    "reach an accuracy.",
}
_PAUSES = (
    "A few steps were far longer than the rest, as when a loop validates or saves. Every trial's "
    "projection has their mean cost, {} a step."
)
_DRIFTS = (
    "The script got much faster while it ran, as when its dataset fills a cache. The figures are "
    "for its first steps, and workers do not share such a cache. Time a whole fit to be sure."
)


def conclude(
    tuning: Tuning, history: TrialHistory, search: Search, confirmation: Confirmation | None
) -> None:
    """A tuning that was stopped has its `reason` already."""
    baseline, checks = history.baseline, search.checks
    tuning.length, tuning.lead = baseline.length, search.best
    losers = (each.loser for each in search.rejected)  # one may have won on top of a later best
    tuning.losers = [each for each in losers if not each.changes.items() <= search.best.items()]
    usual = history.baselines()
    if usual[0].row.purpose == "profile":  # its caches were cold
        usual = usual if history.drifts else history.baselines(in_turn=True) or usual
    tuning.baseline_s = geometric_mean(each.row.training_s or 0 for each in usual)
    lost = [each.changes for each in tuning.losers]
    tuning.untried = [each for each in search.waiting() if each not in lost]
    tuning.notes = list(baseline.notes)
    if pause_s := history.pause_s():
        tuning.notes.append(_PAUSES.format(ms(1000 * pause_s)))
    _compiling(tuning, history)
    result = confirmation.result() if confirmation and not confirmation.failure else None
    if confirmation and result:
        tuning.pairs = len(confirmation.pairs)
        speedup, low, high = map(math.exp, result)
        if result.wins and search.is_earned:
            tuning.speedup, tuning.interval, tuning.reason = speedup, (low, high), None
            _won(tuning, history, search, confirmation)
        elif result.rules_out_a_gain and not result.wins:
            reason = f"no clear gain: {tuning.pairs} fresh pairs gave {low:.2f}× to {high:.2f}×"
            tuning.losers.append(
                Loser(changes=tuning.lead, on_top_of={}, speedup=speedup, reason=reason)
            )
            tuning.lead = {}
    if tuning.status != "faster":
        _without_a_gain(tuning, history, search, confirmation)
    kept = tuning.lead
    tuning.warnings = _spoiled_data(tuning, checks.remedies) + checks.data_caveats(kept)
    tuning.warnings += [_DRIFTS] * history.drifts
    tuning.warnings += [text for names, text in _WARNINGS.items() if kept.keys() & names]
    tuning.notes += [text for change, text in checks.caveats if change.items() <= kept.items()]


def _without_a_gain(
    tuning: Tuning, history: TrialHistory, search: Search, confirmation: Confirmation | None
) -> None:
    result = confirmation.result() if confirmation else None
    if result is None or result.gain > 0:  # else it is nothing to try
        tuning.winners = _winners(history, search, tuning.lead)
    if tuning.reason is not None:
        return
    if questions := open_questions(history, search, confirmation):
        tuning.reason = questions[0].reason
        tuning.needed_budget_s = needed_budget_s(history, questions, tuning.budget_s)
    else:
        tuning.status, tuning.speedup, tuning.interval = "no gain", 1.0, (1.0, 1.0)


def _spoiled_data(tuning: Tuning, remedies: dict[str, str]) -> list[str]:
    """For each way in which a faster change spoils the data, its first case."""
    first = {each.reason: each for each in reversed(tuning.losers) if each.reason in remedies}
    return [
        f"{spelled(each.changes)} was {each.speedup:.2f}× as fast in the search, and is rejected: "
        f"{reason}. {remedies[reason]} Then tune again."
        for reason, each in first.items()
    ]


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
    fresh = history.timed(rest, in_turn=False) or history.measured(rest)
    if not (eager := [each.attempt.measurement for each in fresh if each.attempt.measurement]):
        return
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
