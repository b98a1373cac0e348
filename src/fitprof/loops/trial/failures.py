"""Ends a trial with what its fit raised, before any handler of the script's can run."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from fitprof.record.redact import describe
from fitprof.tune.inside import running_trial
from fitprof.tune.protocol import Failure

_ENDED = Failure("the script's own loop came to its end", "ended")


def fail(error: BaseException | None) -> NoReturn:
    if error is None:
        trial = running_trial()
        trial.fail(_ENDED if trial.turn else Failure("the fit trained on no batch"))
    traceback.print_exception(error)
    memory = (MemoryError, sys.modules["torch"].OutOfMemoryError)
    # The CPU's allocator, and a rank that was spawned, raise no type of their own.
    worded = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    full = isinstance(error, memory) or worded
    running_trial().fail(Failure(describe(error), "out of memory" if full else "crashed"))


@contextmanager
def ending_the_trial() -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # noqa: BLE001
        fail(error)
    fail(None)
