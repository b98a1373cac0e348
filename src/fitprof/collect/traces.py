"""Records trace windows: on the schedule, on request, and when steps slow down."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from fitprof.analysis.traces.names import PHASE_ANNOTATION, RECORDING_ANNOTATION, STEP_ANNOTATION
from fitprof.collect import annotations, schedule
from fitprof.collect.memory import StandingMemory
from fitprof.collect.packer import Job, Packer, remove
from fitprof.collect.recording import Recording, activities, another_profiler
from fitprof.collect.step_size import StepSize
from fitprof.collect.timer import Step
from fitprof.record.parts import PHASES, Trace
from fitprof.settings import Settings

MAX_SLOWDOWN_TRACES = 3
_KEPT_OPERATORS = 200
_BESIDE_ANOTHER = "another torch profiler is in use, and two at once would crash the process"


class Host(Protocol):
    def trace_folder(self) -> Path: ...

    def warn(self, message: str) -> None: ...

    def trace_exported(self, profile: torch.profiler.profile) -> None: ...

    def trace_analysed(self, trace: Trace) -> None: ...


@dataclass
class Window:
    """The steps of one trace file. Its recording pauses between epochs and for validation."""

    reason: str
    first_step: int
    steps_left: int
    standing: StandingMemory | None
    recording: Recording | None = None
    recorded: list[Step] = field(default_factory=list)  # by the recording that is not yet exported
    unbroken_steps: int = 0  # since it began, or since a validation freed memory unseen
    most_unbroken_steps: int = 0
    exported_events: int = 0
    raws: list[Path] = field(default_factory=list)
    cut_steps: list[int] = field(default_factory=list)


class Tracer:
    def __init__(self, settings: Settings, trainer: Any, host: Host, quiet: bool) -> None:
        self.traces: list[Trace] = []
        self.notes: list[str] = []
        self.cpu_peaks: list[int] = []
        self.whole_steps: dict[int, Step] = {}  # the traced ones, by index
        self.window: Window | None = None
        self.packer = Packer()
        self._settings, self._trainer, self._host = settings, trainer, host
        self._device = trainer.strategy.root_device
        self._scheduled = settings.trace and not quiet
        self._blocked: str | None = None
        self.requests: list[tuple[str, int]] = []
        self._windows = self._slowdowns = 0
        self._cut_cycle: int | None = None  # the scheduled window that was closed early
        self._size = StepSize(trainer.lightning_module, trainer.optimizers)
        self._budget, self._over_budget = f"max_trace_events={settings.max_trace_events}", False
        self._exported: dict[str, tuple[Window, int | None]] = {}
        self._step_range: Any = None
        self._phase_range: Any = None
        self._phase = ""
        self._warmed = self._device.type == "cpu"

    def block(self, reason: str = _BESIDE_ANOTHER) -> None:
        if self._blocked is None:
            self._blocked = reason
            self._host.warn(f"fitprof records no trace from here on: {reason}.")

    def request(self, reason: str, steps: int) -> None:
        if reason == "slowdown":
            self._slowdowns += 1
        if reason != "slowdown" or self._slowdowns <= MAX_SLOWDOWN_TRACES:
            self.requests = [*self.requests[: self._settings.max_traces], (reason, steps)]

    def step_begins(self, step: Step, epoch: int) -> None:
        if self._blocked:
            return
        action = self._action(epoch if self._settings.by_epoch else step.index)
        if action is schedule.WARMUP and not self._settings.by_epoch:
            step.instrumented = True
            self._warm_up()
        self._size.step_begins(step, self.window is None and action is not schedule.WAIT)
        recording = self.window and self.window.recording
        if recording and recording.displaced():
            self._close()
        if self.window is None and not self._blocked:
            if action in (schedule.RECORD, schedule.RECORD_LAST):
                self._open("schedule", step, self._settings.max_trace_steps)
            elif self.requests:
                reason, steps = self.requests.pop(0)
                self._open(reason, step, min(steps, self._settings.max_trace_steps))
        if self.window is not None and self.window.recording is None:
            if self._size.least_events > self._settings.max_trace_events:
                self._step_too_large(f"over {self._size.least_events:,}")
                self._cut(step, epoch)
            else:
                self._resume(self.window)
        if self.window is not None:
            step.instrumented = step.traced = True
            self._step_range = annotations.begin(f"{STEP_ANNOTATION}{step.index}")

    def idle(self, step: int, epoch: int) -> bool:
        """Whether the schedule has nothing more to do."""
        settings = self._settings
        cycle = self._cycle(epoch if settings.by_epoch else step)
        over = cycle >= settings.repeat if settings.repeat else self._windows >= settings.max_traces
        return self.window is None and (over or not self._scheduled or self._blocked is not None)

    def _action(self, position: int) -> str:
        settings = self._settings
        endless = settings.repeat == 0 and self._windows >= settings.max_traces
        if not self._scheduled or (endless and self.window is None):
            return schedule.WAIT
        action = schedule.action(settings, position)
        return schedule.WAIT if self._cycle(position) == self._cut_cycle else action

    def _cycle(self, position: int) -> int:
        settings = self._settings
        return (position - settings.skip_first) // (
            settings.wait + settings.warmup + settings.active
        )

    def slot_begins(self, slot: str) -> None:
        phase = slot if slot in PHASES[:-1] else ""
        if phase != self._phase:
            annotations.end(self._phase_range)
            self._phase = phase
            self._phase_range = annotations.begin(PHASE_ANNOTATION + phase) if phase else None

    def step_ended(self, step: Step, ran: bool, epoch: int) -> None:
        window, settings = self.window, self._settings
        if window is None:
            return
        self.slot_begins("")
        annotations.end(self._step_range)
        recording, most_events = window.recording, settings.max_trace_events
        assert recording is not None
        window.recorded += [step] * ran
        window.steps_left -= ran
        if recording.state == "running":
            events = recording.count_events(self._size.others_growth(step))
        else:
            events = 0
            window.cut_steps += [step.index] * ran
            self._note("A traced step forked a process, so its trace ends at that point.")
            self.pause()
        position = epoch if settings.by_epoch else step.index
        ends = ran and not settings.by_epoch and self._action(position) is schedule.RECORD_LAST
        if events > most_events:
            self._step_too_large(f"about {round(events, -3):,}")
        if (window.reason == "schedule" and ends) or (
            window.reason != "schedule" and window.steps_left <= 0
        ):
            self._close()
        elif window.steps_left <= 0:
            self._note(
                f"A trace was closed at its limit, max_trace_steps={settings.max_trace_steps}."
            )
            self._cut(step, epoch)
        elif events and window.exported_events + recording.events + events > most_events:
            if events <= most_events:
                self._note(f"A trace was closed early, at its limit, {self._budget}.")
            self._cut(step, epoch)

    def _step_too_large(self, events: str) -> None:
        self._over_budget = True
        self._note(
            f"A step was not traced: it has {events} events, past {self._budget}. Raise that to "
            "trace it. Each event takes 4 KB of memory for a moment."
        )

    def _cut(self, step: Step, epoch: int) -> None:
        """Closes the window before its time, and has the schedule leave the rest of it alone."""
        if self.window is not None and self.window.reason == "schedule":
            self._cut_cycle = self._cycle(epoch if self._settings.by_epoch else step.index)
        self._close()

    def epoch_ended(self, epoch: int) -> None:
        scheduled = self.window is not None and self.window.reason == "schedule"
        if scheduled and self._settings.by_epoch and self._action(epoch) is schedule.RECORD_LAST:
            self._close()
        self.pause()

    def _note(self, text: str) -> None:
        self.notes += [text] * (text not in self.notes)

    def _warm_up(self) -> None:
        """Pays for loading the device's tracing library before the steps that count."""
        if not self._warmed and self.window is None and not another_profiler():
            self._warmed = True
            recording = Recording(self._settings, self._device, self._settings.max_trace_events)
            recording.start()
            recording.stop()

    def _open(self, reason: str, step: Step, steps: int) -> None:
        settings = self._settings
        if not activities(settings, self._device):
            self.block(f"this machine cannot record activities={settings.activities}")
            return
        standing = None
        if settings.profile_memory and self._device.type == "cpu":
            standing = StandingMemory(self._trainer.lightning_module, self._trainer.optimizers)
        self._windows += reason == "schedule"
        self.window = Window(reason, step.index, steps, standing)
        if settings.repeat == 0 and self._windows >= settings.max_traces:
            self._note(
                f"Tracing on the schedule ends at its limit, max_traces={settings.max_traces}."
            )

    def _resume(self, window: Window) -> None:
        if another_profiler():
            self.block()
            self._close()
        else:
            window.recording = Recording(
                self._settings, self._device, self._settings.max_trace_events
            )
            window.recording.start()
            if not window.unbroken_steps:
                annotations.end(annotations.begin(RECORDING_ANNOTATION))

    def pause(self) -> None:
        """Ends the open window's recording. The window's next step starts another."""
        window = self.window
        if window is None or window.recording is None:
            return
        recording, steps = window.recording, window.recorded
        recording.stop(keep=bool(steps) or not recording.events)
        window.recording, window.recorded = None, []
        handed_out = False
        try:
            if recording.state == "displaced":
                self.block()
            elif recording.state == "stopped" and steps:
                raw = f".{self._stem(window)}.{len(window.raws):04d}.raw"
                window.raws.append(self._host.trace_folder() / raw)
                recording.export(window.raws[-1])
                window.unbroken_steps += len(steps)
                window.most_unbroken_steps = max(window.most_unbroken_steps, window.unbroken_steps)
                window.exported_events += recording.events
                whole = (s for s in steps if not (s.cut_short or s.index in window.cut_steps))
                self.whole_steps |= {step.index: step for step in whole}
                handed_out = self._settings.on_trace_ready is not None
                self._host.trace_exported(recording.profile)
            elif steps and not self._over_budget:
                self._over_budget = True
                self._note(f"A trace was dropped, since its last step took it past {self._budget}.")
        finally:
            recording.release(handed_out)

    def validation_begins(self) -> None:
        self.pause()
        if self.window is not None:
            self.window.unbroken_steps = 0

    def _stem(self, window: Window) -> str:
        return f"rank{self._trainer.global_rank}.{window.first_step:09d}"

    def _close(self) -> None:
        self.pause()
        window, self.window = self.window, None
        if window is not None and window.raws:
            target = window.raws[0].with_name(f"{self._stem(window)}.pt.trace.json.gz")
            self.packer.jobs.append(Job(window.raws, target, window.cut_steps, time.monotonic()))
            # Gradients from before the trace are freed unseen, so its first step is not whole.
            whole = window.most_unbroken_steps > 1 and not window.cut_steps
            standing = window.standing.bytes_left() if window.standing and whole else None
            self._exported[target.name] = (window, standing)

    def poll(self) -> None:
        self._take(self.packer.poll())

    def finish(self) -> None:
        self._close()
        self._take(self.packer.drain())

    def abandon(self) -> None:
        window, self.window = self.window, None
        self.packer.abandon()
        if window is not None:
            remove(window.raws)
            if window.recording is not None:
                window.recording.stop(keep=False)

    def _take(self, analysed: Iterator[Trace]) -> None:
        for trace in analysed:
            window, standing = self._exported.pop(trace.file)
            trace.rank, trace.reason = self._trainer.global_rank, window.reason
            trace.first_step = window.first_step
            if standing is not None and "peak_cpu_bytes" in trace.figures:
                self.cpu_peaks.append(standing + int(trace.figures["peak_cpu_bytes"]))
            self._host.trace_analysed(trace)
            trace.operators = trace.operators[: max(_KEPT_OPERATORS, self._settings.table_rows)]
            self.traces.append(trace)

    def why_none(self, steps: int, epochs: int) -> str:
        settings = self._settings
        if self._blocked:
            return self._blocked
        if not settings.trace:
            return "trace=False"
        if self._trainer.fast_dev_run:
            return "fast_dev_run is too short for one"
        if not steps:
            return "no step ran, as when a finished run is resumed"
        if self._over_budget:
            return f"the steps pass {self._budget}"
        short = schedule.shortfall(settings, epochs if settings.by_epoch else steps)
        return short or "its window held no whole step"
