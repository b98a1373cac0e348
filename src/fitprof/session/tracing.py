"""What a run does with its traces: where they go, who is told of them, and what is printed."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fitprof.collect import schedule
from fitprof.collect.traces import Tracer
from fitprof.record.parts import Trace
from fitprof.render import frames, terminal, views
from fitprof.session.guard import Guard, Voice
from fitprof.settings import Settings


class Tracing:
    """`run_folder` gives the run's folder, or None on a rank that cannot reach it."""

    def __init__(
        self, settings: Settings, trainer: Any, voice: Voice, run_folder: Callable[[], Path | None]
    ) -> None:
        self.wanted = settings.trace_ranks == "all" or trainer.global_rank in settings.trace_ranks
        self.tracer = Tracer(settings, trainer, self, quiet=bool(trainer.fast_dev_run))
        self.guard = Guard("tracing", voice, self.tracer.abandon)
        self.guard.on = self.wanted
        self._settings, self._voice, self._run_folder = settings, voice, run_folder
        self._handler = Guard("on_trace_ready", voice)
        self._own_folder: Path | None = None

    def check(self, users_profiler: Any, world_size: int) -> None:
        settings = self._settings
        kinds = {kind.__name__ for kind in type(users_profiler).__mro__}
        if self.wanted and settings.trace and "PyTorchProfiler" in kinds:
            self.tracer.block()
        ranks = [] if settings.trace_ranks == "all" else settings.trace_ranks
        if beyond := [rank for rank in ranks if rank >= world_size]:
            self._voice.note(
                f"No trace of ranks {beyond} in trace_ranks: the job has {world_size}."
            )

    def check_length(self, batches: float, epochs: float) -> None:
        settings = self._settings
        length = epochs if settings.by_epoch else batches
        if self.wanted and settings.trace and (short := schedule.shortfall(settings, length)):
            outcome = "no trace" if length <= schedule.lead(settings) else "less than planned"
            self._voice.warn(f"fitprof will record {outcome}: {short}.")

    def trace_folder(self) -> Path:
        if self._own_folder is None and (shared := self._run_folder()):
            (shared / "traces").mkdir(exist_ok=True)
            return shared / "traces"
        self._own_folder = self._own_folder or Path(tempfile.mkdtemp(prefix="fitprof-traces-"))
        return self._own_folder

    def files_to_send(self) -> list[Path]:
        return sorted(self._own_folder.glob("*.gz")) if self._own_folder else []

    def tidy(self) -> None:
        if self._own_folder is not None:
            shutil.rmtree(self._own_folder, ignore_errors=True)

    def warn(self, message: str) -> None:
        self._voice.warn(message)

    def trace_exported(self, profile: torch.profiler.profile) -> None:
        if self._settings.on_trace_ready is not None:
            self._handler(self._settings.on_trace_ready, profile)

    def trace_analysed(self, trace: Trace) -> None:
        settings = self._settings
        if settings.print_table:
            top = frames.top_operators(trace, settings.table_sort_by, settings.table_rows)
            table = views.operators(top)._replace(title=f"Operators in {views.trace_title(trace)}")
            terminal.emit(terminal.table(table))
