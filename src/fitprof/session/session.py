"""One profiled stage, from `setup` to its ending."""

import time
import uuid
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fitprof.collect import setup
from fitprof.collect.backlog import Backlog
from fitprof.collect.tap import Span, Tap
from fitprof.collect.timer import IDLE, PROFILER
from fitprof.private import lightning_api, torch_api
from fitprof.profile import Profile
from fitprof.record.parts import Totals
from fitprof.record.redact import describe, redact_text
from fitprof.render import terminal
from fitprof.session import assembly
from fitprof.session.collectors import Collectors
from fitprof.session.guard import Guard, Voice
from fitprof.session.outcome import Mailbox, Outcome
from fitprof.session.output import Output
from fitprof.session.ranks import PATIENCE_AFTER_ERROR_S, PATIENCE_S, RankLink, Report
from fitprof.session.surroundings import Surroundings
from fitprof.session.tracing import Tracing
from fitprof.settings import Settings


class Session:
    """It attaches in `setup`, and begins later: a Tuner's trials get `setup` but no beginning."""

    def __init__(
        self,
        callback: Any,
        settings: Settings,
        trainer: Any,
        stage: str,
        mailbox: Mailbox,
        around: Surroundings | None,
    ) -> None:
        self.trainer, self.stage = trainer, stage
        self.collectors: Collectors | None = None
        self.follows_closely = True  # it needs each loss, or each batch at the step's end
        self.voice = Voice(settings.verbose and trainer.is_global_zero, settings.strict)
        self.guard = Guard("profiling", self.voice, self._give_up)
        self._callback, self._settings, self._mailbox, self._around = (
            callback,
            settings,
            mailbox,
            around,
        )
        self._undo = ExitStack()
        self._tap = Tap(trainer.profiler, self._span_for, self.guard.fail)
        self._record = Profile(id=uuid.uuid4().hex, stage=stage)
        self._began = 0.0
        self._work_notes: list[str] = []
        self._link: RankLink | None = None
        self._ranks_guard = Guard("merging the ranks", self.voice)
        self._saving = Guard("saving midway", self.voice)
        earlier = mailbox.get()
        follows_fit = (
            stage != "fit" and earlier.profile is not None and earlier.profile.stage == "fit"
        )
        self._fit = earlier if follows_fit else None
        self._output = Output(settings, self.voice, self._fit)

    def attach(self) -> None:
        trainer = self.trainer
        trainer.profiler = self._tap
        self._undo.callback(self._remove_tap)
        announce = partial(self.guard, self._loader_ready)
        self._undo.callback(lightning_api.before_loader_starts(trainer, self.stage, announce))

    def _remove_tap(self) -> None:
        if self.trainer.profiler is self._tap:
            self.trainer.profiler = self._tap.inner

    def _span_for(self, action: str) -> tuple[Span, Backlog] | None:
        collectors = self.collectors if self.guard.on else None
        span = collectors.loop.span_for(action) if collectors else None
        return (span, collectors.backlog) if collectors and span else None

    def _following(self) -> bool:
        return self.guard.on and any(each is self._callback for each in self.trainer.callbacks)

    def begin(self) -> None:
        trainer, settings, record = self.trainer, self._settings, self._record
        self._began, record.started_at = time.perf_counter(), time.time()
        record.settings = {name: redact_text(text) for name, text in settings.as_text().items()}
        record.setup = setup.describe_run(trainer, self.stage, settings.peak_flops)
        tracing = Tracing(settings, trainer, self.voice, self._run_folder)
        collectors = Collectors(settings, trainer, self.stage, self.voice, tracing, self._following)
        collectors.timer.switch(PROFILER)
        record.setup.clock = "device" if collectors.timer.clock else "host"
        collectors.on_settled = partial(self._settle, collectors)
        collectors.loop.own_name = self._callback.state_key
        self._undo.enter_context(collectors.undo)
        self.collectors = collectors
        self._link = self._ranks_guard(RankLink.join, trainer.global_rank, trainer.world_size)
        if trainer.is_global_zero:
            self._open_output(collectors)
        tracing.check(self._tap.inner, trainer.world_size)
        collectors.start(bool(record.setup.compiled), self.guard.fail)
        self._tap.forget_actions()
        if record.setup.compiled and not trainer.lightning_module.automatic_optimization:
            self._tap.hide_from_compiler()
        collectors.timer.switch(IDLE)

    def _settle(self, collectors: Collectors) -> None:
        collectors.loop.announces_runs, self.follows_closely = False, collectors.loop.step_fetches
        self._tap.forget_actions()

    def _open_output(self, collectors: Collectors) -> None:
        record, output = self._record, self._output
        around = (
            self._around
            or Guard("reading Hydra's job", self.voice)(Surroundings.here)
            or Surroundings()
        )
        record.setup.overrides = around.hydra.overrides if around.hydra else []
        when = time.strftime("%m%d-%H%M%S")
        record.name = " ".join([str(record.setup.model), *(record.setup.overrides or [when])])[:200]
        output.open_folder(record, self.trainer, around.hydra)
        if self._link is not None and output.folder is not None:
            self._ranks_guard(self._link.publish_folder, output.folder)
        output.open_run(record, self.trainer, around)
        collectors.on_live = partial(output.log, record)
        collectors.on_exchange = output.exchange
        collectors.on_save = partial(self._saving, self._save_midway)
        output.save(record)
        self._publish(None)

    def _run_folder(self) -> Path | None:
        if self.trainer.is_global_zero or self._link is None:
            return self._output.folder
        return self._ranks_guard(self._link.shared_folder)

    def _loader_ready(self) -> None:
        if self.collectors is None and self.stage != "fit":
            self.begin()
        if self.collectors is not None and self._following():
            self.collectors.loader_ready()

    def loop_starts(self) -> None:
        """The loaders exist, and the run's length is known."""
        assert self.collectors is not None
        collectors, trainer = self.collectors, self.trainer
        collectors.loop.loader_started()
        collectors.open_sections()
        setup.describe_loaders(self._record.setup, setup.loaders_of(trainer, self.stage))
        self._output.send_params(self._record)
        collectors.planned_steps, epochs = setup.planned_length(trainer, self.stage)
        if self.stage != "fit":
            collectors.loop.epoch_begins()
        elif collectors.planned_steps > 0 and not trainer.fast_dev_run:
            collectors.tracing.check_length(collectors.planned_steps, epochs)

    def _fill(self) -> None:
        assert self.collectors is not None
        wall_s = time.perf_counter() - self._began
        self._work_notes = assembly.fill(self._record, self.collectors, self._settings, wall_s)
        if not self.guard.on:  # the counts stopped short, and must not pass for the run's
            self._record.totals, self._record.steps = Totals(), None

    def _write_notes(self, more: list[str]) -> None:
        assert self.collectors is not None
        found = assembly.notes(self._record, self.collectors, self._settings, self._work_notes)
        self._record.notes = list(dict.fromkeys([*self.voice.notes, *found, *more]))

    def _save_midway(self) -> None:
        self._fill()
        self._write_notes(["The run had not ended when this was saved."])
        self._output.save_midway(self._record)

    def _give_up(self) -> None:
        try:
            if self.collectors is not None:
                self.collectors.timer.observer = None
                self.collectors.loop.following = False
                self.collectors.tracing.tracer.abandon()
        finally:
            self._undo.close()

    def wait_for_run(self) -> str | None:
        """The MLflow run's id, for a user who asks for it while the run goes on."""
        self._output.wait_for_run()
        return self._output.run_id

    def finish(self, error: BaseException | None) -> None:
        if error is not None:
            self.voice.strict = False  # the user's exception must arrive unchanged
        try:
            if self.collectors is not None:
                Guard("finishing the profile", self.voice, self._give_up)(
                    self._finish, self.collectors, error
                )
        finally:
            for ending in (self._undo.close, self._output.close, self._link and self._link.leave):
                if ending:
                    Guard("detaching", self.voice)(ending)

    def _finish(self, collectors: Collectors, error: BaseException | None) -> None:
        record, timer, tracing = self._record, collectors.timer, collectors.tracing
        record.status = _status(error)
        self.guard(collectors.backlog.replay)
        collectors.loop.stop()
        timer.switch(PROFILER)
        if error is None and timer.clock is not None:
            timer.clock.wait()
        collectors.steps_guard(collectors.book_finished)
        self._undo.close()
        if self.trainer.is_global_zero and error is not None:
            self.voice.note(f"The run ended early, with {describe(error)}.")
            self._saving(self._save_midway)  # a scheduler's SIGKILL may follow its SIGTERM
        tracing.guard(tracing.tracer.finish)
        if error is not None and _is_out_of_memory(error):
            self._out_of_memory(collectors)
        timer.switch(IDLE)
        self._fill()
        patience_s = PATIENCE_S if error is None else PATIENCE_AFTER_ERROR_S
        if self.trainer.is_global_zero:
            self._conclude(patience_s)
            return
        report = Report(assembly.own_figures(record, self.trainer.global_rank), record.traces)
        report.notes = self.voice.notes + tracing.tracer.notes
        if self._link is not None:
            self._link.post(report, tracing.files_to_send(), patience_s)
        tracing.tidy()
        self._write_notes(["These are one rank's figures. Rank 0 has the whole job's."])
        self._mailbox.keep(Outcome(record))

    def _conclude(self, patience_s: float) -> None:
        record, output, more = self._record, self._output, []
        if record.setup.world_size > 1:
            folder = output.folder and output.folder / "traces"
            more = assembly.merge_ranks(
                record, self._link.gather(folder, patience_s) if self._link else []
            )
        self._write_notes(more)
        self._publish(record)
        output.write_all(record)
        if self.voice.verbose:
            self.voice.say("\n" + terminal.summary(record))
        output.deliver(record)
        self._publish(record)

    def _publish(self, profile: Profile | None) -> None:
        if self._fit is not None and self._fit.profile is not None:
            if profile is not None:
                self._fit.profile.stages[self.stage] = profile
            self._mailbox.put(self._fit)
        else:
            folder = self._output.folder
            self._mailbox.put(
                Outcome(profile, str(folder) if folder else None, self._output.run_id)
            )

    def _out_of_memory(self, collectors: Collectors) -> None:
        folder = self._run_folder()
        if folder is not None and self._record.setup.device_type == "cuda":
            file = folder / f"allocator_snapshot.rank{self.trainer.global_rank}.pickle"
            Guard("the allocator's snapshot", self.voice)(
                torch_api.dump_allocator_snapshot, str(file)
            )
        if collectors.first_step is not None:
            collectors.first_step.out_of_memory()


def _status(error: BaseException | None) -> str:
    if error is None:
        return "finished"
    return "killed" if isinstance(error, KeyboardInterrupt | SystemExit) else "failed"


def _is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    )
