"""The device's side of time. The host's is `time.perf_counter_ns`."""

from itertools import pairwise
from typing import Any, Protocol

import torch


class DeviceClock(Protocol):
    """Marks moments in a device's stream of work, and measures between them."""

    def mark(self) -> Any:
        """The moment when the device will have done all the work launched so far."""

    def reached(self, mark: Any) -> bool: ...

    def between_ns(self, first: Any, second: Any) -> float: ...

    def release(self, mark: Any) -> None: ...

    def wait(self) -> None:
        """Synchronises. Never called in a clean step."""


class CudaClock:
    """A pool of CUDA events. ROCm has the same API."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: list[torch.cuda.Event] = []

    def mark(self) -> torch.cuda.Event | None:
        if torch.cuda.is_current_stream_capturing():  # it would become part of the user's graph
            return None
        event = self._free.pop() if self._free else torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def reached(self, mark: torch.cuda.Event) -> bool:
        return bool(mark.query())

    def between_ns(self, first: torch.cuda.Event, second: torch.cuda.Event) -> float:
        return 1e6 * float(first.elapsed_time(second))

    def release(self, mark: torch.cuda.Event) -> None:
        self._free.append(mark)

    def wait(self) -> None:
        torch.cuda.synchronize(self._device)


def clock_for(device: torch.device) -> DeviceClock | None:
    return CudaClock(device) if device.type == "cuda" else None


def durations(clock: DeviceClock, marks: list[tuple[Any, Any]]) -> list[tuple[Any, float]]:
    """From (label, mark) pairs to the device time that ended at each mark. Releases the marks."""
    marks = [(label, mark) for label, mark in marks if mark is not None]
    spans = [(b[0], max(0.0, clock.between_ns(a[1], b[1]))) for a, b in pairwise(marks)]
    for _, mark in marks:
        clock.release(mark)
    return spans
