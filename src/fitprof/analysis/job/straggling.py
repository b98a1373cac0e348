"""Compares ranks step by step, since their means hide a straggler that changes."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from fitprof.record import job
from fitprof.record.job import RankStep, Straggling

Table = NDArray[Any]  # a row for each step, and a column for each rank
_LATE = 0.05  # of a step
_LARGER, _FOLLOWS = 1.1, 0.7
_LEAST_UPDATES = 6
_MOST_NAMED = 8


def straggling(
    ranks: list[int], own_ms: Table, step_ms: float, parts_ms: Mapping[str, Table], sizes: Table
) -> Straggling | None:
    """The cause is the first part that has half of the lag. None if no rank is ever late."""
    steps, order = np.arange(len(own_ms)), np.argsort(own_ms, axis=1, kind="stable")
    last, usual = (steps, order[:, -1]), (steps, order[:, (len(ranks) - 1) // 2])
    lag_ms = own_ms[last] - own_ms[usual]
    if not (late := lag_ms > _LATE * step_ms).any():
        return None
    ratio = None
    if sizes.all():
        ratio = float(np.average(sizes[last] / sizes[usual], weights=lag_ms))
    explaining = (
        n for n, ms in parts_ms.items() if 2 * (ms[last] - ms[usual]).sum() > lag_ms.sum()
    )
    cause = next(explaining, None)
    if cause in (None, job.SLOWER_COMPUTE) and ratio and ratio >= _LARGER:
        cause = job.LARGER_BATCH
    counts = np.bincount(last[1][late], minlength=len(ranks))
    shares = np.bincount(last[1][late], lag_ms[late], len(ranks)) / lag_ms[late].sum()
    named = [n for n in np.argsort(-shares, kind="stable")[:_MOST_NAMED].tolist() if counts[n]]
    return Straggling(
        steps=len(steps),
        step_ms=step_ms,
        lag_ms=float(lag_ms.mean()),
        balanced_ms=float((own_ms[last] - own_ms.mean(1)).mean()),
        late={ranks[n]: int(counts[n]) for n in named},
        shares={ranks[n]: round(float(shares[n]), 3) for n in named},
        cause=cause,
        size_ratio=ratio,
    )


def in_clean_steps(by_rank: Mapping[int, list[RankStep]]) -> Straggling | None:
    """Ranks meet at each update, so the steps that accumulate for one are taken together."""
    steps = {rank: {each.step: each for each in own} for rank, own in by_rank.items()}
    updates = _whole_updates(list(steps.values()))
    if len(steps) < 2 or len(updates) < _LEAST_UPDATES:
        return None
    rows = [[[astuple(own[n])[2:] for n in update] for own in steps.values()] for update in updates]
    total, own, outside, loader, garbage, sizes = np.array(rows).mean(2).transpose(2, 0, 1)
    total, parts = total.mean(1), {job.GARBAGE_COLLECTION: garbage, job.DATA_LOADER: loader}
    # Where ranks wait inside the passes, their own times are equal, and only the step's tells.
    tables = [own, *(_in_ms(values, total) for values in (outside, garbage, sizes))]
    found = [straggling(list(steps), each, float(total.mean()), parts, sizes) for each in tables]
    often = [each for each, table in zip(found, tables) if each and _is_repeated(table)]
    most_ms = max((each.lag_ms for each in often), default=0.0)
    return next((each for each in often if each.lag_ms >= _FOLLOWS * most_ms), None)


def _is_repeated(own_ms: Table) -> bool:
    """Whether its two worst steps leave much of the lag. A pause or two comes in most runs."""
    lag_ms = np.sort(own_ms.max(1) - own_ms.mean(1))
    return bool(4 * lag_ms[:-2].sum() > lag_ms.sum())


def _whole_updates(ranks: list[dict[int, RankStep]]) -> list[list[int]]:
    """The steps of each update that was clean on all ranks."""
    found: list[list[int]] = []
    steps: list[int] = []
    for step in sorted(set(ranks[0]).intersection(*ranks)):
        steps = [*steps, step] if steps and steps[-1] == step - 1 else [step]
        if ranks[0][step].updates:
            found, steps = [*found, steps], []
    usual = Counter(map(len, found)).most_common(1)
    return [update for update in found if len(update) == usual[0][0]]


def _in_ms(values: Table, total_ms: NDArray[Any]) -> Table:
    """What they cost, if the step's time follows the largest of them. Else zeros."""
    largest = values.max(1)
    if (
        not (np.ptp(largest) and np.ptp(total_ms))
        or np.corrcoef(largest, total_ms)[0, 1] < _FOLLOWS
    ):
        return np.zeros(values.shape)
    slope = min(np.polyfit(largest, total_ms, 1)[0], total_ms.mean() / largest.mean())
    return values * float(slope)
