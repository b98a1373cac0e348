"""Dotted names as a tree."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple


class Node(NamedTuple):
    """One row of a tree."""

    name: str
    label: str  # the part of the name below its parent
    depth: int
    folded: int  # children that are left out


def walk(weights: Mapping[str, float], limit: int, least_share: float = 0.0) -> list[Node]:
    """The `limit` heaviest names, each below its parent, in their own order."""
    least = least_share * max(weights.values(), default=0.0)
    heaviest = sorted(weights, key=lambda name: (-weights[name], len(name)))[:limit]
    shown = {name for name in heaviest if weights[name] >= least}
    shown |= {above for name in shown for above in _ancestors(name) if above in weights}
    children: dict[str | None, list[str]] = defaultdict(list)
    for name in weights:
        children[next((above for above in _ancestors(name) if above in weights), None)].append(name)

    def below(parent: str | None, depth: int) -> Iterator[Node]:
        for name in filter(shown.__contains__, children[parent]):
            label = name.removeprefix(f"{parent}.") if parent else name
            folded = sum(child not in shown for child in children[name])
            yield Node(name, label or "(model)", depth, folded)
            yield from below(name, depth + 1)

    return list(below(None, 0))


def _ancestors(name: str) -> Iterable[str]:
    while name:
        name = name.rpartition(".")[0]
        yield name
