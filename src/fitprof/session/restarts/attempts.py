"""Keeps a fit's own attempt, and the earlier ones of its job, on rank 0."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from fitprof.helpers import Helper
from fitprof.notifier import Notifier
from fitprof.record.attempts import DIED, TRAIL_FILE, Attempt, Save, Trail
from fitprof.record.live import LIVE_FILE
from fitprof.record.parts import Record
from fitprof.record.process import Process, own_start
from fitprof.record.redact import redact_text
from fitprof.record.storage import encode, write_atomically
from fitprof.session.recorder import StepRecorder
from fitprof.session.restarts import dead, linking
from fitprof.session.restarts.linking import Resumed
from fitprof.tracking.destination import Destination

_MOST_SAVES, _DELIVERY_S = 200, 60.0
_NOT_FOUND = (
    "This run resumes from {}, and fitprof found no run that saved it and has ended. So the "
    "figures over the job's attempts are absent."
)
_UNSEEN = (
    "The job's repeated steps and goodput are absent: a loop of your own does not show where it "
    "resumes."
)


class Attempts:
    """`global_step` is None for a loop that shows no checkpoints."""

    def __init__(
        self,
        head: Record,
        folder: Path,
        recorder: StepRecorder,
        global_step: Callable[[], int] | None,
    ) -> None:
        self._head, self._folder, self._recorder = head, folder, recorder
        self._global_step = global_step
        self._own = Attempt(id=head.id, folder=str(folder), began_at=head.started_at)
        self._earlier: list[Attempt] = []
        self._saves: list[Save] = []
        self._finisher: Helper | None = None

    def link(self, checkpoint: str | os.PathLike[str] | None, notifier: Notifier) -> None:
        resumed = None
        if checkpoint and self._global_step:
            resumed = Resumed(linking.canonical(checkpoint), self._global_step())
            self._own.resumed_from = redact_text(resumed.path)
            resumed = resumed._replace(path=self._own.resumed_from)
        if resumed or linking.was_restarted():
            model, sees = self._head.setup.model, self._global_step is not None
            self._earlier = linking.earlier_attempts(self._folder, model, resumed, sees) or []
        if self._earlier:
            if (started_at := own_start()) > self._earlier[-1].ended_at:
                self._own.began_at = min(started_at, self._own.began_at)
            if self._global_step is None:
                notifier.note("run", _UNSEEN)
        elif resumed:
            notifier.note("run", _NOT_FOUND.format(resumed.path))
        self._write()

    def finish_earlier(self, destination: Destination | None) -> None:
        """Has a helper process complete the records that a kill has left open or undelivered."""
        folders = [
            each.folder
            for each in self._earlier
            if Path(each.folder, LIVE_FILE).exists()
            or (each.status == DIED and each is self._earlier[-1])
        ]
        if folders:
            uri, run_id = (destination.uri, destination.run_id) if destination else ("", None)
            self._finisher = Helper(
                dead.__name__, run_id or "", *folders, variables={dead.URI_VARIABLE: uri}
            )

    def step_ended(self) -> None:
        if self._own.trained_from is None and (totals := self._recorder.totals.until_now()).steps:
            self._own.trained_from = time.time() - (totals.steps_s or 0.0)
            self._write()

    def saves(self, path: str | os.PathLike[str]) -> None:
        """Before the checkpoint is written, since a kill may come at once."""
        if self._global_step is not None:
            save = self._save(redact_text(linking.canonical(path)), self._global_step())
            self._own.checkpoints += (
                not self._saves or self._saves[-1].global_step != save.global_step
            )
            self._saves = [*self._saves[1 - _MOST_SAVES :], save]
            self._write()

    def _save(self, path: str, global_step: int) -> Save:
        totals, step = self._recorder.totals.until_now(), self._recorder.timer.step
        if step is not None and step.updates:  # a step's last hooks may save it
            return Save(path, global_step, totals.steps + 1, totals.steps_s or 0.0)
        return Save(path, global_step, totals.steps, self._recorder.totals.completed_s)

    def result(self) -> list[Attempt] | None:
        """For any thread. None for a job that has had no other attempt."""
        return [*self._earlier, self._now()] if self._earlier else None

    def _now(self) -> Attempt:
        totals = self._recorder.totals.until_now()
        return replace(
            self._own,
            status=self._head.status,
            ended_at=time.time(),
            steps=totals.steps,
            steps_s=self._recorder.totals.completed_s,
            checkpoint_s=totals.checkpoint_s,
        )

    def finish(self) -> None:
        """A checkpoint that is saved after the run has all of its steps."""
        if self._global_step is not None:
            self._saves.append(self._save("", self._global_step()))
        self._write()

    def wait_for_earlier(self, notifier: Notifier) -> None:
        """A scheduler ends all of a job's processes with it."""
        if self._finisher is not None and not self._finisher.wait(3.0):
            notifier.say("fitprof: delivering the earlier attempt's results")
            self._finisher.wait(_DELIVERY_S)

    def _write(self) -> None:
        attempts, model = [*self._earlier, self._now()], self._head.setup.model
        trail = Trail(
            attempts=attempts, process=Process.here(), model=model, launch=linking.launch_key()
        )
        trail.saves = self._saves
        with suppress(OSError):  # the profile's saving warns of a disk that fails
            write_atomically(self._folder / TRAIL_FILE, encode(trail))
