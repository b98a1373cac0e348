"""Tells the later runs of a study or a sweep, which print one line, from a run of its own."""

import inspect
from collections import deque
from types import CodeType

_MOST_CALLERS = 64
# The code objects are kept so that their ids stay theirs.
_callers: deque[tuple[object, list[CodeType]]] = deque(maxlen=_MOST_CALLERS)


def is_repeat(folder: str | None) -> bool:
    """Whether the same chain of calls has led here before in that folder, as a loop of trials does.

    A notebook's cell is compiled anew each time that it runs, so it never repeats.
    """
    calls, codes, frame = [], [], inspect.currentframe()
    while frame := frame and frame.f_back:
        calls.append((id(frame.f_code), frame.f_lineno))
        codes.append(frame.f_code)
    if not (known := any((folder, calls) == earlier for earlier, _ in list(_callers))):
        _callers.append(((folder, calls), codes))
    return known
