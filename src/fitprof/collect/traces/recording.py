"""One torch profile, from its start to its exported file."""

import gzip
import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from fitprof import host
from fitprof.collect import annotations
from fitprof.collect.steps.clock import DeviceClock
from fitprof.collect.traces.analysis_queue import remove
from fitprof.private import profiler_api
from fitprof.settings import Settings

# A mean event, as measured under torch 2.14. Ending the recording then takes up to 4 KB for each.
_RECORDED_BYTES, _EXPORTED_BYTES = 330, 500
_QUICKEST_S = 0.5e-6  # for an event; a loop of tiny operators takes about 1 µs for each
_LEAST_EVENTS = 100


class _ThisThread(threading.local):
    """The recording that runs in this thread."""

    recording: "Recording | None" = None


_this_thread = _ThisThread()


def _stop_before_fork() -> None:
    """A worker forked during a recording would record for good, and cannot safely stop that."""
    if _this_thread.recording is not None:
        _this_thread.recording.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_stop_before_fork)


def other_profilers() -> tuple[bool, bool]:
    """Whether any exists, and whether one is in use.

    A second profiler silently cancels the first, whose export then crashes the process.
    """
    if profiler_api.profiler_recording() or profiler_api.profiler_on_this_thread():
        return True, True
    found = profiler_api.profilers()
    return bool(found), any(map(profiler_api.in_use, found))


def activities(settings: Settings, device: torch.device) -> list[ProfilerActivity]:
    """Those that were asked for and that this machine can record."""
    names = settings.activities or ["cpu", device.type]
    wanted = (getattr(ProfilerActivity, name.upper(), None) for name in dict.fromkeys(names))
    supported = torch.profiler.supported_activities()
    usable = [a for a in wanted if a is not None and a in supported]
    return [a for a in usable if a != ProfilerActivity.CUDA or torch.cuda.is_available()]


class Recording:
    """A stretch of a window. It is dropped whole if it passes `max_trace_events`.

    It is `alone` if no other profiler object exists as it is made.
    """

    def __init__(
        self, settings: Settings, device: torch.device, clock: DeviceClock | None, alone: bool
    ) -> None:
        self._alone = alone
        self.complete, self._clock = True, clock  # the device had done its work at the stop
        self.state = "new"  # then running, and at last stopped, dropped or displaced
        self.events = 0
        profiler_api.TRACING.check()
        self.profile = profiler_api.new_profiler(
            activities=activities(settings, device),
            record_shapes=settings.record_shapes,
            profile_memory=settings.profile_memory,
            with_stack=settings.with_stack,
            with_flops=settings.with_flops,
        )
        self._most_events = settings.max_trace_events
        self._profilers = 0
        self._undo = ExitStack()
        self._counted_at, self._heap_bytes = 0.0, 0

    def start(self) -> None:
        profiler_api.start_recording(self.profile)
        self.state, _this_thread.recording = "running", self
        if self.profile.profile_memory:
            self._undo.callback(profiler_api.hush_allocator())
        self._undo.callback(profiler_api.show_custom_ops())
        profiler_api.mark_recording()
        self._profilers = profiler_api.profiler_count()
        self._counted_at, self._heap_bytes = time.monotonic(), host.heap_bytes() or 0

    def count_events(self, others_bytes: float, at_least: int) -> int:
        """Roughly, those since the last count. torch tells no count, so it goes by their memory.

        `others_bytes` is how much else the heap may have gained meanwhile. `at_least` holds when
        the heap tells too little: other memory was freed, or the allocator is not glibc's. Work
        without gradients then goes uncounted. With `with_stack=True` or `record_shapes=False`,
        events are smaller, and a trace can hold about twice its limit. A step that proves too large
        holds about 400 bytes an event until it ends.
        """
        now, heap_bytes = time.monotonic(), host.heap_bytes() or 0
        by_memory = (heap_bytes - self._heap_bytes - others_bytes) / _RECORDED_BYTES
        new = int(max(at_least, min(by_memory, (now - self._counted_at) / _QUICKEST_S)))
        self._counted_at, self._heap_bytes = now, heap_bytes
        self.events += new
        return new

    def displaced(self, look_closely: bool = False) -> bool:
        marked = bool(self._profilers)
        if (
            marked and profiler_api.unmarked_recording()
        ) or not profiler_api.profiler_on_this_thread():
            return True
        # One that existed before can be prepared anew with no change in the count.
        suspect = profiler_api.profiler_count() != self._profilers or (
            look_closely and not self._alone
        )
        found = profiler_api.profilers() if suspect else ()
        return any(profiler_api.in_use(each) for each in found if each is not self.profile.profiler)

    def stop(self, keep: bool = True, before: Callable[[], None] | None = None) -> None:
        """`before` is called just before a stop that keeps the events."""
        if self.state != "running":
            return
        _this_thread.recording, self.complete = None, self._clock is None
        try:
            annotations.end_all()
            if self.displaced(look_closely=True):
                self.state = "displaced"
                profiler_api.abandon_profiler(self.profile)
            else:
                self._end(keep and self.events <= self._most_events, before)
        finally:  # whatever has failed, no recording may stay on
            if self.state == "running":
                self.state = "dropped"
                if profiler_api.profiler_on_this_thread():
                    profiler_api.discard_recording(self.profile, rest=not self._blocks())
                profiler_api.abandon_profiler(self.profile)
            self._undo.close()

    def _blocks(self) -> bool:
        """Whether a stop would wait for the device: ROCm's tracer synchronises."""
        return bool(torch.version.hip) and not self.complete

    def _end(self, keep: bool, before: Callable[[], None] | None) -> None:
        if self._clock is not None:
            with suppress(RuntimeError):  # a kernel's fault, which the user will meet too
                self.complete = self._clock.wait()
        blocks = self._blocks()
        if keep and not blocks:
            if before is not None and self.complete:
                before()
            profiler_api.stop_recording(self.profile, synchronise=self._clock is None)
        else:
            profiler_api.discard_recording(self.profile, rest=not blocks)
        self.state = "stopped" if keep and not blocks else "dropped"

    def export(self, file: Path) -> None:
        host.require_room(file.parent, max(self.events, _LEAST_EVENTS) * _EXPORTED_BYTES)
        try:
            self.profile.export_chrome_trace(str(file))
        finally:
            remove([file.with_name(f"{file.name}.tmp")])
        if not file.exists():  # torch says nothing when it cannot write
            raise OSError(f"the trace could not be written to {file.parent}")

        # A trace can be exported only once, and handlers such as TensorBoard's export it too.
        def copy(path: str, **_: object) -> None:
            opener = gzip.open if str(path).endswith(".gz") else open
            with file.open("rb") as source, opener(path, "wb") as target:
                shutil.copyfileobj(source, target)

        self.profile.export_chrome_trace = copy  # type: ignore[assignment, method-assign]

    def release(self, handed_out: bool) -> None:
        """Frees the events now. The profile refers to itself, and would wait for the collector."""
        if not handed_out:
            self.profile.profiler = None
        del self.profile
        host.trim_heap()
