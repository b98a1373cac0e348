"""Tells the later runs of a study or a sweep, which print one line, from a run of its own."""

import inspect
import os
from collections import deque
from contextlib import suppress
from types import CodeType
from typing import NamedTuple

_MOST_FOLDERS, _MOST_KEPT = 5, 64


class _Start(NamedTuple):
    """Where a run was started from."""

    calls: list[tuple[int, int]]  # each one's code, by its id, and line
    folder: str | None
    codes: list[CodeType]  # kept so that their ids stay theirs


_starts: deque[_Start] = deque(maxlen=_MOST_KEPT)


def is_repeat() -> bool:
    """Whether the same chain of calls has led here before, as a loop over trials does.

    In a new working folder it is another job, up to a few times. A notebook's cell is compiled anew
    each time that it runs, so it never repeats.
    """
    start, frame = _Start([], None, []), inspect.currentframe()
    while frame := frame and frame.f_back:
        start.calls.append((id(frame.f_code), frame.f_lineno))
        start.codes.append(frame.f_code)
    with suppress(OSError):
        start = start._replace(folder=os.getcwd())
    folders = [each.folder for each in list(_starts) if each.calls == start.calls]
    if not (repeats := start.folder in folders or len(folders) >= _MOST_FOLDERS):
        _starts.append(start)
    return repeats
