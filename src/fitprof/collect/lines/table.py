"""Adds samples up, by line and by stack."""

from collections import Counter
from functools import cache
from statistics import median

from fitprof.analysis.derive.measurements import SampledLines
from fitprof.collect.lines import booking, ownership
from fitprof.collect.lines.sampler import Sample, Site
from fitprof.collect.steps.slots import BACKWARD, GRADIENT_WAIT, LOADER, OTHER
from fitprof.record.parts import OPERATORS, PHASES, Line, Stack, StackFrame

_MOST_STACKS, _MOST_DEPTH = 200, 24


class _Row:
    """One line's nanoseconds."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.by_activity: Counter[str] = Counter()
        self.by_call: Counter[tuple[bool, str | None]] = Counter()
        self.own_by_step: Counter[int] = Counter()  # without the operators
        self.by_transform: Counter[str] = Counter()
        self.by_step: Counter[int] = Counter()
        self.repeatable_ns = 0


class LineTable:
    """The samples of one phase, or of one hook. `everything` counts operators as its own work."""

    def __init__(self, phase: str, hook: str | None = None, everything: bool = False) -> None:
        self.phase, self.hook, self._everything = phase, hook, everything
        self.total_ns = 0
        self._source = cache(ownership.source)  # hiding its secrets is slow
        self._rows: dict[tuple[str, int], _Row] = {}
        self._stacks: Counter[tuple[tuple[Site, bool], ...]] = Counter()

    def add(self, sample: Sample, ns: int, step: int = 0) -> None:
        if (booked := booking.book(sample)) is None:
            return
        self.total_ns += ns
        self._stacks[_shown(booked, sample)] += ns
        if booked.owner is not None:
            site = booked.stack[booked.owner]
            row = self._rows.setdefault((site.file, site.line), _Row(site))
            own = self._everything or booked.activity is not OPERATORS
            row.by_activity[booked.activity] += ns
            row.by_call[own, booked.called] += ns
            row.own_by_step[step] += ns * own
            row.by_step[step] += ns
            row.repeatable_ns += ns * booked.repeatable
            row.by_transform.update({booked.through: ns} if booked.through else {})

    def result(self, steps: int = 1) -> SampledLines:
        """`steps` is how many were sampled: a pause in one of them is no line's usual time."""
        return SampledLines(self._lines(steps), self._top_stacks(), self.total_ns / 1e6, steps)

    def _lines(self, steps: int) -> list[Line]:
        found = []
        for row in self._rows.values():
            site, by_step = row.site, [*row.own_by_step.values(), *[0] * steps][:steps]
            usual_ns = sorted([*row.by_step.values(), *[0] * steps][:steps])[steps // 5]
            others = {kind: ns for kind, ns in row.by_activity.items() if kind is not OPERATORS}
            own = 2 * sum(by_step) > sum(row.by_activity.values())
            calls = {name: ns for (is_own, name), ns in row.by_call.items() if is_own == own}
            found.append(
                Line(
                    file=ownership.text(site.file),
                    line=site.line,
                    function=site.function,
                    phase=self.phase,
                    ms=sum(row.by_activity.values()) / 1e6,
                    own_ms=steps * median(by_step) / 1e6,
                    activity=max(others, key=others.__getitem__) if own and others else OPERATORS,
                    called=max(calls, key=calls.__getitem__, default=None),
                    hook=self.hook,
                    transforms_ms={name: ns / 1e6 for name, ns in row.by_transform.items()},
                    added_ms=(sum(row.by_activity.values()) - steps * usual_ns) / 1e6,
                    repeatable_ms=row.repeatable_ns / 1e6,
                    source=self._source(site.file, site.line),
                )
            )
        return found

    def _top_stacks(self) -> list[Stack]:
        def frame(site: Site, users: bool) -> StackFrame:
            if not users:
                return StackFrame(".".join(filter(None, (site.module, site.function))))
            return StackFrame(
                site.function,
                f"{ownership.text(site.file)}:{site.line}",
                self._source(site.file, site.line),
            )

        root = StackFrame(self.hook or self.phase)
        return [
            Stack([root, *(frame(*each) for each in frames)], ns / 1e6)
            for frames, ns in self._stacks.most_common(_MOST_STACKS)
        ]


def table_of(sample: Sample, tables: dict[str, LineTable]) -> LineTable:
    slot = BACKWARD if sample.slot is GRADIENT_WAIT else sample.slot
    if slot not in tables:
        hook = None if slot in PHASES else slot
        tables[slot] = LineTable(OTHER if hook else slot, hook, bool(hook) or slot is LOADER)
    return tables[slot]


def worker_lines(samples: Counter[Sample]) -> SampledLines:
    table = LineTable(LOADER, everything=True)
    for sample, ns in samples.items():
        table.add(sample, ns)
    return table.result()


def _shown(booked: booking.Booked, sample: Sample) -> tuple[tuple[Site, bool], ...]:
    """The user's frames, and what the last of them called. Without any, the innermost frame."""
    if booked.owner is None:
        return ((booked.stack[-1]._replace(line=0), False),) if booked.stack else ()
    frames = [
        (site, True)
        for site in booked.stack[: booked.owner]
        if not ownership.is_framework(site.module, site.file)
    ]
    frames = [*frames[1 - _MOST_DEPTH :], (booked.stack[booked.owner], True)]
    return (*frames, *[(Site("", "", booked.called or "", 0), False)] * bool(booked.called))
