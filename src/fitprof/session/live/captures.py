"""Carries out `fitprof capture` on one rank: it samples a few steps, and traces the next ones."""

import math
import time
from collections.abc import Callable

from fitprof.record.live import Capture, Request
from fitprof.record.parts import Totals
from fitprof.session.collectors import Collectors
from fitprof.session.recorder import StepRecorder
from fitprof.session.scheduler import Scheduler
from fitprof.settings import Settings

MOST_SHARE = 0.05  # of the job's time, for captures, and the same again for stacks
_SAMPLED_S, _SAMPLED_STEPS = 3.0, 2  # in which the order also reaches every rank
_LEAST_PAUSE_S = 2.0


def pause_after(cost_s: float) -> float:
    return max(_LEAST_PAUSE_S, cost_s * (1 / MOST_SHARE - 1))


class Captures:
    """The heartbeat's thread sets `ordered`, and the training thread follows it between steps."""

    def __init__(
        self,
        settings: Settings,
        recorder: StepRecorder,
        scheduler: Scheduler,
        collectors: Collectors,
    ) -> None:
        self.ordered: Capture | None = None
        self.finished, self.next_at = 0, 0.0
        self._settings, self._recorder = settings, recorder
        self._scheduler, self._collectors = scheduler, collectors
        self._begun: tuple[Capture, Totals, float] | None = None

    @property
    def ready(self) -> bool:
        idle = self.ordered is None or self.ordered.number == self.finished
        return idle and time.time() >= self.next_at

    def order(self, request: Request) -> None:
        """On rank 0. The traces have a limit, so that no flood can fill the disk."""
        settings, number = self._settings, self.finished + 1
        steps = min(request.steps or settings.active, settings.max_trace_steps)
        sampled = max(_SAMPLED_STEPS, math.ceil(_SAMPLED_S / self._step_s()))
        first = self._recorder.position().step + 1 + sampled
        self.ordered = Capture(number, first, steps * (number <= settings.max_traces))

    def _step_s(self) -> float:
        recent = self._recorder.recent_steps()
        return recent.total_ms / 1000 if recent else _SAMPLED_S

    def follow(self, deliver: Callable[[], None]) -> None:
        """`deliver` is called once the results are in."""
        if (order := self.ordered) is None or order.number == self.finished:
            return
        recorder = self._recorder
        if self._begun is None or self._begun[0].number != order.number:
            self._begun = (order, recorder.totals.until_now(), self._step_s())
            if order.steps:
                self._scheduler.capture(order.step, order.steps)
            self._collectors.tell(lambda each: each.capture_begins(order.step))
        elif not (self._scheduler.captures or self._collectors.at_work):
            deliver()
            (_, then, step_s), now = self._begun, recorder.totals.until_now()
            spent_s = (
                (now.steps_s or 0.0) + now.profiler_s - (then.steps_s or 0.0) - then.profiler_s
            )
            cost_s = spent_s - (now.steps - then.steps) * max(step_s, self._step_s())
            self.next_at, self.finished = time.time() + pause_after(cost_s), order.number
