"""Puts the parts of a running job's reporting together, and drives them between its steps."""

import math
from collections.abc import Callable
from typing import NamedTuple

from fitprof.collect.protocol import Context
from fitprof.guard import Guard
from fitprof.record.parts import Record
from fitprof.session.collectors import Collectors
from fitprof.session.live.captures import Captures
from fitprof.session.live.change_log import ChangeLog
from fitprof.session.live.heartbeat import Heartbeat, Sources
from fitprof.session.live.machine_log import MachineLog
from fitprof.session.output import Output
from fitprof.session.rank_store import RankStore
from fitprof.session.recorder import StepRecorder
from fitprof.session.scheduler import Scheduler

PART = "reporting on the running job"
_LINES_OF_A_RANK = 3


class Parts(NamedTuple):
    """What it takes from its session."""

    head: Record
    recorder: StepRecorder
    scheduler: Scheduler
    collectors: Collectors
    machine: MachineLog
    output: Output
    record: Callable[[], Record]  # as it is now, for the training thread
    save: Callable[[], None]  # at once
    follows_loop: Callable[[], bool]


class Reporting:
    """Rank 0 shows the job. Each other rank tells it what it has found."""

    def __init__(self, context: Context, parts: Parts, store: RankStore) -> None:
        self._parts, self._rank, self._save_soon = parts, context.run.rank, context.save_soon
        self._captures = Captures(
            context.settings, parts.recorder, parts.scheduler, parts.collectors
        )
        self._change_log = ChangeLog(context.notifier, context.run.setup.world_size)
        self._changes = 0
        sources = Sources(
            parts.head,
            parts.recorder,
            self._captures,
            parts.machine,
            context.workers,
            parts.follows_loop,
        )
        guard = Guard(PART, context.notifier)
        self.heartbeat = Heartbeat(sources, store, self._rank, parts.output.folder, guard)

    def loop_starts(self, steps: float) -> None:
        self.heartbeat.planned_steps = int(steps) if math.isfinite(steps) else None

    def between_steps(self) -> None:
        parts = self._parts
        self._captures.follow(self.tell_first_rank if self._rank else parts.save)
        earlier, self._changes = self._changes, parts.recorder.stretches.changes
        if self._changes > earlier:
            self._save_soon()
        if not self._rank and self._change_log.due(self._changes, parts.collectors.at_work):
            if self._change_log.tell(parts.record()):
                parts.output.sync_soon()
            self._save_soon()

    def tell_first_rank(self) -> None:
        record = self._parts.record()
        self.heartbeat.change = record.stretches[-1].change if record.stretches else None
        sampled = record.stretch_lines[-1].lines if record.stretch_lines else []
        self.heartbeat.lines = sampled[:_LINES_OF_A_RANK]

    def log_last_changes(self, record: Record) -> None:
        self._change_log.tell(record)
