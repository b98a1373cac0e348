"""The data of the charts that are lanes of bars: timelines and the flame graph.

The page's script draws them, since only it knows which bars are thinner than a pixel.
"""

from collections import Counter, defaultdict
from pathlib import PurePath
from typing import Any

from msgspec.structs import astuple

from fitprof.analysis.traces.names import GPU_IDLE, NO_OPERATOR, STEP_ANNOTATION
from fitprof.analysis.units import ms, us
from fitprof.record.job import Job
from fitprof.record.parts import PHASES, Stack, StackFrame, TimelineBar, Trace

_NARROWEST, _DEEPEST = 0.0005, 30  # of a flame graph
_LIBRARY_COLOUR, _HOOK_COLOUR = 5, 6
_LANE_COLOURS = {
    "loader": 0,
    "kernels": 2,
    "communication": 1,
    "copies": 4,
    GPU_IDLE: 7,
    NO_OPERATOR: 7,
}
Chart = dict[str, Any]


class _Texts(dict[str | None, int]):
    """Each text's place in a list that the bars share."""

    def __missing__(self, text: str | None) -> int:
        return self.setdefault(text, len(self))


def timelines(traces: list[Trace], job: Job | None) -> Chart | None:
    """A view for each step of each trace, in milliseconds. It opens on a straggler."""
    late = next(iter(job.straggling.late), None) if job and job.straggling else None
    texts, views = _Texts(), list[Chart]()
    of_rank = Counter(trace.rank for trace in traces)
    for trace in traces:
        name = f"rank {trace.rank}" + f", {trace.file}" * (of_rank[trace.rank] > 1)
        stored = trace.timelines or [[TimelineBar(*astuple(bar)) for bar in trace.timeline]]
        steps = [bars for bars in stored if len(bars) > 1]
        for bars in sorted(steps, key=lambda bars: (len(bars[0].name), bars[0].name)):
            view = {"trace": name, "step": _step(bars[0]), "span": bars[0].duration_us / 1000}
            view |= {"caption": _caption(bars[0], trace, len(steps))}
            views.append(
                view
                | {
                    "first": bars is steps[0] and late in (None, trace.rank),
                    "lanes": _lanes(bars[1:], texts),
                }
            )
    return {"texts": list(texts), "views": views} if views else None


def _step(bar: TimelineBar) -> str:
    return bar.name.replace(STEP_ANNOTATION, "step ") or "the whole trace"


def _caption(step: TimelineBar, trace: Trace, shown: int) -> str:
    words = f"{_step(step)} of rank {trace.rank}: {us(step.duration_us)}"
    if step.busy_us and step.busy_us < 0.99 * step.duration_us:
        words += f" until the GPU is done, and {us(step.busy_us)} on the CPU"
    return words + f"; the page has {shown} of its {trace.steps:,.0f} steps" * (shown < trace.steps)


def _lanes(bars: list[TimelineBar], texts: _Texts) -> list[Chart]:
    lanes: defaultdict[str, list[Any]] = defaultdict(list)
    for bar in bars:
        colour = PHASES.index(bar.name) if bar.name in PHASES else _LANE_COLOURS.get(bar.lane, 6)
        times = (bar.start_us, bar.duration_us, bar.busy_us, bar.longest_us)
        start, length, *several = (round(each / 1000, 4) for each in times if each is not None)
        row = [start, length, colour, texts[bar.name], texts[bar.origin], bar.events or 0, *several]
        lanes[bar.lane].append(row)
    return [{"name": name, "bars": rows} for name, rows in lanes.items()]


def flame(stacks: list[Stack]) -> Chart | None:
    """The phases first, and below each box what it called."""
    total_ms, texts = sum(stack.ms for stack in stacks), _Texts()
    lanes: defaultdict[int, list[Any]] = defaultdict(list)

    def add(below: list[Stack], depth: int, left: float, colour: int) -> None:
        groups: defaultdict[StackFrame, list[Stack]] = defaultdict(list)
        for stack in below:
            if len(stack.frames) > depth:
                groups[stack.frames[depth]].append(stack)
        for frame, group in sorted(groups.items(), key=lambda g: -sum(s.ms for s in g[1])):
            if (spent_ms := sum(stack.ms for stack in group)) < _NARROWEST * total_ms:
                return
            if not depth:
                colour = PHASES.index(frame.name) if frame.name in PHASES else _HOOK_COLOUR
            label = f"{PurePath(frame.where).name} {frame.name}" if frame.where else frame.name
            label += f": {frame.source}" if frame.source else ""
            own = colour if frame.where or not depth else _LIBRARY_COLOUR
            lanes[depth].append(
                [round(left, 5), round(spent_ms, 5), own, texts[label], texts[frame.where]]
            )
            if depth < _DEEPEST:
                add(group, depth + 1, left, colour)
            left += spent_ms

    if not total_ms > 0:
        return None
    add(stacks, 0, 0.0, 0)
    rows = [{"name": "", "bars": lanes[depth]} for depth in sorted(lanes)]
    view = {"span": total_ms, "caption": f"{ms(total_ms)} per step", "first": True, "lanes": rows}
    return {"texts": list(texts), "views": [view]} if rows else None
