"""Times the fetches of a loop whose iterator an adapter holds."""

from collections.abc import Iterator
from typing import Any, TypeVar

from fitprof.guard import Guard
from fitprof.loops.wrappers import read_ahead_to_its_end
from fitprof.session.events import LoopEvents

T = TypeVar("T")


def timed_next(iterator: Iterator[T], loader: Any, events: LoopEvents, guard: Guard) -> T:
    guard(events.fetch_begins, True)
    try:
        batch = next(iterator)
    except StopIteration:
        guard(events.fetch_ends, StopIteration)
        raise
    guard(lambda: events.fetch_ends(None, read_ahead_to_its_end(loader)))
    return batch
