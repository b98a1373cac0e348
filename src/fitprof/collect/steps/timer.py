"""Splits time into slots. Every nanosecond goes to exactly one, so the parts add up."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

from fitprof.collect.steps.clock import DeviceClock, durations

LOADER, TRANSFER, FORWARD, BACKWARD = "loader", "transfer", "forward", "backward"
OPTIMIZER, OTHER = "optimizer", "other"
# These belong to no step. Any further slot is a named hook, and a part of `other`.
STARTUP, VALIDATION, CHECKPOINT = "(startup)", "(validation)", "(checkpoint)"
PROFILER, IDLE = "(profiler)", "(idle)"
_APART = frozenset((STARTUP, VALIDATION, CHECKPOINT, PROFILER, IDLE))
WARMUP_STEPS = 2
_MOST_PENDING = 512  # steps that the device has yet to finish


class Step:
    """One batch's pass through the loop. What is mostly unchanged is a default of the class."""

    spent: dict[str, float]
    marks: list[tuple[str, Any]] | None = None
    host_loader_ns: float | None = None
    batch: Any = None
    backward_passes = fetches = epoch = 0
    stepped = False  # it ran the optimizer, and did not only accumulate gradients
    edge = False  # its fetch started or ended a loader
    prefetched = False  # an earlier step fetched its batch
    countable = True  # a trace would show all of its work
    trial = False  # fitprof first runs it on the side
    watched = instrumented = traced = ran = cut_short = False

    def __init__(self, index: int) -> None:
        self.index = self.logging_step = index

    @property
    def clean(self) -> bool:
        return self.index >= WARMUP_STEPS and not (self.instrumented or self.edge)


class SlotTimer:
    """A stopwatch that gives all time to the current slot. `observer` hears while `observed`."""

    def __init__(
        self,
        clock: DeviceClock | None,
        observer: Callable[[str], None],
        on_clock_error: Callable[[Exception], None],
    ) -> None:
        self._observer, self._on_clock_error, self.observed = observer, on_clock_error, False
        self.clock = clock
        self.slot = IDLE
        self.step: Step | None = None
        self.apart: defaultdict[str, float] = defaultdict(float)
        self.stack: list[tuple[str, str]] = []  # each entered slot, and the one that it interrupted
        self.now = time.perf_counter_ns
        self.since = self.now()
        self._spent: defaultdict[str, float] = self.apart
        self._marks: list[tuple[str, Any]] | None = None
        self.pending: deque[Step] = deque()  # closed, and not yet booked

    def switch(self, slot: str) -> None:
        now = self.now()
        self._spent[self.slot] += now - self.since
        self.since = now
        if self._marks is not None and slot != self.slot:
            self._mark()
        self.slot = slot
        if self.observed:
            self._observer(slot)

    # These two are most of a step's events. Where only the host's clock is read, they do the work
    # of `switch` themselves: a call costs more than that work.

    def enter_phase(self, slot: str) -> None:
        """`push`, if a step is open."""
        if self.step is not None:
            self.stack.append((slot, self.slot))
            if self._marks is None and not self.observed:
                now = self.now()
                self._spent[self.slot] += now - self.since
                self.since, self.slot = now, slot
            else:
                self.switch(slot)

    def leave_phase(self, slot: str, raised: type | None = None) -> None:
        """`pop`, as the end of a span."""
        stack = self.stack
        if stack and stack[-1][0] is slot and self._marks is None and not self.observed:
            now = self.now()
            self._spent[self.slot] += now - self.since
            self.since, self.slot = now, stack.pop()[1]
        else:
            self.pop(slot)

    def _mark(self) -> None:
        assert self.clock is not None and self._marks is not None
        try:
            self._marks.append((self.slot, self.clock.mark()))
        except RuntimeError as error:
            self._lose_clock(error)

    def push(self, slot: str) -> None:
        self.stack.append((slot, self.slot))
        self.switch(slot)

    def pop(self, slot: str) -> None:
        """Also leaves what an exception left open above it."""
        stack = self.stack
        if (stack and stack[-1][0] == slot) or any(entered == slot for entered, _ in stack):
            while (top := stack.pop())[0] != slot:
                pass
            self.switch(top[1])

    def split(self, slot: str | None = None) -> None:
        """Books the time so far, to `slot` if one is given. A later `relabel` does not reach it."""
        now = self.now()
        self._spent[slot or self.slot] += now - self.since
        self.since = now
        if self._marks is not None and slot is None:
            self._mark()

    def relabel(self, slot: str, since: int = 0) -> None:
        """The time since the last switch or split, and not before `since`, is another slot's."""
        if since > self.since:
            self._spent[self.slot] += since - self.since
            self.since = since
        self.slot = slot

    def move(self, source: str, target: str) -> None:
        self._spent[target] += self._spent.pop(source, 0.0)

    def open(self, step: Step, slot: str) -> None:
        self.switch(slot)
        self.step = step
        step.spent = self._spent = defaultdict(float)
        if self.clock is not None:
            step.marks = self._marks = []
            self._mark()

    def close(self, slot: str) -> Step | None:
        self.stack.clear()
        self.switch(slot)
        step, self.step, self._marks, self._spent = self.step, None, None, self.apart
        if step is not None and not _APART.isdisjoint(step.spent):
            for name in _APART.intersection(step.spent):
                self.apart[name] += step.spent.pop(name)
        return step

    def finished(self) -> Iterator[Step]:
        """The pending steps whose device work is done, with the device's times. Never waits."""
        pending = self.pending
        while pending:
            step = pending[0]
            if step.marks is not None and not self._take_device_times(step, step.marks):
                if self.clock is not None and len(pending) <= _MOST_PENDING:
                    return
                step.instrumented = True
            yield pending.popleft()

    def _take_device_times(self, step: Step, marks: list[tuple[str, Any]]) -> bool:
        clock, real = self.clock, [mark for _, mark in marks if mark is not None]
        try:
            if clock is None or not all(map(clock.reached, reversed(real))):
                return False
            spans = durations(clock, marks)
        except RuntimeError as error:
            self._lose_clock(error)
            return False
        step.host_loader_ns, step.spent = (
            step.spent.get(LOADER, 0.0),
            dict.fromkeys(step.spent, 0.0),
        )
        for slot, ns in spans:
            if slot in step.spent:
                step.spent[slot] += ns
        return True

    def _lose_clock(self, error: RuntimeError) -> None:
        """After an earlier kernel's fault, which the user will meet too."""
        self._marks = self.clock = None
        self._on_clock_error(error)
