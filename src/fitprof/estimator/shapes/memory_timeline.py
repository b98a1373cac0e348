"""An estimated step's memory over time, and by module at its peak."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from fitprof.estimator.shapes.allocations import Entry
from fitprof.estimator.tape import Event, Phase, Tape
from fitprof.record.parts import Moment

_MOST_INTERVALS = 150
_MOST_MODULES = 30
_PHASE_NAMES = {
    Phase.BACKWARD: "backward",
    Phase.FIRST_UPDATE: "optimizer",
    Phase.UPDATE: "optimizer",
}


def timeline(tape: Tape, totals: list[int], modules: list[str]) -> list[Moment]:
    """The last step that reaches the peak, thinned to each interval's highest and lowest.

    `totals` are from a replay of the tape as recorded, and `modules` has one for each call.
    """
    totals_left, modules_left = iter([0, *totals][len(tape.standing) :]), iter(modules)
    steps: list[list[Moment]] = [[]]
    now, highest, phase = next(totals_left), 0, "forward"
    for event, number in tape.events:
        if event == Event.ALLOCATE:
            highest = max(highest, now := next(totals_left))
        elif event == Event.FREE:
            now = next(totals_left)
        elif event == Event.CALL:  # it follows its results and its scratch memory
            steps[-1].append(Moment(len(steps[-1]), max(highest, now), phase, next(modules_left)))
            highest = 0
        elif event == Event.PHASE:
            phase = _PHASE_NAMES.get(Phase(number), "forward")
        elif event == Event.STEP_ENDS:
            steps.append([])
            phase = "forward"
    step = max(reversed(steps), key=lambda step: max((each.bytes for each in step), default=0))
    size = len(step) // _MOST_INTERVALS + 1
    kept = {
        extreme(step[first : first + size], key=lambda moment: moment.bytes).index
        for first in range(0, len(step), size)
        for extreme in (min, max)
    }
    return [step[index] for index in sorted(kept)]


def by_module(alive: Iterable[Entry], owners: Mapping[Entry, str]) -> dict[str, dict[str, int]]:
    """`owners` has the modules of weights, buffers and state. The rest belongs to its creator."""
    held: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for entry in alive:
        if entry.size:
            creator = entry.origin[0].name if entry.origin else ""
            held[owners.get(entry, creator)][entry.kind] += entry.size
    largest = sorted(held, key=lambda name: (-held[name].total(), name))[:_MOST_MODULES]
    return {name: dict(sorted(held[name].items())) for name in largest}
