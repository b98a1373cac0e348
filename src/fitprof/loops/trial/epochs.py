"""How many epochs a loop of the user's own has, read from the `for` statement around it."""

import ast
import inspect
import linecache
import math
import traceback
from types import FrameType

from fitprof.loops.trial.places import is_passed_over

_RANGES = ("range", "trange")


def planned_epochs() -> float:
    """For the pass over a loader that is running. Infinite if that cannot be told."""
    walked = traceback.walk_stack(inspect.currentframe())
    frames = [
        (f, line) for f, line in walked if not is_passed_over(f.f_globals.get("__name__", ""))
    ]
    loops: list[tuple[ast.For | ast.While, FrameType]] = []  # the innermost first
    for frame, line in frames:
        source = "".join(linecache.getlines(frame.f_code.co_filename))
        if not (loops or source) or frame.f_code.co_flags & inspect.CO_GENERATOR:
            return math.inf
        around = [
            node
            for node in ast.walk(ast.parse(source))
            if isinstance(node, ast.For | ast.While)
            and frame.f_code.co_firstlineno <= node.lineno <= line <= (node.end_lineno or 0)
        ]
        if not loops and not (around and line < around[-1].body[0].lineno):
            return math.inf  # it takes its batches with next()
        loops += ((node, frame) for node in reversed(around))
        if len(loops) > 1:
            return _rounds(*loops[1])
    return 1


def _rounds(loop: ast.For | ast.While, frame: FrameType) -> float:
    for call in ast.walk(loop.iter) if isinstance(loop, ast.For) else ():
        if isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2] in _RANGES:
            bounds = ast.Tuple(call.args, ast.Load())
            if not any(isinstance(node, ast.Call) for node in ast.walk(bounds)):
                try:
                    return len(range(*eval(ast.unparse(bounds), frame.f_globals, frame.f_locals)))
                except Exception:  # noqa: BLE001  # the names are the user's
                    break
    return math.inf
