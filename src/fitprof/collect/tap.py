"""Stands in for `trainer.profiler`, whose actions are the exact spans of a step's phases.

It is no subclass of Lightning's Profiler, since one that is discarded tears itself down.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch

_MOST_ACTIONS = 2000  # a user's own action names may be endless


class Span(Protocol):
    def __enter__(self) -> object: ...

    def __exit__(self, *error: Any) -> None: ...


class Calls:
    """A span made of two functions."""

    __slots__ = ("_enter", "_leave")

    def __init__(self, enter: Callable[[], None] | None, leave: Callable[[], None] | None) -> None:
        self._enter, self._leave = enter, leave

    def __enter__(self) -> None:
        if self._enter is not None:
            self._enter()

    def __exit__(self, *error: Any) -> None:
        if self._leave is not None:
            self._leave()


class _Nothing:
    """Some thirty actions a step get this. Built-in functions spare each two Python calls."""

    __enter__: Any = staticmethod(type(None))
    __exit__ = staticmethod("".format)  # takes any arguments, and gives something false


_NOTHING: Any = _Nothing()


class _Spans(dict[str, Span]):
    def __init__(self, span_for: Callable[[str], Span | None]) -> None:
        self._span_for = span_for

    def __missing__(self, action: str) -> Span:
        span = self._span_for(action) or _NOTHING
        if span is not _NOTHING or len(self) < _MOST_ACTIONS:
            self[action] = span
        return span


class Tap:
    def __init__(self, inner: Any, span_for: Callable[[str], Span | None]) -> None:
        self.inner = inner
        self._spans = _Spans(span_for)
        # Lightning's default does nothing, but slowly. Skipping it pays for the timing.
        self._delegates = type(inner).__name__ != "PassThroughProfiler"
        if not self._delegates:
            vars(self)["profile"] = self._spans.__getitem__

    def profile(self, action_name: str) -> AbstractContextManager[Any]:
        return self._both(action_name)

    def start(self, action_name: str) -> None:
        if self._delegates:
            self.inner.start(action_name)
        self._spans[action_name].__enter__()

    def stop(self, action_name: str) -> None:
        self._spans[action_name].__exit__(*sys.exc_info())
        if self._delegates:
            self.inner.stop(action_name)

    def forget_actions(self) -> None:
        self._spans.clear()

    def hide_from_compiler(self) -> None:
        """A compiled step that calls `manual_backward` would have its timing traced into it."""
        hidden = {name: torch.compiler.disable(getattr(self, name)) for name in ("start", "stop")}
        vars(self).update(hidden, profile=lambda action: _Hidden(self, action))

    @contextmanager
    def _both(self, action: str) -> Iterator[Any]:
        with self.inner.profile(action) as value, self._spans[action]:
            yield value

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("inner"), name)

    def __reduce__(self) -> Any:
        return next, (iter([self.inner]),)


class _Hidden:
    def __init__(self, tap: Tap, action: str) -> None:
        self._tap, self._action = tap, action

    def __enter__(self) -> None:
        self._tap.start(self._action)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self._tap.stop(self._action)
