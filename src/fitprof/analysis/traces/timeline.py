"""A trace's steps as bars, few enough for a page."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitprof.analysis.traces.events import COPY, KERNEL, MEMSET
from fitprof.analysis.traces.lanes import Lanes
from fitprof.analysis.traces.names import BACKWARD_NODE, GPU_IDLE, NO_OPERATOR, PHASE_ANNOTATION
from fitprof.analysis.traces.operators import ancestor, at, launchers
from fitprof.record.parts import TimelineBar

_LEAST_BARS, _MOST_BARS = 200, 2000  # in one lane of one step


def step_timelines(lanes: Lanes, bars: int) -> list[list[TimelineBar]]:
    """With about that many bars a lane in all: the median step, the slowest, and then the first."""
    starts, ends = lanes.spans
    order = np.argsort(ends - starts, kind="stable").tolist()
    places = dict.fromkeys([order[len(order) // 2], order[-1], *range(len(order))])
    chosen = list(places)[: max(1, bars // _LEAST_BARS)]
    drawing = _Drawing(lanes, min(_MOST_BARS, bars // len(chosen)))
    return [drawing.step(place) for place in chosen]


class _Drawing:
    """Makes the bars of one trace, at most about `resolution` in a lane."""

    def __init__(self, lanes: Lanes, resolution: int) -> None:
        events, self._lanes, self._resolution = lanes.events, lanes, resolution
        phases = events.named(lambda name: name.startswith(PHASE_ANNOTATION)) & ~lanes.device
        self._masks = {
            "phase": phases,
            "loader": lanes.loader & ~phases.any(),
            "operators": lanes.operators,
            "kernels": events.of_kind(KERNEL) & ~lanes.communication,
            "communication": lanes.communication,
            "copies": events.of_kind(COPY, MEMSET),
        }
        self._launcher, self._gaps = launchers(events, lanes.parent), lanes.gaps()

    def step(self, place: int) -> list[TimelineBar]:
        """It lasts until the device has done the work that the step launched."""
        lanes, events = self._lanes, self._lanes.events
        first, ended = (float(times[place]) for times in lanes.spans)
        last = float(events.end[lanes.device & (lanes.step == place)].max(initial=ended))
        name = events.name_at(lanes.steps[place]) if len(lanes.steps) else ""
        bars = [TimelineBar("step", name, 0.0, round(last - first, 1), 1, round(ended - first, 1))]
        for lane, mask in self._masks.items():
            rows = np.flatnonzero(mask & (events.end > first) & (events.start < last))
            made, longest = self._bars(lane, events.start[rows], events.end[rows], first, last)
            for bar, row, origin in zip(made, rows[longest].tolist(), self._origins(rows[longest])):
                name = events.name_at(row).removeprefix(PHASE_ANNOTATION)
                bar.name, bar.origin = name.removeprefix(BACKWARD_NODE)[:80], origin
            bars += made
        starts, ends = (times.clip(first, last) for times in self._gaps)
        starts, ends = starts[ends > starts], ends[ends > starts]
        lane = GPU_IDLE if lanes.device.any() else NO_OPERATOR
        made, longest = self._bars(lane, starts, ends, first, last)
        for bar, (doing, where) in zip(made, lanes.during(starts[longest], ends[longest])):
            bar.name, bar.origin = doing, lanes.described(where)
        return bars + made

    def _origins(self, rows: NDArray[Any]) -> list[str | None]:
        lanes, events = self._lanes, self._lanes.events
        inner, of_phase = self._launcher[rows], self._masks["phase"][rows]
        outer = np.where(at(lanes.operators, inner, True), inner, -1)
        outer[outer != inner] = ancestor(lanes.parent, lanes.operators, inner[outer != inner])
        middle = (events.start + events.end) / 2
        times = np.where(lanes.device[rows], at(middle, lanes.launch[rows], -1.0), middle[rows])
        found = []
        for row, where in zip(outer.tolist(), lanes.lines(np.where(of_phase, -1.0, times))):
            operator = events.name_at(row).removeprefix(BACKWARD_NODE)[:80] if row >= 0 else None
            found.append(" at ".join(filter(None, (operator, lanes.described(where)))) or None)
        return found

    def _bars(
        self, lane: str, starts: NDArray[Any], ends: NDArray[Any], first: float, last: float
    ) -> tuple[list[TimelineBar], NDArray[Any]]:
        """Unnamed bars, and the place of each one's longest event.

        If the lane has too many, short neighbours share a bar. A long event never does.
        """
        order = np.argsort(starts, kind="stable")
        starts, ends = (times[order] - first for times in (starts, ends))
        us, cell_us = ends - starts, (last - first) / self._resolution or 1.0
        alone = (us >= cell_us) | (len(us) <= self._resolution)
        begins = alone | np.roll(alone, 1) | (np.diff(starts // cell_us, prepend=-np.inf) > 0)
        firsts = np.flatnonzero(begins)
        if not len(firsts):
            return [], firsts
        longest = np.lexsort((-us, np.cumsum(begins)))[firsts]
        lengths = np.maximum.reduceat(ends, firsts) - starts[firsts]
        busy = np.minimum(np.add.reduceat(us, firsts), lengths)
        times = np.stack((starts[firsts], lengths, busy, us[longest]), 1).round(1).tolist()
        counts = np.diff(firsts, append=len(us)).tolist()
        return [
            TimelineBar(lane, "", start, length, count, *(rest if count > 1 else ()))
            for (start, length, *rest), count in zip(times, counts)
        ], order[longest]
