"""Geometry for the report's charts, in percent. Labels stay HTML, so they never shrink."""

from collections.abc import Callable, Iterable, Mapping
from itertools import cycle
from typing import NamedTuple

from fitprof.analysis.units import ms, share, size
from fitprof.record.memory import MemoryUse
from fitprof.record.parts import PHASES, Point, Record, StepCost

_COLOURS = 12


class Box(NamedTuple):
    """One labelled part of a bar."""

    label: str
    detail: str
    colour: int
    left: float
    width: float


class ChartPoint(NamedTuple):
    """One point of a line chart. The page's script reads these."""

    x: float
    y: float
    where: str  # for the readout
    mean: float | None = None  # where `y` is the highest of several steps


class Plot(NamedTuple):
    """One line chart."""

    title: str
    unit: str  # ms or bytes
    axis: str
    marks: list[ChartPoint]
    breaks: list[int]  # the marks before which the line has a gap
    bands: list[tuple[float, float, str]]  # from, to, and the class that colours it
    span: float
    levels: list[tuple[int, int, float]] = []  # from, to and the mean, of each steady stretch

    @property
    def highest(self) -> str:
        top = max(self.marks, key=lambda mark: mark.y)
        return f"{(ms if self.unit == 'ms' else size)(top.y)} at {top.where}"

    def path(self, means: bool) -> str:
        """In the data's own units, so that a zoom only changes the view."""
        breaks = {0, *self.breaks}
        return "".join(
            f"{'M' if n in breaks else 'L'}{mark.x:g} "
            f"{-((means and mark.mean) or mark.y) / self.top:.4g}{'h0' * (n in breaks)}"
            for n, mark in enumerate(self.marks)
        )

    @property
    def top(self) -> float:
        return max(mark.y for mark in self.marks) or 1.0


def colours(names: Iterable[str]) -> list[int]:
    """A phase has its own. The others take those that are left, so that no two share one."""
    names = list(names)
    own = {name: PHASES.index(name) for name in names if name in PHASES}
    free = cycle(colour for colour in range(_COLOURS) if colour not in own.values())
    return [own[name] if name in own else next(free) for name in names]


def stacked(parts: Mapping[str, float], unit: Callable[[float], str], full: float) -> list[Box]:
    boxes, left = [], 0.0
    for colour, (name, value) in zip(colours(parts), parts.items()):
        width = 100 * value / full if full else 0.0
        detail = f"{unit(value)}, {share(value / (sum(parts.values()) or 1))}"
        boxes.append(Box(name, detail, colour, round(left, 2), round(width, 2)))
        left += width
    return boxes


def memory_bars(record: Record) -> dict[str, tuple[str, list[Box]]]:
    cost, measured = record.estimate, record.memory.peak_bytes
    estimated = cost.peak_bytes if cost else None
    reserved = record.memory.reserved_bytes
    full = max(estimated or 0, measured or 0, reserved or 0)
    bars = {}
    if cost and estimated:
        bars["estimated"] = (size(estimated), stacked(cost.peak_parts, size, full))
    if measured:
        bars["measured"] = (size(measured), [Box("", size(measured), 11, 0, 100 * measured / full)])
    if reserved:
        bars["reserved"] = (size(reserved), [Box("", size(reserved), 11, 0, 100 * reserved / full)])
    return bars


def over_the_run(record: Record) -> list[Plot]:
    series = record.series
    span = float(max((point.step + point.steps - 1 for point in series), default=0))
    traced = [(p.step - 0.5, p.step + p.steps - 0.5, "traced") for p in series if p.traced]
    timed = [(n, point) for n, point in enumerate(series) if point.clean and point.total_ms]
    breaks = [k for k in range(1, len(timed)) if timed[k][0] > timed[k - 1][0] + 1]
    marks = [_timed(point) for _, point in timed]
    plots = [Plot("Step time", "ms", "step", marks, breaks, traced, span, _levels(record))]
    for title, field in (("Device memory", "device_bytes"), ("Process memory", "process_bytes")):
        sampled = [(p.step + p.steps - 1, value) for p in series if (value := getattr(p, field))]
        marks = [ChartPoint(step, value, f"step {step:,}") for step, value in sampled]
        plots.append(Plot(title, "bytes", "step", marks, [], traced, span))
    return [plot for plot in plots if len(plot.marks) > 1 and min(m.y for m in plot.marks) >= 0]


def _levels(record: Record) -> list[tuple[int, int, float]]:
    stretches = record.stretches if len(record.stretches) > 1 else []
    return [(each.step, each.end, each.total_ms) for each in stretches]


def _timed(point: Point) -> ChartPoint:
    mean, last = point.total_ms or 0.0, point.step + point.steps - 1
    if point.steps == 1:
        return ChartPoint(point.step, mean, f"step {point.step:,}")
    if point.max_ms is None or point.max_step is None:  # the first release kept only means
        return ChartPoint(
            (point.step + last) / 2, mean, f"steps {point.step:,} to {last:,}, on average"
        )
    return ChartPoint(point.max_step, point.max_ms, f"step {point.max_step:,}", mean)


def over_a_step(cost: StepCost | None) -> Plot | None:
    if cost is None or len(cost.course) < 2:
        return None
    marks = [
        ChartPoint(each.index, each.bytes, f"{each.phase}, in {each.module or 'the step itself'}")
        for each in cost.course
    ]
    ends = [each.index for each in cost.course[1:]]
    bands: list[tuple[float, float, str]] = []
    for moment, end in zip(cost.course, ends):
        colour = f"c{PHASES.index(moment.phase) if moment.phase in PHASES else 6}"
        start = bands.pop()[0] if bands and bands[-1][2] == colour else moment.index
        bands.append((start, end, colour))
    return Plot("Memory over one step, estimated", "bytes", "operator", marks, [], bands, ends[-1])


def of_memory(use: MemoryUse) -> Plot | None:
    marks = [
        ChartPoint(event, used, f"event {event:,} ({line})") for event, used, line in use.course
    ]
    if len(marks) < 2:
        return None
    return Plot("Memory in use, as recorded", "bytes", "event", marks, [], [], marks[-1].x)
