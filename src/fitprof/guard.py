"""The failure boundary: a part that fails is switched off, and training goes on."""

import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from fitprof.notifier import Notifier
from fitprof.record.notes import NoteKind
from fitprof.record.redact import describe

T = TypeVar("T")


class Guard:
    """Runs one part's work. The first fault switches the part off, and is reported once."""

    def __init__(
        self,
        part: str,
        notifier: Notifier,
        switch_off: Callable[[], object] | None = None,
        kind: NoteKind = "run",
    ) -> None:
        self.on = True
        self._part, self._notifier, self._switch_off, self._kind = part, notifier, switch_off, kind

    def __call__(self, work: Callable[..., T], *args: Any) -> T | None:
        if not self.on:
            return None
        try:
            return work(*args)
        except Exception as error:  # noqa: BLE001  # this is the boundary
            self.fail(error)
            return None

    def fail(self, error: Exception) -> None:
        if _from_signal_handler(error) or (self._notifier.strict and not self.on):
            raise error
        if not self.on:
            return
        self.on = False
        if self._switch_off is not None:
            with suppress(Exception):
                self._switch_off()
        if self._notifier.strict:
            raise error
        message = f"{self._part} failed and was switched off: {describe(error)}"
        self._notifier.note(self._kind, f"{message[0].upper()}{message[1:]}.")
        self._notifier.warn(f"fitprof: {message}. Training goes on.", describe(error))


def _from_signal_handler(error: Exception) -> bool:
    """A handler runs wherever the main thread happens to be. What it raises is the user's."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = [getattr(handler, "func", handler) for handler in handlers if callable(handler)]
    functions += [type(function).__call__ for function in functions]
    codes = {getattr(function, "__code__", None) for function in functions}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
