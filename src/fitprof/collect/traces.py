"""Records trace windows: on the schedule, on request, and when steps slow down."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import torch

from fitprof.analysis.traces.names import PHASE_ANNOTATION
from fitprof.collect import annotations, schedule
from fitprof.collect.memory import StandingMemory
from fitprof.collect.packer import Job, Packer
from fitprof.collect.timer import Step
from fitprof.collect.window import Window, activities, another_profiler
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


class Tracer:
    def __init__(self, settings: Settings, trainer: Any, host: Host, quiet: bool) -> None:
        self.traces: list[Trace] = []
        self.notes: list[str] = []
        self.cpu_peaks: list[int] = []
        self.window: Window | None = None
        self.packer = Packer()
        self._settings, self._trainer, self._host = settings, trainer, host
        self._device = trainer.strategy.root_device
        self._scheduled = settings.trace and not quiet
        self._blocked: str | None = None
        self.requests: list[tuple[str, int]] = []
        self._steps_left = self._windows = self._slowdowns = 0
        self._cut_cycle: int | None = None  # the scheduled window that was closed early
        self._standing: StandingMemory | None = None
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
        if self.window is not None and self.window.displaced():
            self._close()
        if self.window is None and not self._blocked:
            if action in (schedule.RECORD, schedule.RECORD_LAST):
                self._open("schedule", step, self._settings.max_trace_steps)
            elif self.requests:
                reason, steps = self.requests.pop(0)
                self._open(reason, step, min(steps, self._settings.max_trace_steps))
        if self.window is not None:
            step.instrumented = step.traced = True
            self._step_range = annotations.begin(f"ProfilerStep#{step.index}")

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
        window.steps += ran
        self._steps_left -= ran
        scheduled, position = (
            window.reason == "schedule",
            epoch if settings.by_epoch else step.index,
        )
        ends = ran and not settings.by_epoch and self._action(position) is schedule.RECORD_LAST
        if scheduled and not ends and self._steps_left <= 0:
            self._cut_cycle = self._cycle(position)
            self._note(
                f"A trace was closed at its limit, max_trace_steps={settings.max_trace_steps}."
            )
        if (scheduled and ends) or self._steps_left <= 0:
            self._close()

    def epoch_ended(self, epoch: int) -> None:
        scheduled = self.window is not None and self.window.reason == "schedule"
        if scheduled and self._settings.by_epoch and self._action(epoch) is schedule.RECORD_LAST:
            self._close()

    def _note(self, text: str) -> None:
        self.notes += [text] * (text not in self.notes)

    def _warm_up(self) -> None:
        """Pays for loading the device's tracing library before the steps that count."""
        if not self._warmed and self.window is None and not another_profiler():
            self._warmed = True
            window = Window(self._settings, self._device, "warmup", 0)
            window.start()
            window.stop()

    def _open(self, reason: str, step: Step, steps: int) -> None:
        settings = self._settings
        if not activities(settings, self._device):
            self.block(f"this machine cannot record activities={settings.activities}")
        elif another_profiler():
            self.block()
        else:
            if settings.profile_memory and self._device.type == "cpu":
                self._standing = StandingMemory(
                    self._trainer.lightning_module, self._trainer.optimizers
                )
            self._windows += reason == "schedule"
            self.window, self._steps_left = (
                Window(settings, self._device, reason, step.index),
                steps,
            )
            self.window.start()
            if settings.repeat == 0 and self._windows >= settings.max_traces:
                self._note(
                    f"Tracing on the schedule ends at its limit, max_traces={settings.max_traces}."
                )

    def _close(self) -> None:
        window, self.window = self.window, None
        assert window is not None
        if not window.stop():
            self.block()
        elif window.steps:
            folder = self._host.trace_folder()
            stem = f"rank{self._trainer.global_rank}.{window.first_step:09d}"
            name = f"{stem}.pt.trace.json.gz"
            job = Job(folder / f".{stem}.raw", folder / name, time.monotonic())
            self.packer.jobs.append(job)
            # Gradients from before the trace are freed unseen, so its first step is not whole.
            standing = self._standing.bytes_left() if self._standing and window.steps > 1 else None
            self._exported[name] = (window, standing)
            window.export(job.raw)
            self._host.trace_exported(window.profile)
            del window.profile

    def poll(self) -> None:
        self._take(self.packer.poll())

    def finish(self) -> None:
        if self.window is not None:
            self._close()
        self._take(self.packer.drain())

    def abandon(self) -> None:
        window, self.window = self.window, None
        self.packer.abandon()
        if window is not None:
            window.stop()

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
        short = schedule.shortfall(settings, epochs if settings.by_epoch else steps)
        return short or "its window held no whole step"
