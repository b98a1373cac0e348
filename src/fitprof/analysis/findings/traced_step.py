"""A step graph's parts at the speed of the run's clean steps, with their floors and prices."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from pathlib import PurePath
from typing import NamedTuple, TypeVar

import numpy as np

from fitprof.analysis import roofline
from fitprof.analysis.graph import keys
from fitprof.analysis.metrics import main_trace
from fitprof.analysis.units import ms, share
from fitprof.record.graph import LEAST_LEFT, OVERHEADS, Part, StepGraph
from fitprof.record.parts import Limits, Record, Steps

K = TypeVar("K", bound=Hashable)
_TRUSTED = 0.1
_MOST_STRETCH = 1.25  # uneven steps that are slower still do work that was not traced


class Cost(NamedTuple):
    """A part's milliseconds in a clean step. `ms` is on the device that trains."""

    part: Part
    ms: float
    host_ms: float
    floor_ms: float | None  # its FLOPs and bytes at the device's limits
    compute_ms: float | None  # its FLOPs alone


class TracedStep:
    """Tracing slows the host a little with each event, and `clean` steps tell how much."""

    def __init__(self, graph: StepGraph, clean: Steps | None, limits: Limits | None) -> None:
        self.graph, self.limits, self.on_device = graph, limits, bool(graph.replays)
        self._times = self._overhead(clean)
        host_ms = [self._untraced_ms(part) for part in graph.parts]
        traced_ms = self._replayed_ms("") if self.on_device else sum(host_ms)
        self.step_ms = clean.total_ms if clean else traced_ms
        self._scale = min(1.0, self.step_ms / traced_ms) if traced_ms else 1.0
        device_ms = sum(part.device_us for part in graph.parts) / 1000
        self._device_scale = min(1.0, self.step_ms / device_ms) if device_ms else 1.0
        scales: defaultdict[str, float] = defaultdict(lambda: self._scale)
        if clean and not self.on_device:
            scales |= _phase_scales(graph.parts, host_ms, clean)
        self.costs = [self._cost(p, t, scales[p.phase]) for p, t in zip(graph.parts, host_ms)]

    @classmethod
    def of(cls, record: Record) -> "TracedStep | None":
        """None also for a device whose work the trace lacks, or that the replay cannot follow."""
        trace = main_trace(record)
        if not (trace and trace.graph and record.steps):
            return None
        shown = is_replayed(trace.graph) or record.setup.device_type in (None, "cpu")
        return cls(trace.graph, record.steps, record.limits) if shown else None

    @property
    def has_lines(self) -> bool:
        """Whether fitprof followed the user's lines, so that a part without one is a library's."""
        return bool(self.graph.sites) and not self.graph.by_function

    def _overhead(self, clean: Steps | None) -> float:
        if clean is None:
            return 0.0
        if not self.on_device:
            inside = [part for part in self.graph.parts if part.phase in ("forward", "backward")]
            clean_ms = sum(clean.phases_ms.get(phase, 0.0) for phase in ("forward", "backward"))
            extra_us = sum(part.host_us for part in inside) - 1000 * clean_ms
            usual_us = sum(part.overhead_us for part in inside) or 1.0
            return float(np.clip(extra_us / usual_us, 0, OVERHEADS[-1]))
        step_us = self.graph.replays[""][:-1]
        if step_us[0] - step_us[-1] < 0.03 * step_us[0]:
            return 1.0  # the device sets the pace, so a clean step cannot tell
        return float(np.interp(-1000 * clean.total_ms, np.negative(step_us), OVERHEADS))

    def _untraced_ms(self, part: Part) -> float:
        return max(LEAST_LEFT * part.host_us, part.host_us - self._times * part.overhead_us) / 1000

    def _replayed_ms(self, key: str) -> float:
        return float(np.interp(self._times, OVERHEADS, self.graph.replays[key][:-1])) / 1000

    def _cost(self, part: Part, host_ms: float, scale: float) -> Cost:
        spent_ms = self._device_scale * part.device_us / 1000 if self.on_device else scale * host_ms
        peak = roofline.peak_for(part.kind or "matrix float32", self.limits)
        if not (part.counted and peak and self.limits and self.limits.bytes_per_s):
            return Cost(part, spent_ms, scale * host_ms, None, None)
        compute_ms = min(spent_ms, 1000 * part.flops / peak)
        floor_ms = min(spent_ms, max(compute_ms, 1000 * part.bytes / self.limits.bytes_per_s))
        return Cost(part, spent_ms, scale * host_ms, floor_ms, compute_ms)

    def price(self, key: str, removed_ms: float | None) -> float:
        """What a step gains without that cause, or without so many milliseconds of it.

        The host alone makes a chain, where a replay gives just what is removed.
        """
        if not self.on_device:
            return min(removed_ms or 0.0, self.step_ms)
        if key not in self.graph.replays:
            return 0.0
        whole_ms = max(0.0, self._scale * (self._replayed_ms("") - self._replayed_ms(key)))
        device_ms = self._device_scale * self.graph.replays[key][-1] / 1000  # which stays
        whole_ms = min(whole_ms, max(0.0, self.step_ms - device_ms))
        return whole_ms if removed_ms is None else min(whole_ms, removed_ms)

    def with_role(self, *roles: str) -> list[Cost]:
        return [cost for cost in self.costs if cost.part.role in roles]

    def spent_ms(self, costs: Iterable[Cost]) -> float:
        """On the host and the device together."""
        return sum(cost.ms + cost.host_ms * self.on_device for cost in costs)

    def grouped(
        self, costs: Iterable[Cost], key: Callable[[Part], K | None]
    ) -> dict[K, list[Cost]]:
        """The slowest group first. Parts without a key are in none."""
        groups: defaultdict[K, list[Cost]] = defaultdict(list)
        for cost in costs:
            if found := key(cost.part):
                groups[found].append(cost)
        return dict(sorted(groups.items(), key=lambda pair: -self.spent_ms(pair[1])))

    def most(self, costs: Iterable[Cost], key: Callable[[Part], K | None]) -> K | None:
        return next(iter(self.grouped(costs, key)), None)

    def line(self, where: str) -> str:
        """Such as "model.py:31 in Net.forward (`x = x[0]`)"."""
        site = self.graph.sites.get(where)
        source = f" (`{site.source}`)" if site and site.source else ""
        return PurePath(where).name + (f" in {site.function}{source}" if site else "")

    def function(self, where: str | None) -> str | None:
        """The key of the function that a line is in."""
        site = self.graph.sites.get(where or "")
        return keys.function(where, site) if where and site else None

    def of_step(self, cost_ms: float) -> str:
        cost_ms = min(cost_ms, self.step_ms)
        return f"{share(cost_ms / self.step_ms)} of a step ({ms(cost_ms)})"

    @property
    def unexplained_ms(self) -> float:
        """Work without a floor, and what clean steps take beyond the traced ones."""
        unknown_ms = sum(
            cost.ms
            for cost in self.costs
            if not (cost.part.counted or cost.part.phase == "optimizer")
        )
        traced_ms = self._replayed_ms("") if self.on_device else sum(c.ms for c in self.costs)
        return min(self.step_ms, unknown_ms + max(0.0, self.step_ms - _MOST_STRETCH * traced_ms))


def _phase_scales(parts: list[Part], host_ms: list[float], clean: Steps) -> dict[str, float]:
    """The two passes share one, since a loop of the user's own may not show where they meet."""
    most = _MOST_STRETCH if clean.p50_ms < 0.9 * clean.total_ms else 2.0
    scales: dict[str, float] = {}
    for phases in (("forward", "backward"), ("loader",), ("transfer",), ("optimizer",), ("other",)):
        traced_ms = sum(ms for part, ms in zip(parts, host_ms) if part.phase in phases)
        if traced_ms and any(phase in clean.phases_ms for phase in phases):
            clean_ms = sum(clean.phases_ms.get(phase, 0.0) for phase in phases)
            scales |= dict.fromkeys(phases, min(most, clean_ms / traced_ms))
    return scales


def is_replayed(graph: StepGraph) -> bool:
    """Whether it has a device's work, and an unchanged replay agrees with the trace."""
    return abs((graph.replayed_us or 0.0) - graph.traced_us) < _TRUSTED * graph.traced_us
