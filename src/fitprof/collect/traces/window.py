"""A window: the steps of one trace file."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fitprof.analysis.traces.names import (
    BOTH_PASSES,
    GRAPH_STEPS,
    OWN_ANNOTATION,
    PHASE_ANNOTATION,
    RECORDING_ANNOTATION,
    STEP_ANNOTATION,
)
from fitprof.collect import annotations
from fitprof.collect.lines.tracer import LineTracer
from fitprof.collect.run import RunInfo
from fitprof.collect.steps.slots import APART_MARK, BACKWARD, FORWARD, LOADER
from fitprof.collect.steps.step import Step, TraceWindow
from fitprof.collect.traces import user_events
from fitprof.collect.traces.analysis_queue import remove
from fitprof.collect.traces.gradients import UnusedGradients
from fitprof.collect.traces.recording import Recording
from fitprof.collect.traces.standing_memory import StandingMemory
from fitprof.guard import Guard
from fitprof.record.parts import PHASES
from fitprof.settings import Settings

_MOST_VISITS = 50_000  # of lines, in one recording


class Window:
    """The steps of one trace file. Its recording pauses between epochs and for validation."""

    def __init__(
        self, settings: Settings, run: RunInfo, granted: TraceWindow, first: int, guard: Guard
    ) -> None:
        """A fault in the events that fitprof adds goes to `guard`, and costs no trace."""
        self._guard = guard
        self.granted, self.first_step = granted, first
        self.stem = f"rank{run.rank}.{first:09d}"
        self.recording: Recording | None = None
        self.recorded: list[Step] = []  # by the recording that is not yet exported
        self.whole_steps: dict[int, Step] = {}  # of those that are exported, by index
        self.cut_steps: list[int] = []  # by a fork
        self.no_steps: list[str] = []  # as "raw:index", the ranges that must not count as steps
        self.raws: list[Path] = []
        self.exported_events = 0
        self.unbroken_steps = 0  # since it began, or since a validation freed memory unseen
        self._most_unbroken_steps = 0
        on_cpu = settings.profile_memory and run.device.type == "cpu"
        self._standing = StandingMemory(run.model, run.optimizers()) if on_cpu else None
        self._step_range: Any = None
        self._phase_range: Any = None
        self._phase = ""
        self._in_graph, self._follows_lines, self._began_ns = False, settings.lines, 0
        self._lines, self._gradients = (
            LineTracer(),
            UnusedGradients(run.optimizers, run.found_by_hooks),
        )
        self._names = {name: name for name in PHASES[:-1]}
        if run.found_by_hooks:  # ranges must nest
            self._names[FORWARD] = self._names[BACKWARD] = BOTH_PASSES

    def resume(self, recording: Recording) -> None:
        self.recording, self.recorded = recording, []
        recording.start()
        self._lines, self._began_ns = LineTracer(), time.time_ns()
        if not self.unbroken_steps:
            annotations.end(annotations.begin(RECORDING_ANNOTATION))

    def step_begins(self, step: Step) -> None:
        self._step_range = annotations.begin(f"{STEP_ANNOTATION}{step.index}")
        self._in_graph = len(self.recorded) + len(self.whole_steps) < GRAPH_STEPS

    def loss_ready(self, loss: Any) -> None:
        self._walk(loss)

    def _walk(self, loss: Any) -> None:
        if self._in_graph:
            walking = annotations.begin(OWN_ANNOTATION)
            self._guard(self._gradients.walk, loss)
            annotations.end(walking)

    def slot_begins(self, slot: str) -> None:
        # The sampler has the loader's lines, and would not slow it.
        follows = self._in_graph and self._follows_lines and slot and slot is not LOADER
        if follows and slot[0] != APART_MARK and len(self._lines.visits) < _MOST_VISITS:
            self._lines.start()
        else:
            self._lines.stop()
        if slot is BACKWARD:
            self._walk(None)
        phase = self._names.get(slot, "")
        if phase != self._phase:
            annotations.end(self._phase_range)
            self._phase = phase
            self._phase_range = annotations.begin(PHASE_ANNOTATION + phase) if phase else None

    def step_ends(self, step: Step) -> None:
        self.slot_begins("")
        annotations.end(self._step_range)
        self.recorded += [step] * step.ran

    def disown(self, step: Step) -> None:
        """For a step that the recording holds only in part, or that turned out to have no batch."""
        self.cut_steps += [step.index] * step.ran
        if self.recorded:
            self.no_steps.append(f"{len(self.raws)}:{step.index}")

    def export(self, recording: Recording, folder: Callable[[], Path]) -> None:
        self.raws.append(folder() / f".{self.stem}.{len(self.raws):04d}.raw")
        recording.export(self.raws[-1])
        self.unbroken_steps += len(self.recorded)
        self._most_unbroken_steps = max(self._most_unbroken_steps, self.unbroken_steps)
        self.exported_events += recording.events
        whole = (s for s in self.recorded if not (s.cut_short or s.index in self.cut_steps))
        self.whole_steps |= {step.index: step for step in whole}

    def add_own_events(self) -> None:
        """To the last export, once a handler has had it as torch wrote it."""
        self._lines.stop()
        unused = self._guard(self._gradients.take) or {}
        self._guard(user_events.append, self.raws[-1], self._lines, unused, self._began_ns)

    def standing_bytes(self) -> int | None:
        """Gradients from before the trace are freed unseen, so its first step is not whole."""
        whole = self._most_unbroken_steps > 1 and not self.cut_steps
        return self._standing.bytes_left() if self._standing and whole else None

    def abandon(self) -> None:
        self._lines.stop()
        remove(self.raws)
        if self.recording is not None:
            self.recording.stop(keep=False)
