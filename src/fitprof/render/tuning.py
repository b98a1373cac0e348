"""A tuning in words, as tables and as a chart, for the terminal and for its page."""

import math
from typing import NamedTuple

from fitprof.analysis.units import ABSENT, count, ms, plural, seconds, share
from fitprof.record.tuning import TrialRow, Tuning, spelled
from fitprof.render.views import Table, without_empty_columns

_TICKS = (0.1, 0.25, 0.5, 1, 2, 5, 10, 25, 50, 100)
_NOTABLE = 1.1
_FAILURES = ("crashed", "hung", "out of memory")


def times(speedup: float | None) -> str:
    return ABSENT if speedup is None else f"{speedup:.2f}×"


def headline(tuning: Tuning) -> str:
    if tuning.status == "faster" and tuning.interval:
        low, high = map(times, tuning.interval)
        unit = "as many samples a second" if "batch_size" in tuning.changes else "as fast"
        return f"{times(tuning.speedup)} {unit} ({low} to {high}) with {spelled(tuning.changes)}."
    if tuning.status == "no gain":
        if faster := [each for each in tuning.losers if (each.speedup or 0) >= _NOTABLE]:
            first = faster[0]
            return (
                f"No safe change makes this job clearly faster. With {spelled(first.changes)} it "
                f"was {times(first.speedup)} as fast, but {first.reason}."
            )
        if not tuning.losers:
            return "There was nothing to try on this job. Keep it as it is."
        return "Nothing that was tried makes this job 10% faster. Keep it as it is."
    text = f"Unconfirmed. {tuning.reason}"
    if tuning.needed_budget_s is None:
        return text
    failed = any(row.status in _FAILURES for row in tuning.trials)
    once = "If no trial fails, " if failed else ""
    return f"{text} {once}--budget {tuning.needed_budget_s / 60:.0f}m would probably decide it."


def basis(tuning: Tuning) -> str:
    if tuning.baseline_s is None:
        return ""
    text = f"The fit, {tuning.length}, is projected to take {seconds(tuning.baseline_s)}"
    if tuning.tuned_s is None:
        return f"{text} as it is."
    return (
        f"{text} as it is and {seconds(tuning.tuned_s)} with the changes, without its set-up, "
        f"loggers and checkpoints. The 95% interval is from {tuning.pairs} fresh pairs of trials."
    )


def spent(tuning: Tuning) -> str:
    trials, turns = plural(len(tuning.trials), "trial"), sum(row.in_turn for row in tuning.trials)
    trials += f", {turns:,} of them turns in a running process," * bool(turns)
    return f"{trials} took {seconds(tuning.wall_s)} of a budget of {seconds(tuning.budget_s)}."


def purpose(row: TrialRow) -> str:
    return f"{row.purpose} turn" if row.in_turn else row.purpose


def progress(row: TrialRow) -> str:
    if row.purpose == "data" and row.status == "measured":
        return "checked for repeated and lost data"
    if row.training_s is None:
        return f"{row.status}: {row.reason}"
    return f"the fit would take {seconds(row.training_s)}"


def parts(tuning: Tuning) -> Table:
    rows = [
        [
            each.name,
            "off" if each.before is None else str(each.before),
            str(each.after),
            share(each.share),
            times(each.speedup),
        ]
        for each in tuning.winners
    ]
    title = "Each change's part" + ("" if tuning.changes else " (not confirmed)")
    headers = ["change", "from", "to", "share of the gain", "speed-up over leaving it out"]
    return without_empty_columns(title, headers, rows, 3)


def steps_to_take(tuning: Tuning) -> list[str]:
    """The edits that the tuned command leaves to be made."""
    return [f"{each.edit}." for each in tuning.winners if not each.override and each.edit]


def losers(tuning: Tuning) -> Table:
    rows = [
        [spelled(each.changes), spelled(each.on_top_of), each.reason, times(each.speedup)]
        for each in tuning.losers
    ]
    headers = ["change", "against", "why", "speed"]
    return without_empty_columns("Tried and not kept", headers, rows, 3)


def _result(row: TrialRow) -> str:
    if row.reason:
        return f"{row.status}: {row.reason}"
    return "checked" if row.purpose == "data" else row.status


def trials(tuning: Tuning) -> Table:
    rows = [
        [
            f"{row.number}. {purpose(row)}",
            spelled(row.changes),
            _result(row),
            *(seconds(row.training_s), ms(row.step_ms), count(row.samples_per_s)),
            times(row.speedup),
        ]
        for row in tuning.trials
    ]
    headers = ["trial", "changes", "result", "projected fit", "step", "samples/s", "speed"]
    return without_empty_columns("Every trial", headers, rows, 3)


def notes(tuning: Tuning) -> list[str]:
    if not tuning.untried:
        return tuning.notes
    advice = "" if tuning.interrupted else " A larger --budget would try them."
    on_top = " on top of the best" * bool(tuning.lead)
    return [f"Not tried{on_top}: {'; '.join(map(spelled, tuning.untried))}.{advice}", *tuning.notes]


class TrialDots(NamedTuple):
    """One row of the chart: the trials of the same changes. Places are in percent."""

    label: str
    dots: list[tuple[float, bool, str]]  # the place, whether it confirms, and its words
    interval: tuple[float, float] | None  # the left edge and the width
    failure: str


def chart(tuning: Tuning) -> tuple[list[TrialDots], list[tuple[float, str]], float]:
    """The rows, the fastest first; the axis's ticks; and the baseline's place."""
    groups: dict[frozenset[object], list[TrialRow]] = {}
    for row in (row for row in tuning.trials if row.purpose != "data"):
        groups.setdefault(frozenset(row.changes.items()), []).append(row)
    most = max([1.0, *(tuning.interval or ()), *(row.speedup or 0 for row in tuning.trials)])
    tick = next((tick for tick in _TICKS if most / tick < 6), most / 5)
    ticks = math.floor(most / tick) + 1

    def place(speedup: float) -> float:
        return round(100 * speedup / (ticks * tick), 2)

    def dots(rows: list[TrialRow]) -> TrialDots:
        won = tuning.changes and rows[0].changes == tuning.changes and tuning.interval
        marks = [
            (place(r.speedup), r.purpose == "confirm", f"trial {r.number}: {times(r.speedup)}")
            for r in rows
            if r.speedup
        ]
        span = (place(won[0]), place(won[1] - won[0])) if won else None
        return TrialDots(spelled(rows[0].changes), marks, span, "" if marks else rows[0].status)

    each = sorted(
        map(dots, groups.values()), key=lambda d: -sum(m[0] for m in d.dots) / (len(d.dots) or 1)
    )
    return each, [(place(n * tick), f"{n * tick:.3g}×") for n in range(ticks + 1)], place(1)
