"""What torch.compile keeps of its graph breaks and recompilations, for the whole process."""

import re
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from fitprof.private.names import Private

_counters = Private("torch._dynamo.utils:counters")
_breaks = Private("torch._dynamo.utils:graph_break_reasons")
_guard_failures = Private("torch._dynamo.utils:guard_failures")
_skip_code = Private("torch._dynamo.eval_frame:skip_code")
_QUOTED_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')


class Event(NamedTuple):
    """A place in the user's code, and torch's own words for what happened there."""

    file: str
    line: int
    function: str
    reason: str


def _loaded() -> bool:
    return "torch._dynamo" in sys.modules


def never_compile(*functions: Any) -> None:
    """Python calls a trace function inside compiled code too, where it must not be taken in."""
    codes = [function.__code__ for function in functions]
    for code in codes:
        _skip_code(code)
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]


def graph_breaks() -> Iterator[Event]:
    for each in list(_breaks.value) if _loaded() else ():
        for frame in each.user_stack[-1:] if each.graph_break else ():
            yield Event(frame.filename, frame.lineno, frame.name, each.reason)


def guard_failures() -> Iterator[tuple[Event, int, CodeType]]:
    """The last of each function's, how many it had, and its code."""
    for code, reasons in list(_guard_failures.value.items()) if _loaded() else ():
        if reasons:
            reason = str(getattr(reasons[-1], "reason", reasons[-1]))
            place = code.co_filename, code.co_firstlineno, code.co_name
            # Newer versions quote the line that made the guard.
            for file, line, function in _QUOTED_FRAME.findall(reason)[-1:]:
                place = file, int(line), function
            yield Event(*place, reason), len(reasons), code


def frames_given_up() -> tuple[int, str | None]:
    """How many functions it began to compile and then left to eager mode, and its last reason."""
    if not _loaded():
        return 0, None
    frames, reasons = (_counters.value.get(name, {}) for name in ("frames", "unimplemented"))
    return frames.get("total", 0) - frames.get("ok", 0), next(reversed(reasons), None)
