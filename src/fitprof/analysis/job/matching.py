"""Finds each collective in the traces of the ranks that took part in it.

The rank that comes last waits for nobody, so the shortest of the durations is the transfer. That
needs no common clock. Clocks only check a match, once they are aligned by the collectives' ends.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from statistics import median
from typing import NamedTuple

import numpy as np

from fitprof.record.job import CollectiveCall, Group, RankTimes

_SAME_SIZE = ("all_reduce", "all_gather", "reduce_scatter", "broadcast")  # on every rank
_ROOTED = ("broadcast", "reduce", "gather", "scatter", "send", "recv")  # a rank may leave early
_LEAST_SLACK_US, _SLACK = 2000, 0.05  # of a step, by which aligned ends may differ
Calls = dict[Hashable, list[CollectiveCall]]  # of one rank, by what its partners' have in common


class Match(NamedTuple):
    """What the ranks' calls of one collective have in common."""

    transfer_us: float
    exposed_us: float  # on the rank that waited least
    whole: bool  # no rank of its group is missing


class Matches:
    """The match of each call, and what speaks for a rank's being from another job."""

    def __init__(self, ranks: dict[int, RankTimes]) -> None:
        self._ranks, self._by_id = ranks, dict[int, Match]()
        self.clock_us: dict[int, float] = {}  # ahead of its partners'
        self._fits: defaultdict[int, list[bool]] = defaultdict(list)
        step_us = median(step.us for times in ranks.values() for step in times.steps)
        self._slack_us = max(_LEAST_SLACK_US, _SLACK * step_us)
        for (group, pair), partners in _partners(ranks).items():
            size = 2 if pair else group.size or len(partners)
            if 1 < len(partners) <= size:
                self._match(partners, whole=len(partners) == size)

    def of(self, call: CollectiveCall) -> Match | None:
        return self._by_id.get(id(call))

    def strangers(self) -> list[int]:
        """The ranks that lack most of their partners' collectives, or have them at other times."""
        return [rank for rank, fits in self._fits.items() if 2 * sum(fits) < len(fits)]

    def _match(self, partners: dict[int, Calls], whole: bool) -> None:
        holders = Counter(key for calls in partners.values() for key in calls)
        usual = [key for key, count in holders.items() if 2 * count > len(partners)]
        for rank, calls in partners.items():
            self._fits[rank] += [False for key in usual if key not in calls]
        shared = [key for key in usual if holders[key] == len(partners)]
        offsets = self._offsets(partners, shared)
        for key in shared:
            lists = {rank: calls[key] for rank, calls in partners.items()}
            in_order = len(set(map(len, lists.values()))) == 1
            for same in zip(*lists.values()) if in_order else _by_time(lists, offsets):
                transfer_us = min(call.us for call in same)
                ends = [call.start_us + call.us - offsets[r] for r, call in zip(lists, same)]
                ended, slack_us = median(ends), self._slack_us + transfer_us
                unchecked = in_order and same[0].name in _ROOTED
                fits = [unchecked or abs(end - ended) <= slack_us for end in ends]
                for rank, fit in zip(lists, fits):
                    self._fits[rank] += [fit] * in_order
                if all(fits):
                    match = Match(transfer_us, min(call.exposed_us for call in same), whole)
                    self._by_id |= dict.fromkeys(map(id, same), match)

    def _offsets(self, partners: dict[int, Calls], keys: list[Hashable]) -> dict[int, float]:
        """Of each rank's times from the first one's. With no calls to go by, clocks are trusted."""
        keys = [key for key in keys if len({len(calls[key]) for calls in partners.values()}) == 1]
        ends = {
            rank: [call.start_us + call.us for key in keys for call in calls[key]]
            for rank, calls in partners.items()
        }
        first, origins = next(iter(ends)), {rank: self._ranks[rank].origin_us for rank in ends}
        if not keys:
            return {rank: origins[first] - origins[rank] for rank in ends}
        offsets = {
            rank: median(a - b for a, b in zip(own, ends[first])) for rank, own in ends.items()
        }
        usual = sorted(offsets[rank] + origins[rank] for rank in ends)[(len(ends) - 1) // 2]
        self.clock_us |= {rank: offsets[rank] + origins[rank] - usual for rank in ends}
        return offsets


def _partners(ranks: dict[int, RankTimes]) -> dict[tuple[Group, frozenset[int]], dict[int, Calls]]:
    """The ranks' calls by group, and for sends and receives by their two peers."""
    found: defaultdict[tuple[Group, frozenset[int]], dict[int, Calls]] = defaultdict(dict)
    for rank, times in ranks.items():
        for call in times.calls:
            group, key = times.groups[call.group], _key(call)
            if key is not None and group.name != "?":
                calls = found[group, frozenset(call.peers or ())].setdefault(rank, {})
                calls.setdefault(key, []).append(call)
    return found


def _key(call: CollectiveCall) -> Hashable | None:
    if call.name in ("send", "recv"):
        return None if call.peers is None or call.step is None else (call.step, call.peers)
    if call.sequence is not None:
        return call.name, call.sequence
    return (
        None
        if call.step is None
        else (call.step, call.name, call.name in _SAME_SIZE and call.bytes)
    )


def _by_time(
    lists: dict[int, list[CollectiveCall]], offsets: dict[int, float]
) -> list[tuple[CollectiveCall, ...]]:
    """Where a rank's trace lacks some: for each of its calls, those that end nearest to it."""
    ends = {r: np.array([c.start_us + c.us - offsets[r] for c in own]) for r, own in lists.items()}
    fewest = min(ends.values(), key=len)
    nearest = [[own[abs(ends[r] - end).argmin()] for end in fewest] for r, own in lists.items()]
    return list(zip(*nearest))
