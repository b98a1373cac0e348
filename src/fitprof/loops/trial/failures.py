"""Ends a trial with what its fit raised, before any handler of the script's can run."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from fitprof.record.redact import describe
from fitprof.tune.inside import running_trial
from fitprof.tune.protocol import Failure


def fail(error: BaseException | None) -> NoReturn:
    if error is None:
        trial = running_trial()
        trial.fail(Failure("the fit ended" if trial.turn else "the fit trained on no batch"))
    traceback.print_exception(error)
    memory = (MemoryError, sys.modules["torch"].OutOfMemoryError)
    # The CPU's allocator, and a rank that was spawned, raise no type of their own.
    worded = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    running_trial().fail(Failure(describe(error), isinstance(error, memory) or worded))


@contextmanager
def ending_the_trial() -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # noqa: BLE001
        fail(error)
    fail(None)
