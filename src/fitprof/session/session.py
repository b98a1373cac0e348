"""One profiled stage, from its set-up to its ending."""

import math
import os
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import cast

from msgspec.structs import replace

from fitprof import processes
from fitprof.analysis.derive.measurements import Measurements
from fitprof.analysis.findings import too_short
from fitprof.collect.protocol import Context
from fitprof.collect.run import RunInfo
from fitprof.collect.steps.clock import DeviceClock, clock_for, short_waits
from fitprof.collect.steps.slots import PROFILER, SETUP
from fitprof.collect.workers.link import WorkerLink
from fitprof.guard import Guard
from fitprof.notifier import Notifier
from fitprof.profile import Profile
from fitprof.record.notes import NOT_ENDED, Note, NoteKind, RoutineNote
from fitprof.record.parts import Point, Totals
from fitprof.record.redact import describe, hide_keys, redact_text
from fitprof.render.brief import brief, one_line
from fitprof.session import ranks
from fitprof.session.assembly import Assembly
from fitprof.session.collectors import Collectors
from fitprof.session.ending import is_pruning, status_after
from fitprof.session.events import LoopEvents
from fitprof.session.hangs.reporter import PART, HangReporter
from fitprof.session.hangs.watchdog import Watchdog
from fitprof.session.launch import Launch, own_command
from fitprof.session.live import reporting
from fitprof.session.live.machine_log import MachineLog
from fitprof.session.outcome import Mailbox, Outcome
from fitprof.session.output import Output
from fitprof.session.recorder import StepRecorder, Times
from fitprof.session.restarts.attempts import Attempts
from fitprof.session.scheduler import Scheduler
from fitprof.session.timing.timer import now_ns
from fitprof.settings import Settings
from fitprof.tracking.destination import Destination

_MOST_LOGGED = 200


class Session:
    """One profiled stage. An adapter makes it, calls `begin`, reports events, and calls `finish`.

    The adapter puts what takes its hooks off into `undo`. That runs at any ending, and as soon as
    `guard` meets a fault.
    """

    def __init__(self, settings: Settings, stage: str, rank: int, mailbox: Mailbox) -> None:
        self.notifier = Notifier(settings.verbose and not rank, settings.strict)
        hide_keys(settings.secret_keys)  # again, for a rank that was spawned
        self.undo = ExitStack()
        self.guard = Guard("profiling", self.notifier, self.undo.close)
        self.events: LoopEvents | None = None
        self._settings, self._rank, self._mailbox = settings, rank, mailbox
        self._head = Profile(id=uuid.uuid4().hex, stage=stage)  # what no collector fills
        self._watchdog: Watchdog | None = None
        self._live: reporting.Reporting | None = None
        self._attempts: Attempts | None = None
        self._restarts = Guard("linking the job's attempts", self.notifier)
        self._reporting = Guard(reporting.PART, self.notifier)
        self._clock: DeviceClock | None = None
        self._has_news = False
        self._collectors, self._assembly = Collectors(), Assembly(settings, self.notifier)
        self._began_ns, self._head.started_at = now_ns(), time.time()
        self._link = ranks.RankLink(rank)
        self._linking = Guard("merging the ranks", self.notifier)
        self._saving = Guard("saving midway", self.notifier)
        earlier = mailbox.get()
        follows_fit = stage != "fit" and earlier.profile and earlier.profile.stage == "fit"
        self._fit = earlier if follows_fit else None
        self._output = Output(settings, self.notifier, self._head, self._fit)

    def begin(
        self,
        run: RunInfo,
        launch: Launch | None = None,
        own_run: Callable[[], Destination | None] = lambda: None,
    ) -> LoopEvents:
        """`own_run` gives the MLflow run of the loop's own logger."""
        settings, head, notifier = self._settings, self._head, self.notifier
        self._run, head.setup = run, run.setup
        if not settings.store_config:
            head.setup.hyperparameters = {}
        head.settings = {name: redact_text(text) for name, text in settings.as_text().items()}
        clock = self._clock = clock_for(run.device)
        head.setup.clock = "device" if clock else "host"
        scheduler = self._scheduler = Scheduler(settings, run, notifier, self._link)
        collectors, workers = self._collectors, WorkerLink()
        machine = self._machine = MachineLog(run, notifier, workers, self._output.log_system)
        outlets = (self._log, self._upkeep, machine.integrals)
        recorder = self._recorder = StepRecorder(
            run, clock, self._began_ns, scheduler, collectors, notifier, *outlets
        )
        places = (self._folder, self._trace_folder, recorder.timer.sight, self._save_soon)
        context = Context(
            settings, run, notifier, scheduler, clock, *places, lambda: recorder.last_step, workers
        )
        events = self.events = LoopEvents(context, recorder, scheduler, collectors)
        events.switch(PROFILER)
        self._linking(self._link.join, run.setup.world_size)
        if not self._rank:
            launch = launch or Guard("reading Hydra's job", notifier)(Launch.here) or Launch()
            notifier.repeats = launch.repeats
            self._output.open(run, launch, own_run)
            self._linking(self._link.publish_folder, self._output.folder)
            self._publish(None)
        self.undo.callback(recorder.timer.release_clock)
        self.undo.callback(machine.close)
        self.undo.callback(workers.close)
        self.undo.callback(collectors.detach)
        collectors.start(context)
        Guard(PART, notifier)(self._watch_for_hangs)
        self._reporting(self._start_reporting, context)
        events.switch(SETUP)
        return events

    def _start_reporting(self, context: Context) -> None:
        own = (self._head, self._recorder, self._scheduler, self._collectors, self._machine)
        parts = reporting.Parts(*own, self._output, self._fresh, self.save, lambda: self.guard.on)
        self._live = reporting.Reporting(context, parts, self._link.store.for_thread())
        self._live.heartbeat.start()

    def _watch_for_hangs(self) -> None:
        ranks = (self._rank, self._head.setup.world_size)
        store = self._link.store.for_thread()
        folder = store.folder if self._rank else lambda: self._output.folder
        output = None if self._rank else self._output
        reporter = HangReporter(self._head, self.notifier, folder, output, self._unfinished)
        self._watchdog = Watchdog(self._settings, self._recorder.position, store, reporter, ranks)
        self.undo.callback(self._watchdog.stop)
        self._watchdog.start()

    def loop_starts(self, steps: float, epochs: float) -> None:
        """The most steps and epochs that will run are known."""
        self._recorder.timer.switch(SETUP)
        self._scheduler.loop_starts(steps, epochs)
        if self._live is not None:
            self._live.loop_starts(steps)

    def resumes(
        self, checkpoint: str | os.PathLike[str] | None, global_step: Callable[[], int] | None
    ) -> None:
        """A fit starts, from that checkpoint or from none. Only some loops tell of theirs."""
        if not self._rank and (folder := self._output.folder):
            attempts = self._attempts = Attempts(self._head, folder, self._recorder, global_step)
            self._restarts(attempts.link, checkpoint, self.notifier)
            self._restarts(attempts.finish_earlier, self._output.destination)

    def saves_checkpoint(self, path: str | os.PathLike[str]) -> None:
        if self._attempts is not None:
            self._restarts(self._attempts.saves, path)

    def trace_next(self, steps: int) -> None:
        self._scheduler.trace_next(steps)

    def send_params(self) -> None:
        """For when the adapter has completed the run's `setup`."""
        with self._output.lock:
            self._output.send_params()

    def keep_logged(self, metrics: dict[str, float]) -> None:
        """The last values of the user's own metrics, which a comparison shows beside the speed."""
        values = [(str(name), value) for name, value in metrics.items()]
        self._head.logged = dict([p for p in values if math.isfinite(p[1])][:_MOST_LOGGED])
        others = [(name, str(value)) for name, value in values if not math.isfinite(value)]
        self._head.logged_non_finite = dict(others[:_MOST_LOGGED])

    def wait_for_run(self) -> str | None:
        """The MLflow run's id, for a user who asks for it while the run goes on."""
        with self._output.lock:
            return self._output.wait_for_run()

    def _log(self, point: Point) -> None:
        self._output.log(point if self._head.setup.splits_time else replace(point, phases_ms=[]))

    def _folder(self) -> Path | None:
        return self._output.folder or self._linking(self._link.store.folder)

    def _trace_folder(self) -> Path:
        return self._link.trace_folder(self._folder())

    def _save_soon(self) -> None:
        self._has_news = True

    def _upkeep(self) -> None:
        """Between two steps, about ten times a second."""
        self._machine.start_if_due(self._output.folder)
        if self._attempts is not None:
            self._restarts(self._attempts.step_ended)
        if self._live is not None:
            self._reporting(self._live.between_steps)
            if self._rank and self._has_news:
                self._reporting(self._live.tell_first_rank)
        if not self._rank and self._output.lock.acquire(blocking=False):
            try:
                if self._output.save_due() or self._has_news:
                    self._saving(self._save_midway)
            finally:
                self._output.lock.release()

    def save(self) -> None:
        """Now, for a loop whose ending may go unseen."""
        if not self._rank and self.events is not None:
            with self._output.lock:
                self._saving(self._save_midway)

    def _record(self, times: Times, others: ranks.Gathered | None = None) -> Profile:
        if not self.guard.on:  # the counts stopped short, and must not pass for the run's
            times = times._replace(totals=Totals(), steps=None, stretches=[])
        known = Measurements(
            rank=self._rank, why_absent=self._run.why_absent, machine=self._machine.use()
        )
        at_end = [change for each in (others.results if others else ()) for change in each.changes]
        known.others_changes = (
            self._live.heartbeat.others_changes() if self._live else []
        ) + at_end
        if self._attempts is not None and self.guard.on:
            known.attempts = self._restarts(self._attempts.result)
        return self._assembly.record(self._head, times, self._collectors.results(), known, others)

    def _notes(self, record: Profile, *last: str) -> list[Note]:
        derived = (Note(cast(NoteKind, k), t) for k, t in zip(record.note_kinds, record.notes))
        notes = (*self.notifier.notes, *derived, *(Note("run", text) for text in last))
        return list(dict.fromkeys(notes))

    def _unfinished(self) -> Profile:
        """It reads only plain data, so the watchdog's thread may call it too."""
        record = self._record(self._recorder.times())
        record.traces = ranks.without_times(record.traces)
        return _with_notes(record, self._notes(record, NOT_ENDED))

    def _fresh(self) -> Profile:
        self._has_news = False
        self._collectors.refresh()
        return self._unfinished()

    def _save_midway(self) -> None:
        self._output.save_midway(self._fresh())

    def finish(self, error: BaseException | None) -> None:
        if error is not None:
            self.notifier.strict = False  # the user's exception must arrive unchanged
        interrupted = True
        try:
            if self.events is not None:
                finishing = Guard("finishing the profile", self.notifier, self.undo.close)
                among_ranks = error is not None and self._head.setup.world_size > 1
                clock = None if error is None else self._clock
                with processes.terminating_later(among_ranks), short_waits(clock):
                    finishing(self._finish, error)
            interrupted = False
        finally:
            for ending in (
                self.undo.close,
                partial(self._stop_heartbeat, interrupted),
                self._output.close,
                self._link.leave,
            ):
                Guard("detaching", self.notifier)(ending)

    def _stop_heartbeat(self, interrupted: bool) -> None:
        if self._live is not None:
            self._live.heartbeat.stop(keep_file=interrupted)

    def _finish(self, error: BaseException | None) -> None:
        timeout_s = ranks.TIMEOUT_S if error is None else ranks.TIMEOUT_AFTER_ERROR_S
        self._head.status = status_after(error)
        if is_pruning(error):
            self.notifier.note("run", RoutineNote("Optuna pruned this trial, so it ended early."))
            error = None
        if self._watchdog is not None:
            self._watchdog.stop()
        if self._live is not None:
            self._live.heartbeat.training_ends()
        if error is None:
            self._head.hang = None
        self._recorder.stop()
        if self._attempts is not None:
            self._restarts(self._attempts.finish)
        if error is not None:
            self._head.error = describe(error)
            self.notifier.note("run", RoutineNote(f"The run ended early, with {describe(error)}."))
        if error is not None and not self._rank:
            self._saving(self._save_midway)  # a scheduler's SIGKILL may follow its SIGTERM
        tracer = self._scheduler.tracer  # an open trace must not record what the others do now
        self._collectors.tell_only(tracer, lambda each: each.finish(error))
        self._collectors.tell(lambda each: each.finish(error), but=tracer)
        self._machine.finish(self._live.heartbeat.neighbours() if self._live else {})
        self._linking(self._recorder.recheck)
        self.undo.close()
        self._recorder.timer.switch(PROFILER)
        self._collectors.refresh()
        times, recent = self._recorder.times(), self._recorder.recent.result()
        if self._rank:
            record = self._record(times)
            notes = [str(note.text) for note in self.notifier.notes]
            self._link.post(record, recent, notes, timeout_s)
            record.traces = ranks.without_times(record.traces)
            own = "These are one rank's figures. Rank 0 has the whole job's."
            self._mailbox.keep(Outcome(_with_notes(record, self._notes(record, own))))
        else:
            others = self._link.gather(self._output.folder, timeout_s)
            self._deliver(self._record(times, ranks.Gathered(others, recent)))
            if self._attempts is not None and error is None:
                self._restarts(self._attempts.wait_for_earlier, self.notifier)

    def _deliver(self, record: Profile) -> None:
        self._output.log_summary(record)
        notes = self._notes(record)
        record = _with_notes(record, notes)
        self._publish(record)
        self._output.write_all(record)
        if self._live is not None:
            self._reporting(self._live.log_last_changes, record)
        explains = record.memory.use and record.memory.use.shortage
        if record.stage != "fit" and too_short(record) and not explains:  # libraries make many
            self.notifier.verbose = False
        elif self.notifier.verbose:
            shown = _with_notes(record, [n for n in notes if not isinstance(n.text, RoutineNote)])
            folder = str(self._output.folder) if self._output.folder else None
            if self.notifier.repeats:
                self.notifier.say(one_line(shown, folder), in_repeats=True)
            else:
                self.notifier.say("\n" + brief(shown, own_command(), folder))
        self._output.deliver(record)
        self._publish(record)

    def _publish(self, profile: Profile | None) -> None:
        folder = str(self._output.folder) if self._output.folder else None
        if self._fit and self._fit.profile and profile:
            self._fit.profile.stages[profile.stage] = profile
        self._mailbox.put(self._fit or Outcome(profile, folder, self._output.run_id))


def _with_notes(record: Profile, notes: list[Note]) -> Profile:
    return replace(record, notes=[str(n.text) for n in notes], note_kinds=[n.kind for n in notes])
