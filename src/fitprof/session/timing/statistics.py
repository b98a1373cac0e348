"""Any number of steps in a fixed size: exact sums, a histogram, and a series that thins itself."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from operator import add

from fitprof.analysis.derive.measurements import Batch, Shapes, Workload
from fitprof.collect.machine.means import Integrals
from fitprof.collect.steps.slots import BACKWARD, GRADIENT_WAIT, LOADER
from fitprof.collect.steps.step import Step, StepKind
from fitprof.record.parts import PHASES, WARMUP_STEPS, Point, Steps
from fitprof.session.timing.marks import Mark

MAX_POINTS = 512
_MOST_LAYOUTS = 1024
_BINS_PER_E = 400  # percentiles are right to an eighth of a percent
_STALL = 3  # times the median
_PLACES = {name: place for place, name in enumerate(PHASES)} | {
    GRADIENT_WAIT: PHASES.index(BACKWARD)
}


class Sums:
    """The samples and each phase's nanoseconds, summed over some steps."""

    __slots__ = ("count", "phases", "samples")

    def __init__(self) -> None:
        self.count = self.samples = 0
        self.phases = [0.0] * len(PHASES)

    def add(self, phases: list[float], samples: int, count: int = 1) -> None:
        self.count += count
        self.samples += samples
        self.phases = list(map(add, self.phases, phases))


class PointSums(Sums):
    """Consecutive steps. The sums are over the clean ones."""

    __slots__ = ("epoch", "first", "logging_step", "memory", "slowest", "steps", "traced")

    def __init__(self, first: int) -> None:
        super().__init__()
        self.first, self.steps, self.logging_step, self.traced = first, 0, 0, False
        self.epoch = 0
        self.slowest = (0.0, 0)  # nanoseconds, and the step
        self.memory: tuple[int | None, int | None] = (None, None)

    def absorb(self, later: "PointSums") -> "PointSums":
        self.add(later.phases, later.samples, later.count)
        self.steps, self.epoch = self.steps + later.steps, later.epoch
        self.logging_step, self.traced = later.logging_step, self.traced or later.traced
        self.memory = later.memory if later.memory[0] else self.memory
        self.slowest = max(self.slowest, later.slowest)
        return self

    def point(self) -> Point:
        point = Point(
            step=self.first, steps=self.steps, global_step=self.logging_step, epoch=self.epoch
        )
        point.traced, (point.process_bytes, point.device_bytes) = self.traced, self.memory
        if self.count:
            point.clean, point.samples = self.count, self.samples / self.count or None
            point.phases_ms = [float(f"{ns / self.count / 1e6:.5g}") for ns in self.phases]
            point.total_ms = float(f"{sum(self.phases) / self.count / 1e6:.5g}")
            if self.slowest[0]:
                point.max_ms = float(f"{self.slowest[0] / 1e6:.5g}")
                point.max_step = self.slowest[1]
        return point


class _Group(Sums):
    """Steps that are alike in whether they run the optimizer, and in whether they fetch."""

    __slots__ = ("host_loader_ns", "layouts", "sizes", "slots", "tokens")

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.host_loader_ns = 0, 0.0
        self.sizes = [0.0, 0.0, 0.0]
        self.layouts: dict[int, list[float]] = {}  # their steps, and those steps' nanoseconds
        self.slots: defaultdict[str, float] = defaultdict(float)


class _Population:
    """The steps that figures are taken from: their sums by group, and a histogram."""

    def __init__(self) -> None:
        self.groups: defaultdict[tuple[bool, bool], _Group] = defaultdict(_Group)
        self.bins: defaultdict[int, int] = defaultdict(int)

    @property
    def count(self) -> int:
        return sum(group.count for group in self.groups.values())

    def percentile_ms(self, share: float) -> float:
        wanted, seen = max(1, math.ceil(share * self.count)), 0
        for index in sorted(self.bins):
            seen += self.bins[index]
            if seen >= wanted:
                break
        return _bin_ms(index)

    def stalls(self) -> tuple[int, float]:
        """How many steps stalled, and what they took beyond the median, spread over all steps."""
        usual_ms, times = self.percentile_ms(0.5), ((_bin_ms(i), n) for i, n in self.bins.items())
        slow = [(ms - usual_ms, count) for ms, count in times if ms > _STALL * usual_ms]
        return sum(n for _, n in slow), sum(ms * n for ms, n in slow) / self.count


def _bin_ms(index: int) -> float:
    return math.exp((index + 0.5) / _BINS_PER_E) / 1e6


class StepStatistics:
    """The sums, the percentiles and the series of all steps so far.

    Every `log_every` steps end a live point. With `accumulates`, only an update can end one, since
    several steps then share the loggers' x value.
    """

    def __init__(self, log_every: int = 0, accumulates: bool = False) -> None:
        self._log_every, self._accumulates, self._logged = log_every, accumulates, -1
        self._steps: Counter[tuple[bool, bool]] = Counter()  # of any kind, by group
        self._clean, self._at_boundaries = _Population(), _Population()
        self._backward_passes: dict[int, None] = {}
        self._sample_shapes: set[Shapes] = set()
        self._series: list[PointSums] = []
        self._stride = 1
        self._point, self._live = PointSums(0), PointSums(0)

    def add(self, step: Step) -> Point | None:
        """Returns the live point that this step ends, if it ends one."""
        key, point = (step.updates, step.fetches > 0 or step.at_loader_boundary), self._point
        self._steps[key] += 1
        point.steps += 1
        point.logging_step, point.epoch = step.logging_step, step.epoch
        point.traced |= step.window is not None
        if step.memory is not None:
            point.memory = self._live.memory = step.memory
        timed = step.kind is not StepKind.INSTRUMENTED and step.index >= WARMUP_STEPS
        if timed and (total_ns := sum(step.spent.values())):
            self._count(step, key, total_ns)
        if point.steps >= self._stride:
            self._end_point(step)
        if self._log_every and (step.logging_step + 1) % self._log_every == 0:
            return self._end_live(step)
        return None

    def _count(self, step: Step, key: tuple[bool, bool], total_ns: float) -> None:
        population, batch = self._clean if step.clean else self._at_boundaries, step.batch
        group, phases = population.groups[key], [0.0] * len(PHASES)
        for slot, ns in step.spent.items():
            group.slots[slot] += ns
            phases[_PLACES.get(slot, -1)] += ns
        samples = (batch and batch.samples) or 0
        group.add(phases, samples)
        group.host_loader_ns += step.host_loader_ns
        population.bins[math.floor(_BINS_PER_E * math.log(total_ns))] += 1
        if population is self._clean:
            self._point.add(phases, samples)
            self._live.add(phases, samples)
            if total_ns > self._point.slowest[0]:
                self._point.slowest = (total_ns, step.index)
        if batch is not None:
            self._count_batch(group, batch, total_ns)
        if step.backward_passes and len(self._backward_passes) < 2:
            self._backward_passes[step.backward_passes] = None

    def _count_batch(self, group: _Group, batch: Batch, total_ns: float) -> None:
        group.tokens += batch.tokens or 0
        group.sizes = list(map(add, group.sizes, batch.sizes))
        if layout := group.layouts.get(batch.layout):
            layout[0] += 1
            layout[1] += total_ns
            return
        if len(group.layouts) < _MOST_LAYOUTS:
            group.layouts[batch.layout] = [1, total_ns]
        if len(self._sample_shapes) < 2:
            self._sample_shapes.add(batch.sample_shapes)

    def _end_point(self, last: Step) -> None:
        self._series.append(self._point)
        self._point = PointSums(last.index + 1)
        if len(self._series) >= MAX_POINTS:
            self._series = [a.absorb(b) for a, b in zip(self._series[::2], self._series[1::2])]
            self._stride *= 2

    def _end_live(self, last: Step) -> Point | None:
        if (self._accumulates and not last.updates) or last.logging_step == self._logged:
            return None
        ended, self._live = self._live, PointSums(last.index + 1)
        self._logged = ended.logging_step = last.logging_step
        self._live.memory = ended.memory
        return ended.point()

    def mark(self, last: Step, machine: Integrals | None) -> Mark:
        """Of the sums that are kept anyway, so that a step costs no more for it."""
        groups, slots = self._population().groups.values(), Counter[str]()
        for group in groups:
            slots.update(group.slots)
        return Mark(
            step=last.index + 1,
            global_step=last.logging_step + 1,
            clean=sum(group.count for group in groups),
            total_ns=slots.total(),
            slots_ns=dict(slots),
            samples=sum(group.samples for group in groups),
            elements=sum(group.sizes[1] for group in groups),
            host_loader_ns=sum(group.host_loader_ns for group in groups),
            machine=machine,
        )

    @property
    def has_clean_steps(self) -> bool:
        return bool(self._clean.groups)

    def series(self) -> list[Point]:
        return [point.point() for point in (*self._series, self._point) if point.steps]

    def _population(self) -> _Population:
        """A run of one-step epochs has no clean steps, and its others are the next best."""
        return self._clean if self._clean.count else self._at_boundaries

    def _weighted(self) -> list[tuple[_Group, float]]:
        """Each group and its share of the whole run, however few of its steps were clean."""
        groups = self._population().groups
        steps = sum(self._steps[key] for key in groups)
        return [(group, self._steps[key] / steps) for key, group in groups.items()]

    def workload(self) -> Workload | None:
        if not (groups := self._weighted()):
            return None
        step_ns, sizes = 0.0, [0.0, 0.0, 0.0]
        shares: defaultdict[int, float] = defaultdict(float)
        spent_ns: defaultdict[int, float] = defaultdict(float)
        for group, share in groups:
            weight = share / group.count
            step_ns += weight * sum(group.phases)
            sizes = [mean + weight * size for mean, size in zip(sizes, group.sizes)]
            for layout, (count, ns) in group.layouts.items():
                shares[layout] += weight * count
                spent_ns[layout] += weight * ns
        return Workload(
            step_ms=step_ns / 1e6,
            sizes=tuple(sizes),
            layouts={key: (share, spent_ns[key] / share / 1e6) for key, share in shares.items()},
            sample_shapes=frozenset(self._sample_shapes),
            backward_passes=tuple(self._backward_passes),
            clean=self._population() is self._clean,
        )

    def result(self, on_device: bool) -> Steps | None:
        population, groups = self._population(), self._weighted()
        if not groups:
            return None

        def mean(figure: Callable[[_Group], float]) -> float:
            return sum(figure(group) / group.count * share for group, share in groups)

        seen = {slot for group, _ in groups for slot in group.slots} | {"other"}
        if population is self._at_boundaries:
            seen.discard(LOADER)
        phases = {
            name: sum(g.phases[place] / g.count * share for g, share in groups) / 1e6
            for place, name in enumerate(PHASES)
            if name in seen
        }
        hooks = {
            slot: sum(g.slots.get(slot, 0.0) / g.count * share for g, share in groups) / 1e6
            for slot in sorted(seen - {*PHASES})
        }
        gradient_wait_ms = hooks.pop(GRADIENT_WAIT, None)
        stalls, stall_ms = population.stalls()
        return Steps(
            count=population.count,
            total_ms=sum(phases.values()),
            phases_ms=phases,
            p50_ms=population.percentile_ms(0.5),
            p95_ms=population.percentile_ms(0.95),
            samples=mean(lambda group: group.samples),
            tokens=mean(lambda group: group.tokens),
            host_loader_ms=mean(lambda group: group.host_loader_ns) / 1e6 if on_device else None,
            hooks_ms=hooks,
            stalls=stalls,
            stall_ms=stall_ms,
            gradient_wait_ms=gradient_wait_ms,
            updates=sum(n for (updates, _), n in self._steps.items() if updates)
            / self._steps.total(),
            shapes=len({layout for group, _ in groups for layout in group.layouts}) or None,
        )
