"""Statistics of noisy trial times. A gain is the logarithm of a speed-up."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from scipy.special import stdtrit

LEAST_GAIN = math.log(1.03)  # less is not worth an edit
NOTABLE_GAIN = math.log(1.10)  # "no gain" needs this much to be ruled out
_USUAL_NOISE = 0.04  # of one trial, until trials have been repeated
_PRIOR_FREEDOM = 3
_CONFIDENCE = 0.95
# A trial is a projection of the fit, which no number of trials makes exact.
_PROJECTION_ERROR = 0.02
_PROJECTION_ERROR_OF_GAIN = 0.05


class PooledVariance(NamedTuple):
    """The sum of squares and the degrees of freedom of repeated trials of the same changes."""

    squares: float
    freedom: int

    @classmethod
    def within(cls, groups: Iterable[Sequence[float]]) -> "PooledVariance":
        repeated = [group for group in groups if len(group) > 1]
        squares = sum((value - fmean(group)) ** 2 for group in repeated for value in group)
        return cls(squares, sum(len(group) - 1 for group in repeated))

    def reach(self, others: "PooledVariance", first: int, second: int) -> float:
        """Of the interval around the difference between the means of that many trials.

        Some settings scatter far more than the rest, so the `others` count only as a few trials.
        """
        prior = (others.squares + 2 * _USUAL_NOISE**2) / (others.freedom + 2)
        variance = (self.squares + _PRIOR_FREEDOM * prior) / (self.freedom + _PRIOR_FREEDOM)
        error = math.sqrt(variance * (1 / first + 1 / second))
        return _student(max(self.freedom, others.freedom) + _PRIOR_FREEDOM) * error


def _student(freedom: int) -> float:
    return float(stdtrit(freedom, (1 + _CONFIDENCE) / 2))


class GainInterval(NamedTuple):
    """A gain from paired trials, and its interval."""

    gain: float
    low: float
    high: float

    @property
    def wins(self) -> bool:
        return self.low > 0 and self.gain >= LEAST_GAIN

    @property
    def rules_out_a_gain(self) -> bool:
        return self.high < NOTABLE_GAIN

    def needed_pairs(self, pairs: int) -> int:
        """How many would probably end it on one side, if this came from so many."""
        fixed = _projection_error(self.gain)
        room = max(self.gain, NOTABLE_GAIN - self.gain) - fixed
        return math.ceil(2 * pairs * ((self.high - self.gain - fixed) / room) ** 2)


def _projection_error(gain: float) -> float:
    return _PROJECTION_ERROR + _PROJECTION_ERROR_OF_GAIN * abs(gain)


def confirmed(gains: Sequence[float], search: PooledVariance) -> GainInterval:
    """Student's interval of two pairs or more.

    The search's trials add to what is known of the noise, but only a few, and never to the gain.
    """
    own, lent = PooledVariance.within([gains]), min(search.freedom, len(gains))
    lent_squares = 2 * lent * search.squares / search.freedom if lent else 0.0
    freedom, gain = own.freedom + lent, fmean(gains)
    error = math.sqrt((own.squares + lent_squares) / freedom / len(gains))
    reach = _student(freedom) * error
    reach += _projection_error(gain)
    return GainInterval(gain, gain - reach, gain + reach)
