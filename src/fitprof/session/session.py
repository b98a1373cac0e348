"""One profiled stage, from its set-up to its ending."""

import math
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from msgspec.structs import replace

from fitprof import processes
from fitprof.analysis.findings import too_short
from fitprof.collect.protocol import Context
from fitprof.collect.run import RunInfo
from fitprof.collect.steps.clock import clock_for
from fitprof.collect.steps.slots import IDLE, PROFILER, SETUP
from fitprof.collect.steps.timer import now_ns
from fitprof.guard import Guard
from fitprof.notifier import Notifier
from fitprof.profile import Profile
from fitprof.record.notes import Note
from fitprof.record.parts import Totals
from fitprof.record.redact import describe, hide_keys, redact_text
from fitprof.render.brief import brief
from fitprof.session import ranks
from fitprof.session.collectors import Collectors
from fitprof.session.ending import is_pruning, status_after
from fitprof.session.events import LoopEvents
from fitprof.session.hangs.reporter import PART, HangReporter
from fitprof.session.hangs.watchdog import Watchdog
from fitprof.session.launch import Launch, own_command
from fitprof.session.outcome import Mailbox, Outcome
from fitprof.session.output import Output
from fitprof.settings import Settings
from fitprof.tracking.destination import Destination

_MOST_LOGGED = 200
_NOT_ENDED = "The run had not ended when this was saved."


class Session:
    """One profiled stage. An adapter makes it, calls `begin`, reports events, and calls `finish`.

    The adapter puts what takes its hooks off into `undo`. That runs at any ending, and as soon as
    `guard` meets a fault.
    """

    def __init__(self, settings: Settings, stage: str, rank: int, mailbox: Mailbox) -> None:
        self.notifier = Notifier(settings.verbose and not rank, settings.strict)
        hide_keys(settings.secret_keys)  # again, for a rank that was spawned
        self.undo = ExitStack()
        self.guard = Guard("profiling", self.notifier, self._give_up)
        self.events: LoopEvents | None = None
        self._settings, self._rank, self._mailbox = settings, rank, mailbox
        self._head = Profile(id=uuid.uuid4().hex, stage=stage)  # what no collector fills
        self._watchdog: Watchdog | None = None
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
        may_defer: bool = False,
    ) -> LoopEvents:
        """`own_run` gives the MLflow run of the loop's own logger."""
        settings, head, clock = self._settings, self._head, clock_for(run.device)
        head.setup = run.setup
        if not settings.store_config:
            head.setup.hyperparameters = {}
        head.settings = {name: redact_text(text) for name, text in settings.as_text().items()}
        head.setup.clock = "device" if clock else "host"
        outlets = (self._folder, self._trace_folder, self._output.log, self._link, self._slot)
        context = Context(settings, run, self.notifier, clock, *outlets)
        self._collectors = Collectors(context)
        self.undo.callback(self._collectors.detach)
        events = self.events = LoopEvents(context, self._collectors, self._upkeep, may_defer)
        events.timer.switch(PROFILER)
        self._linking(self._link.join, run.setup.world_size)
        if not self._rank:
            launch = launch or Guard("reading Hydra's job", self.notifier)(Launch.here)
            self._output.open(run, launch or Launch(), own_run)
            self._linking(self._link.publish_folder, self._output.folder)
            self._publish(None)
        self._collectors.tell(lambda each: each.attach())
        Guard(PART, self.notifier)(self._watch_for_hangs, events)
        events.timer.switch(SETUP)
        return events

    def _watch_for_hangs(self, events: LoopEvents) -> None:
        ranks = (self._rank, self._head.setup.world_size)
        board = self._link.board(ranks[1])
        folder = board.folder if self._rank else lambda: self._output.folder
        output = None if self._rank else self._output
        reporter = HangReporter(self._head, self.notifier, folder, output, self._filled_aside)
        self._watchdog = Watchdog(self._settings, events, board, reporter, ranks)
        self.undo.callback(self._watchdog.stop)
        self._watchdog.start()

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

    def _slot(self) -> str:
        return self.events.timer.slot if self.events else IDLE

    def _folder(self) -> Path | None:
        return self._output.folder or self._linking(self._link.folder)

    def _trace_folder(self) -> Path:
        return self._link.trace_folder(self._folder())

    def _upkeep(self) -> None:
        if not self._rank and self._output.lock.acquire(blocking=False):
            try:
                if self._output.save_due(len(self._collectors.traces)):
                    self._saving(self._save_midway)
            finally:
                self._output.lock.release()

    def save(self) -> None:
        """Now, for a loop whose ending may go unseen."""
        if not self._rank and self.events is not None:
            with self._output.lock:
                self._saving(self._save_midway)

    def _unfilled(self) -> Profile:
        assert self.events is not None
        return replace(self._head, totals=self.events.totals(self._began_ns))

    def _filled(self) -> Profile:
        record = self._unfilled()
        self._collectors.fill(record)
        if not self.guard.on:  # the counts stopped short, and must not pass for the run's
            record.totals, record.steps = Totals(), None
        return record

    def _filled_aside(self) -> Profile:
        """For the watchdog's thread, while the training stands still."""
        assert self.events is not None
        record = self._unfilled()
        found = self._collectors.fill_aside(record)
        self.events.add_unbooked(record.totals)
        self._set_notes(record, found, _NOT_ENDED)
        return record

    def _add_notes(self, record: Profile, *more: str) -> None:
        self._set_notes(record, list(self._collectors.notes(record)), *more)

    def _set_notes(self, record: Profile, found: list[Note], *more: str) -> None:
        notes = dict.fromkeys([*self.notifier.notes, *found, *(Note("run", t) for t in more)])
        record.notes, record.note_kinds = [n.text for n in notes], [n.kind for n in notes]

    def _save_midway(self) -> None:
        record = self._filled()
        self._add_notes(record, _NOT_ENDED)
        self._output.save_midway(record)

    def _give_up(self) -> None:
        if self.events is not None:
            self.events.in_epoch = self.events.timer.observed = False
        self.undo.close()

    def finish(self, error: BaseException | None) -> None:
        if error is not None:
            self.notifier.strict = False  # the user's exception must arrive unchanged
        try:
            if self.events is not None:
                finishing = Guard("finishing the profile", self.notifier, self._give_up)
                among_ranks = error is not None and self.events.has_other_ranks
                with (
                    processes.terminating_later(among_ranks),
                    self.events.hurried(error is not None),
                ):
                    finishing(self._finish, self.events, error)
        finally:
            for ending in (self.undo.close, self._output.close, self._link.leave):
                Guard("detaching", self.notifier)(ending)

    def _finish(self, events: LoopEvents, error: BaseException | None) -> None:
        timeout_s = ranks.TIMEOUT_S if error is None else ranks.TIMEOUT_AFTER_ERROR_S
        self._head.status = status_after(error)
        if is_pruning(error):
            self.notifier.note("run", "Optuna pruned this trial, so it ended early.")
            error = None
        if self._watchdog is not None:
            self._watchdog.stop()
        if error is None:
            self._head.hang = None
        self.guard(events.backlog.replay)
        events.stop()
        if error is not None:
            self._head.error = describe(error)
            self.notifier.note("run", f"The run ended early, with {describe(error)}.")
        if error is not None and not self._rank:
            self._saving(self._save_midway)  # a scheduler's SIGKILL may follow its SIGTERM
        self._collectors.tell(lambda each: each.finish(error))
        self.undo.close()
        events.timer.switch(IDLE)
        record = self._filled()
        if self._rank:
            self._link.post(record, [note.text for note in self.notifier.notes], timeout_s)
            self._add_notes(record, "These are one rank's figures. Rank 0 has the whole job's.")
            self._mailbox.keep(Outcome(record))
            return
        others = self._link.gather(self._output.folder, timeout_s)
        on_ranks = ranks.merge(record, others)
        self._output.log_summary(record)
        self._add_notes(record, *on_ranks)
        self._publish(record)
        self._output.write_all(record)
        if record.stage != "fit" and too_short(record):  # libraries make many of these
            self.notifier.verbose = False
        if self.notifier.verbose:
            folder = str(self._output.folder) if self._output.folder else None
            self.notifier.say("\n" + brief(record, own_command(), folder))
        self._output.deliver(record)
        self._publish(record)

    def _publish(self, profile: Profile | None) -> None:
        folder = str(self._output.folder) if self._output.folder else None
        if self._fit and self._fit.profile and profile:
            self._fit.profile.stages[profile.stage] = profile
        self._mailbox.put(self._fit or Outcome(profile, folder, self._output.run_id))
