"""How long a loop of the user's own is, read from the `for` statements around it."""

import ast
import inspect
import linecache
import math
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from fitprof.loops.trial.places import is_passed_over

_RANGES = ("range", "trange")


class PlannedLength(NamedTuple):
    """What is not known is infinite."""

    epochs: float = math.inf
    batches: float = math.inf
    may_break: bool = False


class _Loop(NamedTuple):
    """A loop that is running."""

    node: ast.For | ast.While
    frame: FrameType
    fetches: bool  # its own iterator is being advanced


def planned_length() -> PlannedLength:
    """For the pass over a loader that is being advanced."""
    walked = traceback.walk_stack(inspect.currentframe())
    frames = [each for each in walked if not is_passed_over(each[0].f_globals.get("__name__", ""))]
    if not frames or not linecache.getlines(frames[0][0].f_code.co_filename):
        return PlannedLength()
    in_generator = frames[0][0].f_code.co_flags & inspect.CO_GENERATOR
    if not (loops := list(_loops(frames))):
        return PlannedLength()
    breaks = any(isinstance(node, ast.Break) for loop in loops[:2] for node in ast.walk(loop.node))
    if not loops[0].fetches:  # it takes its batches with next()
        return PlannedLength(batches=math.prod(map(_rounds, loops)), may_break=breaks)
    if in_generator:  # such as one that cycles through the loader
        return PlannedLength(batches=_rounds(loops[0]), may_break=breaks)
    return PlannedLength(_rounds(loops[1]) if loops[1:] else 1, may_break=breaks)


def _loops(frames: list[tuple[FrameType, int]]) -> Iterator[_Loop]:
    """The innermost first."""
    for frame, line in frames:
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            source = "".join(linecache.getlines(frame.f_code.co_filename))
            for node in reversed(list(ast.walk(ast.parse(source)))):
                if isinstance(node, ast.For | ast.While) and (
                    frame.f_code.co_firstlineno <= node.lineno <= line <= (node.end_lineno or 0)
                ):
                    yield _Loop(node, frame, line < node.body[0].lineno)


def _rounds(loop: _Loop) -> float:
    for call in ast.walk(loop.node.iter) if isinstance(loop.node, ast.For) else ():
        if isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2] in _RANGES:
            bounds = ast.Tuple(call.args, ast.Load())
            if not any(isinstance(node, ast.Call) for node in ast.walk(bounds)):
                try:
                    names = loop.frame.f_globals, loop.frame.f_locals
                    return len(range(*eval(ast.unparse(bounds), *names)))
                except Exception:  # noqa: BLE001  # the names are the user's
                    break
    return math.inf
