"""Sums the calls of collectives up, for one rank or as means over several."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from fitprof.analysis.job.matching import Match
from fitprof.record.job import Collective, CollectiveCall, Group, RankTimes

_IN_RINGS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")
_MOST_ROWS = 30


class Links(NamedTuple):
    """What connects a kind of GPU, in GB/s in one direction."""

    within_node: float
    between_nodes: float  # for each GPU
    gpus_per_node: int


def rank_collectives(times: RankTimes) -> list[Collective]:
    return job_collectives({0: times}, lambda _: None, None)


def job_collectives(
    ranks: dict[int, RankTimes],
    match_of: Callable[[CollectiveCall], Match | None],
    links: Links | None,
) -> list[Collective]:
    """The most exposed first."""
    alike: defaultdict[tuple[str, int | None, float | None], list[CollectiveCall]]
    alike = defaultdict(list)
    for times in ranks.values():
        nodes = [_gpus_in_a_node(group, ranks, links) for group in times.groups]
        for call in times.calls:
            size = times.groups[call.group].size
            alike[call.name, size, _link(call.name, size, nodes[call.group], links)].append(call)
    rows = [_row(calls, len(ranks), match_of, *key[1:]) for key, calls in alike.items()]
    return sorted(rows, key=lambda row: (-row.exposed_us, -row.total_us))[:_MOST_ROWS]


def _row(
    calls: list[CollectiveCall],
    ranks: int,
    match_of: Callable[[CollectiveCall], Match | None],
    size: int | None,
    link: float | None,
) -> Collective:
    def most(
        name: Callable[[CollectiveCall], str | None], among: list[CollectiveCall]
    ) -> str | None:
        weights = Counter[str | None]()
        for call in among:
            weights[name(call)] += round(1000 * call.exposed_us + call.us) + 1
        return weights.most_common(1)[0][0]

    def mean(total: float) -> float:
        return round(total / ranks, 3)

    sized = [call.bytes for call in calls if call.bytes is not None]
    caller = most(lambda call: call.caller, calls)
    row = Collective(
        name=calls[0].name,
        count=len(calls) / ranks if len(calls) % ranks else len(calls) // ranks,
        bytes=mean(sum(sized)) if len(sized) == len(calls) else None,
        total_us=mean(sum(call.us for call in calls)),
        exposed_us=mean(sum(call.exposed_us for call in calls)),
        link_gb_per_s=link,
        group_size=size,
        kernel=most(lambda call: call.kernel, calls) or "",
        caller=caller,
        where=most(lambda call: call.where, [call for call in calls if call.caller == caller]),
    )
    if matched := [(call, match) for call in calls if (match := match_of(call))]:
        row.transfer_us = mean(sum(match.transfer_us for _, match in matched))
        row.wait_us = mean(sum(call.us - match.transfer_us for call, match in matched))
        row.unmatched_us = mean(sum(call.us for call in calls if not match_of(call)))
    timed = [
        (call.bytes, match.transfer_us) for call, match in matched if call.bytes and match.whole
    ]
    if size and (us := sum(us for _, us in timed)):
        moved = _bus_factor(row.name, size) * sum(count for count, _ in timed)
        row.bus_gb_per_s = float(f"{moved / us / 1000:.5g}")
    return row


def _bus_factor(name: str, size: int) -> float:
    """The share of the bytes that each rank's link carries, as nccl-tests defines it."""
    parts = ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")
    return (size - 1) / size * (1 + (name == "all_reduce")) if name in (*parts, "all_reduce") else 1


def _gpus_in_a_node(group: Group, ranks: dict[int, RankTimes], links: Links | None) -> int | None:
    """Of a group's, by its hosts' names or else by its ranks."""
    world_size = next(iter(ranks.values())).world_size
    if links is None or not (group.ranks or (group.size and group.size == world_size)):
        return None
    members = group.ranks or range(group.size or 0)
    named = len(members) <= len(ranks) and all(r in ranks and ranks[r].host for r in members)
    if not (named or group.ranks):
        return min(len(members), links.gpus_per_node)
    nodes = Counter(ranks[rank].host if named else rank // links.gpus_per_node for rank in members)
    return min(nodes.values())


def _link(name: str, size: int | None, in_node: int | None, links: Links | None) -> float | None:
    if links is None or in_node is None:
        return None
    if in_node == size:
        return links.within_node
    # Rings leave a node through the network cards of all its ranks at once.
    return min(links.within_node, links.between_nodes * (in_node if name in _IN_RINGS else 1))
