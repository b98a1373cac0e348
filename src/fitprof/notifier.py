"""What a run tells its user."""

import sys
import warnings
from contextlib import suppress
from typing import Any

from fitprof.record.notes import Note, NoteKind
from fitprof.render.terminal import emit, inert

_warned: dict[Any, Any] = {}  # Python's registry of the warnings that it has shown


class Notifier:
    """Keeps the notes for the profile, gives warnings, and prints. None of it can raise."""

    def __init__(self, verbose: bool, strict: bool) -> None:
        self.verbose, self.strict = verbose, strict
        self.repeats = False  # the run is a later one of a study, and prints little
        self.notes: list[Note] = []
        self._causes: set[str | None] = set()

    def note(self, kind: NoteKind, text: str) -> None:
        if (kind, text) not in self.notes:
            self.notes.append(Note(kind, text))

    def warn(self, message: str, cause: str | None = None) -> None:
        """One cause, such as a full disk, gets one warning however many parts it stops."""
        if cause is not None and cause in self._causes:
            return
        self._causes.add(cause)
        try:
            # With no line of source, which would be fitprof's own.
            warnings.warn_explicit(inert(message), UserWarning, "fitprof", 0, "fitprof", _warned)
        except Warning:  # under `-W error`, which is no reason to end the user's job
            self.alert(message)

    def alert(self, message: str) -> None:
        """For what must arrive even in a script that ignores warnings."""
        with suppress(OSError, ValueError):
            emit(inert(message), sys.stderr)

    def say(self, text: str, in_repeats: bool = False) -> None:
        if self.verbose and (in_repeats or not self.repeats):
            with suppress(OSError, ValueError):  # a closed pipe, or a full disk
                emit(text)
