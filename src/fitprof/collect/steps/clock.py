"""The device's side of time. The host's is `time.perf_counter_ns`."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, Protocol

import torch

_POLL_S, _SHORT_WAIT_S = 0.0005, 1.0


class DeviceClock(Protocol):
    """Marks moments in a device's stream of work, and measures between them."""

    deadline: float  # by `time.monotonic`; no wait lasts past it

    def mark(self) -> Any:
        """The moment when the device will have done all the work launched so far, or None."""

    def reached(self, mark: Any) -> bool: ...

    def between_ns(self, first: Any, second: Any) -> float | None:
        """None until the device has reached both."""

    def wait(self) -> bool:
        """Returns whether the device has done its work. Never called in a clean step."""


class CudaClock:
    """CUDA events. ROCm has the same API."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.deadline = device, math.inf

    def mark(self) -> torch.cuda.Event | None:
        if torch.cuda.is_current_stream_capturing():  # it would become part of the user's graph
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def reached(self, mark: torch.cuda.Event) -> bool:
        return not torch.cuda.is_current_stream_capturing() and bool(mark.query())

    def between_ns(self, first: torch.cuda.Event, second: torch.cuda.Event) -> float | None:
        return 1e6 * first.elapsed_time(second) if first.query() and second.query() else None

    def wait(self) -> bool:
        """It polls. Neither Ctrl-C nor a deadline could end a synchronisation."""
        mark = self.mark()
        while mark is not None and not self.reached(mark):
            if time.monotonic() > self.deadline:
                return False
            time.sleep(_POLL_S)
        return mark is not None


def clock_for(device: torch.device) -> DeviceClock | None:
    return CudaClock(device) if device.type == "cuda" else None


@contextmanager
def short_waits(clock: DeviceClock | None) -> Iterator[None]:
    """For what may follow an exception: the device may be stuck, so no wait for it lasts."""
    if clock is None:
        yield
        return
    before, clock.deadline = clock.deadline, time.monotonic() + _SHORT_WAIT_S
    try:
        yield
    finally:
        clock.deadline = before


def durations(clock: DeviceClock, marks: list[Any]) -> list[float] | None:
    """The device's time from each mark to the next, or None if it has yet to reach one.

    A mark on an idle side stream, as FSDP has, lies in the past. No time is counted twice for that.
    """
    spans, behind_ns = [], 0.0
    for first, second in pairwise(marks):
        if (ns := clock.between_ns(first, second)) is None:
            return None
        spans.append(max(0.0, ns - behind_ns))
        behind_ns = max(0.0, behind_ns - ns)
    return spans
