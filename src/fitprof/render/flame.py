"""Geometry for the flame graph of sampled stacks, in percent of all their time."""

from collections import defaultdict

from fitprof.analysis.units import ms
from fitprof.record.parts import PHASES, Stack, StackFrame
from fitprof.render.charts import Box

_NARROWEST, _DEEPEST = 0.2, 30
_LIBRARY_COLOUR, _HOOK_COLOUR = 5, 6


def rows(stacks: list[Stack]) -> list[list[Box]]:
    """The phases first, and below each box what it called. The user's lines show their source."""
    total_ms, found = sum(stack.ms for stack in stacks), defaultdict(list)

    def add(below: list[Stack], depth: int, left: float, colour: int) -> None:
        groups: defaultdict[StackFrame, list[Stack]] = defaultdict(list)
        for stack in below:
            if len(stack.frames) > depth:
                groups[stack.frames[depth]].append(stack)
        for frame, group in sorted(groups.items(), key=lambda g: -sum(s.ms for s in g[1])):
            spent_ms = sum(stack.ms for stack in group)
            width = 100 * spent_ms / total_ms
            if width < _NARROWEST:
                return
            if not depth:
                colour = PHASES.index(frame.name) if frame.name in PHASES else _HOOK_COLOUR
            label = f"{frame.name}: {frame.source}" if frame.source else frame.name
            detail = " ".join(filter(None, (frame.where, f"({ms(spent_ms)} per step)")))
            own = colour if frame.where or not depth else _LIBRARY_COLOUR
            found[depth].append(Box(label, detail, own, round(left, 2), round(width, 2)))
            if depth < _DEEPEST:
                add(group, depth + 1, left, colour)
            left += width

    if total_ms > 0:
        add(stacks, 0, 0.0, 0)
    return [found[depth] for depth in sorted(found)]
