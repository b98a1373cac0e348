"""Why a run's step changed from one stretch to the next, and that in words."""

from collections.abc import Iterable
from itertools import pairwise

from fitprof.analysis import machine
from fitprof.analysis.findings.finding import matters
from fitprof.analysis.findings.line_rules import described, where
from fitprof.analysis.units import ms, share
from fitprof.record.parts import (
    COMMUNICATES,
    LOGGING,
    LOGS,
    OPERATORS,
    PHASES,
    REDUCING,
    SYNC,
    Line,
)
from fitprof.record.stretches import (
    BATCHES,
    CORES,
    STORAGE,
    THROTTLING,
    WAITING,
    Change,
    Stretch,
)

MOST_DRIFT, LONGEST_DRIFT_S = 1.75, 30  # of a core's speed, when other machines share it
_MUCH = 0.3  # of a change, that a line or a cause must account for
_PASSES = ("forward", "backward")
_MAY_WAIT = (None, *_PASSES, "optimizer", "other", WAITING, LOGGING, REDUCING)  # for other ranks
_NAMES = {
    "loader": "the data loader",
    "transfer": "moving the batch to the device",
    "optimizer": "the optimizer",
    "other": "the loop's other code",
}


def differ(one_ms: float, other_ms: float, leniency: float = 1.0) -> bool:
    return matters(leniency * abs(one_ms - other_ms), min(one_ms, other_ms))


def _parts(stretch: Stretch) -> dict[str, float]:
    """They add up to the step."""
    parts = stretch.phases_ms | stretch.hooks_ms
    parts["other"] = parts.get("other", 0.0) - sum(stretch.hooks_ms.values())
    if wait_ms := stretch.gradient_wait_ms:
        parts |= {WAITING: wait_ms, "backward": parts.get("backward", 0.0) - wait_ms}
    return parts


def _alike(before: Stretch, after: Stretch) -> bool:
    """Whether all the larger parts of the step have changed together."""
    fast, slow = sorted((before, after), key=lambda stretch: stretch.total_ms)
    later, larger = _parts(slow), (p for p in _parts(fast).items() if p[1] > 0.1 * fast.total_ms)
    growths = [later.get(name, 0.0) / spent_ms - 1 for name, spent_ms in larger]
    return len(growths) > 1 and min(growths) > (slow.total_ms / fast.total_ms - 1) / 3


def may_be_drift(before: Stretch, after: Stretch) -> bool:
    """Whether a shared machine's speed could have moved like that."""
    fast_ms, slow_ms = sorted((before.total_ms, after.total_ms))
    return slow_ms < MOST_DRIFT * fast_ms and _alike(before, after)


def explain(
    before: Stretch, after: Stretch, lines: tuple[list[Line] | None, list[Line]], rank: int
) -> Change:
    """`lines` are those of the two stretches, as far as they were sampled."""
    earlier, step_ms = _parts(before), after.total_ms - before.total_ms
    added = {name: ms - earlier.get(name, 0.0) for name, ms in _parts(after).items()}
    part = max(added, key=lambda name: added[name] * step_ms)
    change = Change(rank=rank, step=after.step, part=part, added_ms=added[part])
    if _alike(before, after) or added[part] / (step_ms or 1.0) < 0.5:
        change.part, change.added_ms = None, step_ms
    change.own = change.part not in _MAY_WAIT
    if step_ms > 0:
        change.cause, change.evidence = _cause(change, before, after)
        if change.part and (line := _line(change, earlier.get(part, 0.0), *lines)):
            change.where, change.line = where(line), described(line)
            change.own = (
                line.activity not in (COMMUNICATES, SYNC, LOGS, OPERATORS)
                or change.part == "loader"
            )
        change.own |= change.cause is not None
    return change


def _line(
    change: Change, part_ms: float, before: list[Line] | None, after: list[Line]
) -> Line | None:
    """Without earlier samples, a line has grown by at least what it takes beyond the whole part."""
    usual = {where(line): line.ms for line in _of_part(before or [], change.part)}

    def added_ms(line: Line) -> float:
        return line.ms - (part_ms if before is None else usual.get(where(line), 0.0))

    line = max(_of_part(after, change.part), key=added_ms, default=None)
    if line is None or added_ms(line) < _MUCH * change.added_ms:
        return None
    # There the host only waits for the passes, and that line is as it was.
    return (
        None if line.activity == OPERATORS and (change.cause or change.part == "backward") else line
    )


def _of_part(lines: list[Line], part: str | None) -> Iterable[Line]:
    return (line for line in lines if (line.hook or line.phase) == part and line.phase in PHASES)


def _cause(change: Change, before: Stretch, after: Stretch) -> tuple[str | None, str | None]:
    growth = after.total_ms / before.total_ms - 1
    if before.elements and after.elements and after.elements / before.elements - 1 > _MUCH * growth:
        return BATCHES, f"Its batches are {after.elements / before.elements:.2g} times as large."
    earlier, use = before.machine, after.machine
    if use is None:
        return None, None
    if change.part in (None, *_PASSES, "optimizer") and use.gpu:
        lost = machine.lost_to_throttling(use.gpu) - machine.lost_to_throttling(
            earlier.gpu if earlier else None
        )
        if lost * after.total_ms > _MUCH * change.added_ms:
            return THROTTLING, machine.throttling(use.gpu)
    if change.part == "loader" and (evidence := machine.storage_wait(use)):
        return STORAGE, evidence
    waited_ms = ((earlier and earlier.core_wait) or 0.0) * before.total_ms
    if use.core_wait and use.core_wait * after.total_ms - waited_ms > 0.5 * change.added_ms:
        return CORES, f"The training waits for a free core {share(use.core_wait)} of its time."
    return None, None


def _guilt(change: Change) -> float:
    return change.added_ms * (1.0 if change.own else 0.0 if change.part == WAITING else 0.25)


def among_ranks(stretches: list[Stretch], others: Iterable[Change]) -> None:
    """Gives each change to the rank that has its cause. The rest only wait for that one."""
    changed = [(before, after) for before, after in pairwise(stretches) if after.change]
    for theirs in others if changed else ():
        before, after = min(changed, key=lambda pair: abs(pair[1].step - theirs.step))
        sign = 1 if after.total_ms > before.total_ms else -1
        near = abs(after.step - theirs.step) <= min(before.steps, after.steps) / 2
        if (
            near
            and after.change
            and sign * _guilt(theirs) > max(0.0, 1.5 * sign * _guilt(after.change))
        ):
            after.change = theirs


def sentence(before: Stretch, after: Stretch, ranks: int, lasts: bool = True) -> str:
    """For the stretch that a change began. Unless it `lasts`, another has followed it."""
    change = after.change or Change(step=after.step, part=None, added_ms=0.0)
    when = f"From step {after.step:,}"
    when += f" (global step {after.global_step:,})" * (abs(after.global_step - after.step) > 1)
    when += "" if lasts else f" to {after.end - 1:,}"
    what = _NAMES.get(change.part or "", change.part) or "a step"
    what += f" on rank {change.rank}" * (ranks > 1 and change.own)
    more = f"{ms(abs(change.added_ms))} {'more' if after.total_ms > before.total_ms else 'less'}"
    text = f"{when} {what} {'takes' if lasts else 'took'} {more}"
    text += f", in {change.line}." if change.line else "."
    text += f" {change.evidence}" if change.evidence else ""
    return f"{text} A step went from {ms(before.total_ms)} to {ms(after.total_ms)}."


def sentences(stretches: list[Stretch], ranks: int) -> list[str]:
    return [sentence(a, b, ranks, b is stretches[-1]) for a, b in pairwise(stretches)]


def usual(stretches: list[Stretch]) -> Stretch:
    """The one with the most steps."""
    return max(stretches, key=lambda stretch: stretch.steps)
