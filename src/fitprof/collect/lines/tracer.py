"""Follows which line of the user's a thread is in, exactly, by a trace function.

A sampler cannot place an operator that takes microseconds to launch, nor a native call that keeps
the interpreter lock. A trace function can, and slows Python, so it gets a budget of events.
It never displaces a debugger's or a coverage tool's.
"""

import os
import sys
import threading
import time
from functools import cache
from inspect import isfunction
from types import CodeType, FrameType
from typing import Any

from fitprof.collect.lines import ownership
from fitprof.private import compiler_api
from fitprof.private.names import Unsupported

BUDGET, _LINE = 60_000, 2  # in calls, which come to about 40 ms; a line counts as two
Context = tuple[Any, ...]  # the caller's context, a code object and its line; () is nobody's


def obstacle() -> str | None:
    """Why lines cannot be followed now."""
    if sys.version_info < (3, 11):  # a trace function there copies locals out and back in
        return "that needs Python 3.11"
    if not (sys.gettrace() is None or _installed()):
        return "a debugger or a coverage tool is following them"
    return _hide_from_compiler()


@cache
def _hide_from_compiler() -> str | None:
    """All that the trace function calls is in this module or in `ownership`."""
    spaces = (globals(), vars(ownership), vars(LineTracer), vars(_Call))
    try:
        compiler_api.never_compile(
            *(f for space in spaces for f in space.values() if isfunction(f))
        )
    except Unsupported as error:
        return str(error)
    return None


def _installed() -> "LineTracer | None":
    owner = getattr(sys.gettrace(), "__self__", None)
    return owner if isinstance(owner, LineTracer) else None


def _stop_in_child() -> None:
    if tracer := _installed():
        tracer.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)


class _Call:
    """A running function of the user's."""

    __slots__ = ("caller", "context", "hits", "offset")

    def __init__(self, caller: Context, frame: FrameType) -> None:
        self.caller, self.context = caller, (caller, frame.f_code, frame.f_lineno or 0)
        self.offset = frame.f_lasti
        self.hits: dict[int, int] = {}  # by line


class LineTracer:
    """Follows the thread that makes it. `visits` has when each context began, by the wall clock."""

    def __init__(self) -> None:
        self._events = self._last_event = 0
        self.offset = 0  # of the last line, for a sampler that finds the thread entering the next
        self.visits: list[tuple[int, Context, int]] = []  # each with the events until then
        self.repeats: dict[tuple[CodeType, int], int] = {}  # the most, in one call
        self._thread = threading.get_ident()
        self._calls: list[_Call] = []
        self._is_users: dict[str, bool] = {}  # by file

    def start(self) -> None:
        """If it runs already, this renews its budget."""
        if threading.get_ident() != self._thread or obstacle():
            return
        if (running := _installed()) is not self:
            (running or self).stop()
            self._install()
        else:
            self._visit(self._calls[-1].context if self._calls else ())
        self._last_event = self._events + BUDGET

    def _visit(self, context: Context) -> None:
        self.visits.append((time.time_ns(), context, self._events))

    def _install(self) -> None:
        context: Context = ()
        for frame in reversed(self._frames_in_loop()):
            if frame.f_trace is None:
                self._calls.append(_Call(context, frame))
                context, frame.f_trace = self._calls[-1].context, self._in_users_code
        self._visit(context)
        sys.settrace(self._on_call)

    def stop(self) -> None:
        """From another thread, it ends at the next call or line."""
        self._last_event = 0
        if threading.get_ident() != self._thread:
            return
        if _installed() is self:
            sys.settrace(None)
            self._visit(())
        while self._calls:
            self._count(self._calls.pop())
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_trace == self._in_users_code:
                frame.f_trace = None
            frame = frame.f_back

    def _frames_in_loop(self) -> list[FrameType]:
        """The user's, the innermost first. The line that calls `fit` owns none of the loop's time.

        A frame of ours in the list would make a cycle, and keep the callers' tensors alive.
        """
        frames: list[FrameType] = []
        frame: FrameType | None = sys._getframe()
        while frame is not None and not ownership.is_loop(_module(frame)):
            frames += [frame] * self._users(frame)
            frame = frame.f_back
        return frames

    def _users(self, frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        if (found := self._is_users.get(file)) is None:
            found = self._is_users[file] = ownership.is_users(_module(frame), file)
        return found

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        self._events += 1
        try:
            if self._events >= self._last_event:
                return self.stop()
            if self._is_users.get(frame.f_code.co_filename) is False or not self._users(frame):
                return None
            if self._calls and frame.f_code.co_name[0] == "<":  # a generator expression is a loop
                caller = self._calls[-1]
                caller.hits[caller.context[2]] = caller.hits.get(caller.context[2], 0) + 1
            self._calls.append(_Call(self._calls[-1].context if self._calls else (), frame))
        except Exception:  # noqa: BLE001  # as at the recursion limit; it would reach the user
            return sys.settrace(None)
        self.offset = frame.f_lasti
        return self._in_users_code

    def _in_users_code(self, frame: FrameType, event: str, _: Any) -> Any:
        self._events += _LINE
        try:
            if self._events >= self._last_event or not self._calls:
                frame.f_trace = None
                return self.stop()
            call = self._calls[-1]
            if event == "line":
                line, hits = frame.f_lineno, call.hits
                hits[line] = hits.get(line, 0) + 1
                call.context = (call.caller, frame.f_code, line)
                self.offset = call.offset = frame.f_lasti
                self.visits.append((time.time_ns(), call.context, self._events))
            elif event == "return":
                self._count(self._calls.pop())
                self.offset = self._calls[-1].offset if self._calls else 0
                self._visit(call.caller)
        except Exception:  # noqa: BLE001
            return sys.settrace(None)
        return self._in_users_code

    def _count(self, call: _Call) -> None:
        for line, hits in call.hits.items():
            if hits > 1 and hits > self.repeats.get(key := (call.context[1], line), 0):
                self.repeats[key] = hits


ON_LINE = LineTracer._in_users_code.__code__


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
