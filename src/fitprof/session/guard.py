"""The failure boundary: a part that fails is switched off, and training goes on."""

import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from fitprof.record.redact import describe
from fitprof.render.terminal import emit, inert

T = TypeVar("T")


class Voice:
    """What a run says: notes for the profile, warnings, and printed lines."""

    def __init__(self, verbose: bool, strict: bool) -> None:
        self.verbose, self.strict = verbose, strict
        self.notes: list[str] = []
        self._causes: set[str | None] = set()

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def warn(self, message: str, cause: str | None = None) -> None:
        """One cause, such as a full disk, gets one warning however many parts it stops."""
        if cause is not None and cause in self._causes:
            return
        self._causes.add(cause)
        try:
            warnings.warn(inert(message), stacklevel=2)
        except Warning:  # under `-W error`, which is no reason to end the user's job
            with suppress(OSError, ValueError):
                emit(inert(message), sys.stderr)

    def say(self, text: str) -> None:
        if self.verbose:
            with suppress(OSError, ValueError):  # a closed pipe, or a full disk
                emit(text)


class Guard:
    def __init__(
        self, part: str, voice: Voice, switch_off: Callable[[], object] | None = None
    ) -> None:
        self.on = True
        self._part, self._voice, self._switch_off = part, voice, switch_off

    def __call__(self, work: Callable[..., T], *args: Any) -> T | None:
        if not self.on:
            return None
        try:
            return work(*args)
        except Exception as error:  # noqa: BLE001  # this is the boundary
            self.fail(error)
            return None

    def fail(self, error: Exception) -> None:
        self.on = False
        if self._switch_off is not None:
            with suppress(Exception):
                self._switch_off()
        if self._voice.strict:
            raise error
        message = f"{self._part} failed and was switched off: {describe(error)}"
        self._voice.note(f"{message[0].upper()}{message[1:]}.")
        self._voice.warn(f"fitprof: {message}. Training goes on.", describe(error))
