"""Stands in for `trainer.profiler`, whose actions are the exact spans of a step's phases.

It is no subclass of Lightning's Profiler, since one that is discarded tears itself down.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, contextmanager
from functools import lru_cache
from itertools import repeat
from typing import Any, Protocol

import torch
from lightning.pytorch.profilers import PassThroughProfiler
from pytorch_lightning.profilers import PassThroughProfiler as OlderPassThroughProfiler

from fitprof.collect.backlog import Backlog

_MOST_ACTIONS = 2000  # a user's own action names may be endless
_NO_ERROR = (None, None, None)

Fail = Callable[[Exception], None]


class Span(Protocol):
    can_wait: bool  # it only moves the timer, so it may go through the backlog

    def __enter__(self) -> object: ...

    def __exit__(self, *error: Any) -> None: ...


_IGNORE: Any = "".format  # a built-in function that takes any arguments, and gives something false


class Calls:
    """A span made of two functions."""

    __slots__ = ("__enter__", "__exit__", "can_wait")

    def __init__(
        self,
        enter: Callable[[], None] | None,
        leave: Callable[[], None] | None,
        can_wait: bool = False,
    ) -> None:
        self.can_wait = can_wait
        self.__enter__: Any = enter or _IGNORE
        self.__exit__: Any = (lambda *_: leave()) if leave else _IGNORE


class _Untimed(ContextDecorator):
    """Some thirty actions a step get this. Built-in functions spare each two Python calls."""

    __slots__ = ("__enter__",)
    __exit__ = staticmethod(_IGNORE)

    def __init__(self, action: str) -> None:
        self.__enter__: Any = repeat(action).__next__


class _Timed(ContextDecorator):
    """A span inside the failure boundary."""

    def __init__(self, action: str, span: Span, backlog: Backlog, fail: Fail) -> None:
        self._action, self._backlog, self._fail = action, backlog, fail
        self._enter, self._leave, self._can_wait = span.__enter__, span.__exit__, span.can_wait

    def __enter__(self) -> str:
        try:
            backlog = self._backlog
            if self._can_wait and (now := backlog.now()) < backlog.until_ns:
                backlog.events.append((now, self._enter, ()))
            else:
                backlog.replay()
                self._enter()
        except Exception as error:  # noqa: BLE001  # the boundary
            self._fail(error)
        return self._action

    def __exit__(self, kind: Any, value: Any, traceback: Any) -> None:
        if self._leave is _IGNORE:
            return
        try:
            backlog = self._backlog
            if kind is None and self._can_wait and (now := backlog.now()) < backlog.until_ns:
                backlog.events.append((now, self._leave, _NO_ERROR))
            else:
                backlog.replay()
                self._leave(kind, value, traceback)
        except Exception as error:  # noqa: BLE001  # the boundary
            self._fail(error)


class Tap:
    """Passes for the profiler that it wraps: to `isinstance`, to pickle, and in its attributes."""

    inner: Any
    _span: Any
    _fail: Fail
    _delegates: bool

    def __init__(
        self, inner: Any, span_for: Callable[[str], tuple[Span, Backlog] | None], fail: Fail
    ) -> None:
        @lru_cache(_MOST_ACTIONS)
        def span(action_name: str) -> Any:
            try:
                if (found := span_for(action_name)) is not None:
                    return _Timed(action_name, *found, fail)
                return _Untimed(action_name)
            except Exception as error:  # noqa: BLE001  # the boundary
                fail(error)
                return _Untimed(action_name)

        # Lightning's default does nothing, but slowly. Skipping it pays for the timing.
        delegates = type(inner) not in (PassThroughProfiler, OlderPassThroughProfiler)
        vars(self).update(inner=inner, _span=span, _fail=fail, _delegates=delegates)
        if not delegates:
            vars(self)["profile"] = span

    @contextmanager
    def profile(self, action_name: str) -> Iterator[Any]:
        with self.inner.profile(action_name) as value, self._span(action_name):
            yield value

    def start(self, action_name: str) -> None:
        if self._delegates:
            self.inner.start(action_name)
        try:
            self._span(action_name).__enter__()
        except Exception as error:  # noqa: BLE001  # the boundary
            self._fail(error)

    def stop(self, action_name: str) -> None:
        try:
            self._span(action_name).__exit__(*sys.exc_info())
        except Exception as error:  # noqa: BLE001  # the boundary
            self._fail(error)
        if self._delegates:
            self.inner.stop(action_name)

    def forget_actions(self) -> None:
        self._span.cache_clear()

    def hide_from_compiler(self) -> None:
        """A compiled step that calls `manual_backward` would have its timing traced into it."""
        hidden = {name: torch.compiler.disable(getattr(self, name)) for name in ("start", "stop")}
        vars(self).update(hidden, profile=lambda action_name: _Hidden(self, action_name))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("inner"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.inner, name, value)

    def __reduce__(self) -> Any:
        return next, (iter([self.inner]),)


class _Hidden(ContextDecorator):
    def __init__(self, tap: Tap, action: str) -> None:
        self._tap, self._action = tap, action

    def __enter__(self) -> str:
        self._tap.start(self._action)
        return self._action

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self._tap.stop(self._action)
