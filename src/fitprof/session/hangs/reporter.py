"""What a run does about a stall: `hang.txt`, one message, and a profile that is up to date."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from fitprof import host
from fitprof.analysis.units import seconds
from fitprof.guard import Guard
from fitprof.notifier import Notifier
from fitprof.record.parts import Record
from fitprof.record.redact import describe
from fitprof.session.output import Output

FILE, PART = "hang.txt", "watching for hangs"
_MOST_REPORTS = 10


class HangReporter:
    """It runs on the watchdog's thread. Only rank 0 has an `output`."""

    def __init__(
        self,
        head: Record,
        notifier: Notifier,
        folder: Callable[[], Path | None],
        output: Output | None,
        record: Callable[[], Record],
    ) -> None:
        self._head, self._notifier, self._folder = head, notifier, folder
        self._output, self._record = output, record
        self._saved, self._reports = False, 0

    def stalled(self) -> None:
        """Called at each tick, once the profile is overdue. The first call saves it."""
        if self._output is not None:
            with self._output.lock:
                self._output.save_due()  # which passes on what waits for MLflow
            if not self._saved:
                self._save(self._output.save_midway)

    def hangs(self, message: str, stacks: str) -> None:
        self._reports += 1
        if self._reports > _MOST_REPORTS:
            return
        self._head.hang = message
        text = f"{time.strftime('%Y-%m-%d %H:%M:%S')}: {message}\n\n{stacks}\n"
        try:
            file = (self._folder() or Path(tempfile.mkdtemp(prefix="fitprof-"))) / FILE
            host.require_room(file.parent, len(text))
            with file.open("a", encoding="utf-8", errors="replace") as stream:
                stream.write(text)
            where = f"Every thread's stack is in {file}"
        except OSError as error:
            where = f"The stacks could not be saved: {describe(error)}"
        if self._output is not None:
            self._save(self._output.show_now)
        self._notifier.alert(f"fitprof: {message} Nothing is ended. {where}")

    def goes_on(self, quiet_s: float) -> None:
        self._saved = False
        if self._head.hang is not None:
            self._head.hang = None
            stall = f"The run went on after {seconds(quiet_s)} without progress."
            self._notifier.note("run", f"{stall} {FILE} shows where it stood.")
            self._notifier.say(f"fitprof: {stall}")
            if self._output is not None:
                self._output.show_soon = True

    def fails(self, error: Exception) -> None:
        """Under `strict` this raises, and Python prints it as the thread ends."""
        Guard(PART, self._notifier).fail(error)

    def _save(self, save: Callable[[Record], None]) -> None:
        assert self._output is not None
        with self._output.lock:
            save(self._record())
        self._saved = True
