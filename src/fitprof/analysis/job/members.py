"""Picks the traces that are one job's ranks in the same steps, and says what it leaves out."""

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from fitprof.record.job import RankTimes
from fitprof.record.parts import Trace

_MOST_NAMED = 8


class Member(NamedTuple):
    """One rank's trace."""

    trace: Trace
    times: RankTimes

    @property
    def kind(self) -> tuple[int | None, str | None]:
        return self.times.world_size, self.times.backend

    @property
    def steps(self) -> frozenset[int]:
        return frozenset(step.step for step in self.times.steps)


def members(traces: list[Trace]) -> tuple[dict[int, Member], list[str]]:
    """By rank. Of several such sets, it is the one with most ranks, and then the latest."""
    ranked = [Member(trace, trace.rank_times) for trace in traces if trace.rank_times]
    firsts = {(each.kind, each.steps): each for each in ranked}.values()
    sets = [_beside(first, ranked) for first in firsts]
    chosen = max(sets, key=lambda s: (len(s), max(max(m.steps) for m in s.values())), default={})
    reasons: dict[str, list[str]] = {}
    for trace in traces:
        if chosen and (trace.rank not in chosen or chosen[trace.rank].trace is not trace):
            named = f"{trace.file} (rank {trace.rank})" if trace.rank_times else trace.file
            reasons.setdefault(_why_left_out(trace, chosen), []).append(named)
    return chosen, [f"Left out, {why}: {some(files)}." for why, files in reasons.items()]


def _beside(first: Member, others: list[Member]) -> dict[int, Member]:
    """Where two traces are of one rank, the one that began nearer to the most is taken."""
    kind, steps = first.kind, first.steps
    alike = [each for each in others if each.kind == kind and each.steps & steps]
    began_us = sorted(each.times.origin_us for each in alike)[len(alike) // 2]
    found: dict[int, Member] = {}
    for each in sorted(
        alike, key=lambda m: (-len(m.steps & steps), abs(m.times.origin_us - began_us))
    ):
        if each.trace.rank not in found and each.steps & steps:
            found[each.trace.rank], steps = each, each.steps & steps
    return dict(sorted(found.items()))


def _why_left_out(trace: Trace, chosen: dict[int, Member]) -> str:
    if trace.rank_times is None:
        return "as from a different job, since nothing shows other ranks"
    own, usual = Member(trace, trace.rank_times), next(iter(chosen.values()))
    if own.kind != usual.kind:
        sides = (
            f"{size or 'unknown'} ranks on {on or 'no backend'}"
            for size, on in (own.kind, usual.kind)
        )
        return f"as from a different job, with {' and not '.join(sides)}"
    if trace.rank in chosen and own.steps & chosen[trace.rank].steps:
        return "as from a different job, since another file has the same rank and steps"
    return "as from other steps, or from a different job"


def some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more:,} more" * (more > 0)


def ranges(numbers: Iterable[int]) -> str:
    """Such as "2, 4 to 127"."""
    runs = groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    lists = ([number for _, number in run] for _, run in runs)
    return some([f"{r[0]} to {r[-1]}" if len(r) > 2 else ", ".join(map(str, r)) for r in lists])
