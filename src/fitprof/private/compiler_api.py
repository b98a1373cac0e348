"""What torch.compile keeps of its graph breaks and recompilations, for the whole process."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

from fitprof.private.names import Private

_counters = Private("torch._dynamo.utils:counters")
_breaks = Private("torch._dynamo.utils:graph_break_reasons")
_guard_failures = Private("torch._dynamo.utils:guard_failures")


class Event(NamedTuple):
    """A place in the user's code, and torch's own words for what happened there."""

    file: str
    line: int
    function: str
    reason: str


def _loaded() -> bool:
    return "torch._dynamo" in sys.modules


def graph_breaks() -> Iterator[Event]:
    for each in list(_breaks.value) if _loaded() else ():
        for frame in each.user_stack[-1:] if each.graph_break else ():
            yield Event(frame.filename, frame.lineno, frame.name, each.reason)


def guard_failures() -> Iterator[tuple[Event, int]]:
    """The last of each function's, and how many it had."""
    for code, reasons in list(_guard_failures.value.items()) if _loaded() else ():
        if reasons:
            reason = str(getattr(reasons[-1], "reason", reasons[-1]))
            yield Event(code.co_filename, code.co_firstlineno, code.co_name, reason), len(reasons)


def frames_given_up() -> tuple[int, str | None]:
    """How many functions it began to compile and then left to eager mode, and its last reason."""
    if not _loaded():
        return 0, None
    frames, reasons = (_counters.value.get(name, {}) for name in ("frames", "unimplemented"))
    return frames.get("total", 0) - frames.get("ok", 0), next(reversed(reasons), None)
