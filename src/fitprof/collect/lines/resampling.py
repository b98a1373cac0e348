"""Samples lines again in the course of a run, so sparsely that those steps stay clean."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from fitprof.allowance import Allowance
from fitprof.analysis.derive.measurements import Resampling, SampledLines
from fitprof.collect.lines.sampler import Sample, Sampler
from fitprof.collect.lines.table import LineTable, table_of, worker_lines
from fitprof.collect.protocol import Context
from fitprof.collect.steps.slots import APART_MARK
from fitprof.collect.steps.step import CAPTURE

PACE, CHANGE = "pace", "change"  # what it samples for, besides a capture
_INTERVAL_S = 0.01
_LONGEST_S = {PACE: 10.0, CHANGE: 60.0, CAPTURE: 60.0}
_CHANGE_S, _CHANGE_STEPS = 3.0, 2  # at least
_CHANGES_AT_ONCE, _THEN_EVERY_S = 5, 300.0
_MOST_KEPT, _MOST_ROWS = 40, 30


class _Open(NamedTuple):
    """The sampling that is under way."""

    reason: str
    step: int
    began_at: float
    until_step: int


class Resampler:
    """`outside` gets the samples between the steps. `tables` has those of all other times."""

    def __init__(self, context: Context, outside: Callable[[Sample, int], None]) -> None:
        self.tables: dict[str, LineTable] = {}
        self.reason: str | None = None
        self._sampler = Sampler(context.sight, _INTERVAL_S, context.run.device.type != "cpu")
        self._workers, self._last_step, self._outside = context.workers, context.last_step, outside
        self._save_soon = context.save_soon
        self._allowance = Allowance(_CHANGES_AT_ONCE, _THEN_EVERY_S)
        self._open: _Open | None = None
        self._kept: deque[Resampling] = deque(maxlen=_MOST_KEPT)
        self._captured: list[Resampling] = []  # the last one; a flood must not displace the others

    @property
    def running(self) -> bool:
        return self._sampler.running

    @property
    def results(self) -> list[Resampling]:
        return sorted([*self._kept, *self._captured], key=lambda each: each.step)

    def _next_step(self) -> int:
        step = self._last_step()
        return step.index + 1 if step else 0

    def may_follow_change(self) -> bool:
        return self._allowance.take(time.monotonic())

    def start(self, reason: str, until_step: int = 0) -> None:
        """Between two steps."""
        self.end()
        step = self._next_step()
        until_step = step + _CHANGE_STEPS if reason is CHANGE else until_step
        self.reason, self._open = reason, _Open(reason, step, time.monotonic(), until_step)
        self._workers.sample_again(_LONGEST_S[reason])
        self._sampler.start(longest_s=_LONGEST_S[reason])

    def end_if_due(self) -> None:
        """Between two steps, so that each phase gets its true share."""
        if (now := self._open) is not None:
            least_s = _CHANGE_S * (now.reason is CHANGE)
            enough = (
                self._next_step() >= now.until_step and time.monotonic() - now.began_at >= least_s
            )
            if not self.running or (enough and now.reason is not PACE):
                self.end()

    def end(self) -> None:
        self._sampler.stop()
        ended, self._open, self.reason = self._open, None, None
        if ended is None:
            return
        tables: dict[str, LineTable] = {}
        for sample, ns in self._sampler.take().items():
            if sample.slot.startswith(APART_MARK):
                self._outside(sample, ns)
            else:
                table_of(sample, tables).add(sample, ns)
                table_of(sample, self.tables).add(sample, ns)
        found = Resampling(
            ended.step,
            self._next_step(),
            {slot: _slowest(table.result()) for slot, table in tables.items()},
            _slowest(worker_lines(self._workers.take_later_samples())),
        )
        if ended.reason is CAPTURE:
            self._captured = [found]
        else:
            self._kept.append(found)
        self._save_soon()

    def stop(self) -> None:
        self._sampler.stop()


def _slowest(table: SampledLines) -> SampledLines:
    lines = sorted(table.lines, key=lambda line: -line.ms)
    return table._replace(lines=lines[:_MOST_ROWS], stacks=table.stacks[:_MOST_ROWS])
