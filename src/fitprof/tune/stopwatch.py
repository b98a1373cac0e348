"""Times a few short passes over a fit's loaders, and projects them to the whole fit.

A pass is an epoch or a validation. Its time is a fixed part, such as the start of workers, plus
a pace for each batch. The first pass of a kind has a fixed part of its own: it warms up.
"""

import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

_LEAST_BATCHES = 3
_WARM_UP_SHARE = 0.25  # of the measuring time, for a first epoch that others follow
_VALIDATION_SHARE = 0.25
_ENOUGH = 0.7
_UNKNOWN_EPOCH = 10_000  # batches
_UNKNOWN_VALIDATION = 50
_UNKNOWN_EPOCHS = 100


class FitLength(NamedTuple):
    """How long the user's fit is. What is not known is infinite."""

    epoch_batches: float
    epochs: float
    batches: float
    # Validation comes after so many batches, epochs or seconds; none of them means never.
    validate_batches: float = math.inf
    validate_epochs: float = math.inf
    validate_s: float = math.inf

    def closed(self) -> "FitLength":
        """With a stated length in place of each unknown one."""
        epoch = self.epoch_batches
        if math.isinf(epoch):
            epoch = self.batches if math.isfinite(self.batches) else _UNKNOWN_EPOCH
        batches = min(self.batches, epoch * self.epochs)
        batches = batches if math.isfinite(batches) else epoch * _UNKNOWN_EPOCHS
        return self._replace(
            epoch_batches=epoch, epochs=math.ceil(batches / epoch), batches=batches
        )

    def validations(self, training_s: float) -> float:
        if math.isfinite(self.validate_s):
            return training_s // self.validate_s
        if math.isinf(self.validate_epochs):
            return self.batches // self.validate_batches
        every = min(self.validate_batches, self.epoch_batches)
        whole, rest = divmod(self.batches, self.epoch_batches)
        in_last = rest // every if (whole + 1) % self.validate_epochs == 0 else 0
        return whole // self.validate_epochs * (self.epoch_batches // every) + in_last


@dataclass
class TimedPass:
    """One epoch or one validation. Each loader has its marks: batches done, and the time."""

    seconds: float = 0.0
    marks: dict[int, list[tuple[int, float]]] = field(default_factory=dict)
    drained_at: int = 0  # batches of an epoch, with those after its last mark

    def done(self, loader: int) -> int:
        return max(self.drained_at, self.marks[loader][-1][0]) if loader in self.marks else 0

    def paced(self, loader: int) -> tuple[int, float]:
        marks = self.marks.get(loader) or [(0, 0.0)]
        return marks[-1][0] - marks[0][0], marks[-1][1] - marks[0][1]


def _pace(passes: list[TimedPass], loader: int) -> float:
    """Seconds a batch. A loader that is too short for two marks has all of its time in it."""
    warm = passes[1:] or passes
    batches, seconds = map(sum, zip(*(each.paced(loader) for each in warm)))
    done = sum(each.done(index) for each in warm for index in each.marks)
    return seconds / batches if batches else sum(each.seconds for each in warm) / max(1, done)


def _fixed(passes: list[TimedPass], loaders: int) -> tuple[float, float]:
    """Of the first pass, and of a later one."""
    paces = [_pace(passes, loader) for loader in range(loaders)]
    each = [p.seconds - sum(p.done(i) * pace for i, pace in enumerate(paces)) for p in passes]
    return each[0], fmean(each[1:] or each)


class Projection(NamedTuple):
    """The whole fit."""

    training_s: float
    step_s: float
    first_s: float
    length: FitLength


def _round_up(number: float, multiple: int) -> int:
    return multiple * math.ceil(number / multiple)


class Stopwatch:
    """Chooses the batches at which to read the clock and to end an epoch, and keeps the times.

    Workers deliver in bursts, and an optimizer may step at every few batches only, so the pace is
    taken over whole periods of both.
    """

    def __init__(
        self, length: FitLength, workers: int, accumulation: int, measure_s: float, began: float
    ) -> None:
        self.length, self._measure_s = length, measure_s
        self._workers = max(1, workers)
        self._period = _round_up(self._workers, accumulation)
        self._epochs: list[TimedPass] = [TimedPass()]
        self._validations: list[TimedPass] = []
        self._validation_batches: list[float] = []
        self._began = began  # of the open epoch, moved on by its validations
        self._validation_began = 0.0

    @property
    def _only_warms_up(self) -> bool:
        return len(self._epochs) == 1 and self.length.closed().epochs > 1

    def first_mark(self) -> int:
        if self._only_warms_up:
            return _round_up(_LEAST_BATCHES, self._period)
        # During a slow first step, the workers get ahead by two batches each.
        return self._period * (_LEAST_BATCHES if len(self._epochs) == 1 else 1)

    def mark(self, done: int, now: float) -> int | None:
        """Returns the batch of the next mark, or None to cut the epoch here."""
        epoch = self._epochs[-1]
        epoch.marks.setdefault(0, []).append((done, now))
        (batches, seconds), period = epoch.paced(0), self._period
        if not batches:
            return done + _round_up(_LEAST_BATCHES, period)
        wanted_s = self._measure_s * (_WARM_UP_SHARE if self._only_warms_up else 1)
        pace = max(seconds / batches, 1e-9)
        if seconds < _ENOUGH * wanted_s:  # a burst may have hidden the true pace, so go in stages
            return done + _round_up(min((wanted_s - seconds) / pace, 4 * batches), period)
        left = self.length.epoch_batches - done
        return done + int(left) if 0 < left * pace < wanted_s / 2 else None

    def drains(self, done: int) -> None:
        """A batch that the workers had made ahead. As at a real epoch's end, it is off the pace."""
        self._epochs[-1].drained_at = done

    def loader_ends(self, done: int, now: float) -> None:
        """The epoch's last batch, which tells the length of a loader that has none."""
        self._epochs[-1].marks.setdefault(0, []).append((done, now))
        if math.isinf(self.length.epoch_batches):
            self.length = self.length._replace(epoch_batches=done)

    def loop_breaks(self, done: int, now: float) -> None:
        """The script itself has left the epoch, which is therefore no longer than this."""
        self._epochs[-1].marks.setdefault(0, []).append((done, now))
        self.length = self.length._replace(epoch_batches=done)

    def epoch_ends(self, now: float) -> bool:
        """Begins the next epoch, and returns whether enough is measured without it."""
        ended = list(self._epochs)
        ended[-1].seconds, self._began = now - self._began, now
        self._epochs.append(TimedPass())
        measured_s = sum(each.seconds for each in ended[1:] + self._validations[1:])
        return measured_s >= _ENOUGH * self._measure_s or len(ended) >= self.length.closed().epochs

    def validation_begins(self, batches: list[float], now: float) -> list[tuple[int, int]]:
        """Returns each loader's first mark, and the most batches to take from it."""
        self._validation_began, self._validation_batches = now, batches
        earlier, period = list(self._validations), self._workers
        self._validations.append(TimedPass())
        each_s = _VALIDATION_SHARE * self._measure_s / max(1, len(batches))
        limits = []
        for loader, length in enumerate(batches):
            affordable = each_s / max(_pace(earlier, loader), 1e-9) if earlier else 0
            most = period + _round_up(max(_LEAST_BATCHES, affordable), period)
            limits.append(_UNKNOWN_VALIDATION if math.isinf(length) else int(min(length, most)))
        return [(period, limit) for limit in limits]

    def validation_mark(self, loader: int, done: int, now: float) -> None:
        self._validations[-1].marks.setdefault(loader, []).append((done, now))

    def validation_ends(self, now: float) -> None:
        self._validations[-1].seconds = now - self._validation_began
        self._began += now - self._validation_began

    def validation_is_open(self) -> bool:
        """Whether a validation loader without a length had more batches than were taken."""
        unknown = (i for i, length in enumerate(self._validation_batches) if math.isinf(length))
        return any(self._validations[-1].done(i) >= _UNKNOWN_VALIDATION for i in unknown)

    def projection(self) -> Projection:
        epochs, length = [each for each in self._epochs if each.marks], self.length.closed()
        (first, later), pace = _fixed(epochs, 1), _pace(epochs, 0)
        total, once = first + (length.epochs - 1) * later + length.batches * pace, first - later
        if (passes := self._validations) and (count := length.validations(total)):
            lengths = self._validation_batches
            first, later = _fixed(passes, len(lengths))
            known = (passes[-1].done(i) if math.isinf(n) else n for i, n in enumerate(lengths))
            paced = sum(batches * _pace(passes, i) for i, batches in enumerate(known))
            total, once = total + first + (count - 1) * later + count * paced, once + first - later
        return Projection(total, pace, once if len(epochs) > 1 else _fixed(epochs, 1)[0], length)
