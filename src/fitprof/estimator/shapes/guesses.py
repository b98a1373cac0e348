"""Placeholder values for a step that reads a tensor which a run on shapes has not computed.

A value that is only logged or checked does not change the step's work. That is tested, not
assumed: the step runs again with other values, and each run that completes must do the same work.
"""

import inspect
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from msgspec import Struct
from msgspec.structs import replace

from fitprof.estimator.errors import NeedsValues

_FLOATS, _INTEGERS = (0.5, -1e4, 1e4), (1, 0, 3)
_MOST_CONDITIONS = 6
_MOST_READS_AT_ONE_PLACE = 5000  # past this, a loop is waiting for a value that never comes
_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}")


class Guess(Struct, frozen=True):
    """One choice of values. A condition is false unless its place is in `true_at`."""

    number: int = 0  # which of the placeholder numbers
    true_at: frozenset[str] = frozenset()


class ValueReads(Struct):
    """Which values one run has read."""

    numbers: bool = False
    conditions: list[str] = []  # their places, the latest last
    finite: bool = False  # a check for NaN or infinity was assumed to pass

    def __bool__(self) -> bool:
        return self.numbers or self.finite or bool(self.conditions)


class Guesser:
    """Gives one run its placeholder values."""

    def __init__(self, guess: Guess) -> None:
        self.reads = ValueReads()
        self._guess = guess
        self._counts: Counter[str] = Counter()

    def value(self, dtype: torch.dtype, expected: bool | None = None) -> bool | int | float:
        if expected is not None:
            self.reads.finite = True
            return expected
        place = _place()
        self._counts[place] += 1
        if self._counts[place] > _MOST_READS_AT_ONE_PLACE:
            raise NeedsValues("the step loops on a tensor's value")
        if dtype is torch.bool:
            self.reads.conditions = [*(p for p in self.reads.conditions if p != place), place]
            return place in self._guess.true_at
        self.reads.numbers = True
        return (_FLOATS if dtype.is_floating_point else _INTEGERS)[self._guess.number]


def _place() -> str:
    """The instruction outside torch and fitprof that is running."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}:{frame.f_lasti}" if frame else ""


def after_failure(guess: Guess, reads: ValueReads) -> Guess | None:
    """What to try when a check in the step has rejected the values. None when nothing is left."""
    last = reads.conditions[-1] if reads.conditions else None
    if last and last not in guess.true_at and len(guess.true_at) < _MOST_CONDITIONS:
        return replace(guess, true_at=guess.true_at | {last})
    if reads.numbers and guess.number + 1 < len(_FLOATS):
        return Guess(guess.number + 1)
    return None


def alternatives(guess: Guess, reads: ValueReads) -> Iterator[Guess]:
    """Each differs from `guess` in the numbers or in one condition, and is not known to fail."""
    if len(reads.conditions) > _MOST_CONDITIONS:
        raise NeedsValues("the step branches on tensors' values in many places")
    for number in range(guess.number + 1, len(_FLOATS)) if reads.numbers else ():
        yield replace(guess, number=number)
    for place in reads.conditions:
        if place not in guess.true_at:
            yield replace(guess, true_at=guess.true_at | {place})
