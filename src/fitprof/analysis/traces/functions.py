"""Turns the Python calls of a trace made with `with_stack=True` into the user's lines.

Such a trace has the line at which a function begins, and not the one that it is at.
"""

import re

import numpy as np

from fitprof.analysis.files import is_framework
from fitprof.analysis.traces.events import FUNCTION, LINE, OPERATOR, Events
from fitprof.analysis.traces.operators import steps_of

_CALL = re.compile(r"(.+)\((\d+)\): (.+)")


def as_lines(events: Events) -> Events:
    """Without its calls, and with the innermost one of the user's at each time, as a line."""
    calls = events.of_kind(FUNCTION)
    if not calls.any():
        return events
    others = np.flatnonzero(~calls)
    calls &= events.named(_is_users)
    threads = events.thread[events.of_kind(OPERATOR) & np.isin(events.thread, events.thread[calls])]
    if events.of_kind(LINE).any() or not len(threads):
        return events.select(others)
    steps = steps_of(events)
    calls &= events.thread == (
        events.thread[steps[0]] if len(steps) else np.bincount(threads).argmax()
    )
    rows, starts, ends = _innermost(events, np.flatnonzero(calls).tolist())
    found, added = events.select(np.append(others, rows).astype(int)), slice(len(others), None)
    within = (0.0, events.end[others].max())
    found.start[added], found.end[added] = np.clip(starts, *within), np.clip(ends, *within)
    found.duration[added] = found.end[added] - found.start[added]
    found.kind[added], found.key[added], found.link[added] = LINE, -1, -1
    for name in np.unique(found.name[added]).tolist():
        file, line, function = _CALL.findall(found.names[name])[0]
        found.names[name] = f"{file}:{line}"
        found.sites[found.names[name]] = (function, None)
    found.by_function = True
    return found


def _is_users(name: str) -> bool:
    call = _CALL.fullmatch(name)
    return bool(call and not is_framework(call[1]))


def _innermost(events: Events, rows: list[int]) -> tuple[list[int], list[float], list[float]]:
    """The stretches in which each call runs none of the others."""
    starts, ends = events.start.data, events.end.data
    found: tuple[list[int], list[float], list[float]] = ([], [], [])
    running: list[int] = []
    now = -np.inf
    for row in (*sorted(rows, key=lambda row: (starts[row], -ends[row])), -1):
        until = starts[row] if row >= 0 else np.inf
        while running and now < until:
            if (end := min(ends[running[-1]], until)) > now:
                for column, value in zip(found, (running[-1], now, end)):
                    column.append(value)  # type: ignore[attr-defined]
                now = end
            if ends[running[-1]] <= until:
                running.pop()
        now = until
        running.append(row)
    return found
