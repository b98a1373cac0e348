"""What the restarts of a resumed job have cost, and how often it should save."""

import math
from itertools import pairwise
from typing import NamedTuple

from fitprof.record.attempts import Attempt

_LOSES_NOTHING = 1  # steps; a job that saves when it is told to stop loses no more


class Restarts(NamedTuple):
    """The figures over all attempts. The last three need to know where each one resumed."""

    attempts: int
    wall_s: float
    downtime_s: float  # between an attempt's end and the start of the next one's process
    restore_s: float  # from there to its first step
    steps: int  # that ran, the repeated ones too
    repeated_steps: int | None
    repeated_s: float | None
    goodput: float | None


class Interval(NamedTuple):
    """The seconds between checkpoints that lose the least time, by Young's formula of 1974."""

    best_s: float
    now_s: float
    save_s: float
    failures: int
    between_failures_s: float

    def lost_share(self, interval_s: float) -> float:
        """To saving, and to the half of an interval that a failure undoes."""
        return self.save_s / interval_s + interval_s / 2 / self.between_failures_s


def restarts(attempts: list[Attempt]) -> Restarts | None:
    if len(attempts) < 2 or (wall_s := attempts[-1].ended_at - attempts[0].began_at) <= 0:
        return None
    earlier = attempts[:-1]
    known = all(each.kept_steps is not None for each in earlier)
    repeated_s = sum(max(0.0, each.steps_s - (each.kept_s or 0.0)) for each in earlier)
    kept_s = sum(each.steps_s for each in attempts) - repeated_s
    return Restarts(
        attempts=len(attempts),
        wall_s=wall_s,
        downtime_s=sum(max(0.0, b.began_at - a.ended_at) for a, b in pairwise(attempts)),
        restore_s=sum((a.trained_from or a.ended_at) - a.began_at for a in attempts[1:]),
        steps=sum(each.steps for each in attempts),
        repeated_steps=sum(map(_lost_steps, earlier)) if known else None,
        repeated_s=repeated_s if known else None,
        goodput=min(1.0, kept_s / wall_s) if known else None,
    )


def _lost_steps(attempt: Attempt) -> int:
    return 0 if attempt.kept_steps is None else max(0, attempt.steps - attempt.kept_steps)


def checkpoint_interval(attempts: list[Attempt]) -> Interval | None:
    """None until the job has both saved and failed."""
    failed = [
        each
        for each in attempts[:-1]
        if each.status != "finished" and _lost_steps(each) > _LOSES_NOTHING
    ]
    saves, saving_s = (
        sum(getattr(a, n) for a in attempts) for n in ("checkpoints", "checkpoint_s")
    )
    running_s = saving_s + sum(each.steps_s for each in attempts)
    if not (failed and saves and saving_s > 0):
        return None
    save_s, between_s = saving_s / saves, running_s / len(failed)
    step_s = sum(each.steps_s for each in attempts) / sum(each.steps for each in attempts)
    best_s = max(step_s, math.sqrt(2 * save_s * between_s))
    return Interval(best_s, running_s / saves, save_s, len(failed), between_s)
