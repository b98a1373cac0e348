"""The failure boundary: a part that fails is switched off, and training goes on."""

import signal
import sys
import traceback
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
    """Runs one part's work. The first fault switches the part off, and is reported once."""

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
        if _from_signal_handler(error) or (self._voice.strict and not self.on):
            raise error
        if not self.on:
            return
        self.on = False
        if self._switch_off is not None:
            with suppress(Exception):
                self._switch_off()
        if self._voice.strict:
            raise error
        message = f"{self._part} failed and was switched off: {describe(error)}"
        self._voice.note(f"{message[0].upper()}{message[1:]}.")
        self._voice.warn(f"fitprof: {message}. Training goes on.", describe(error))


def _from_signal_handler(error: Exception) -> bool:
    """A handler runs wherever the main thread happens to be. What it raises is the user's."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = [getattr(handler, "func", handler) for handler in handlers if callable(handler)]
    functions += [type(function).__call__ for function in functions]
    codes = {getattr(function, "__code__", None) for function in functions}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
