"""Splits time into slots. Every nanosecond goes to exactly one, so the parts add up."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from fitprof.collect.steps.clock import DeviceClock
from fitprof.collect.steps.slots import APART, IDLE, LOADER, Sighting
from fitprof.collect.steps.step import Step
from fitprof.session.timing.device_times import DeviceTimes, Visit

_MOST_PENDING = 512  # steps that the device has yet to finish
_MOST_SIGHTINGS = 4096


def now_ns() -> int:
    return time.perf_counter_ns()


class SlotTimer:
    """A stopwatch that gives all time to the current slot. `observer` hears while `observed`."""

    def __init__(
        self,
        clock: DeviceClock | None,
        observer: Callable[[str], None],
        on_clock_error: Callable[[Exception], None],
    ) -> None:
        self._observer, self._on_clock_error, self.observed = observer, on_clock_error, False
        self.clock, self._device = clock, DeviceTimes(clock) if clock else None
        self.slot = IDLE
        self.step: Step | None = None
        self.apart: defaultdict[str, float] = defaultdict(float)
        self.stack: list[tuple[str, str]] = []  # each entered slot, and the one that it interrupted
        self.now = time.perf_counter_ns
        self.since = self.now()
        self._spent: defaultdict[str, float] = self.apart
        self._visits: list[Visit] | None = None
        self.pending: deque[Step] = deque()  # closed, and not yet booked
        self._sightings: deque[Sighting] = deque(maxlen=_MOST_SIGHTINGS)

    def switch(self, slot: str, ends_step: bool = False) -> None:
        now = self.now()
        self._spent[self.slot] += now - self.since
        self.since = now
        if self._visits is not None and (ends_step or slot != self.slot):
            self._leave(slot, ends_step)
        self.slot = slot
        if self.observed:
            self._observer(slot)

    def _leave(self, following: str, ends_step: bool = False) -> None:
        assert self._device is not None and self._visits is not None
        try:
            self._visits.append(self._device.leave(self.slot, following, self.since, ends_step))
        except RuntimeError as error:
            self._lose_clock(error)

    def push(self, slot: str) -> None:
        self.stack.append((slot, self.slot))
        self.switch(slot)

    def pop(self, slot: str, then: str | None = None) -> None:
        """Goes back to the slot that it interrupted. Also leaves what an exception left open."""
        stack = self.stack
        if (stack and stack[-1][0] == slot) or slot in dict(stack):
            while (top := stack.pop())[0] != slot:
                pass
            self.switch(then or top[1])

    def split(self) -> None:
        """Books the time so far. A later `relabel` does not reach it."""
        now = self.now()
        self._spent[self.slot] += now - self.since
        self.since = now
        if self._visits is not None:
            self._leave(self.slot)

    def relabel(self, slot: str, since: int) -> None:
        """The time since the last switch or split, and not before `since`, is another slot's."""
        if since > self.since:
            self._spent[self.slot] += since - self.since
            self.since = since
        self.slot = slot
        while self._sightings and self._sightings[-1].at_ns >= self.since:
            self._sightings.pop().slot = slot

    def sight(self) -> Sighting:
        """For a sampler's thread."""
        self._sightings.append(seen := Sighting(self.slot, self.now()))
        return seen

    def move(self, source: str, target: str) -> None:
        self._spent[target] += self._spent.pop(source, 0.0)

    def open(self, step: Step, slot: str) -> None:
        self.switch(slot)
        step.spent = self._spent = defaultdict(float)
        step.began_ns, self.step = self.since, step  # last, since other threads read it
        if self._device is not None:
            try:
                step.visits = self._visits = self._device.begin(step.index, self.since)
            except RuntimeError as error:
                self._lose_clock(error)

    def close(self, slot: str) -> Step | None:
        self.stack.clear()
        self.switch(slot, ends_step=True)
        step, self.step, self._visits, self._spent = self.step, None, None, self.apart
        if step is not None:
            step.ended_ns = self.since
            for name in () if APART.isdisjoint(step.spent) else APART.intersection(step.spent):
                self.apart[name] += step.spent.pop(name)
        return step

    def finished(self, flush: bool = False) -> Iterator[Step]:
        """The pending steps whose device work is done, with the device's times. Never waits.

        With `flush` it gives the others too, with no times.
        """
        pending = self.pending
        while pending:
            step = pending[0]
            if step.visits is not None:
                spent = self._device_times(step.visits)
                if spent is None and self._device is not None:
                    if not flush and len(pending) <= _MOST_PENDING:
                        return
                    self._device.skip()
                step.visits, step.host_loader_ns = None, step.spent.get(LOADER, 0.0)
                step.spent = {slot: spent.get(slot, 0.0) for slot in step.spent} if spent else {}
            yield pending.popleft()

    def _device_times(self, visits: list[Visit]) -> dict[str, float] | None:
        try:
            return self._device.read(visits) if self._device else None
        except RuntimeError as error:
            self._lose_clock(error)
            return None

    def _lose_clock(self, error: RuntimeError) -> None:
        """After an earlier kernel's fault, which the user will meet too."""
        self.release_clock()
        self._on_clock_error(error)

    def release_clock(self) -> None:
        """A CUDA event that is left as garbage aborts a forked loader worker that collects it."""
        self._visits = self.clock = self._device = None
        for step in filter(None, (self.step, *self.pending)):
            step.visits = step.visits and []
