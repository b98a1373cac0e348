"""Stands in for `trainer.profiler`, whose actions are the exact spans of a step's phases.

It is no subclass of Lightning's Profiler, since one that is discarded tears itself down.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, contextmanager
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

import torch
from lightning.pytorch.profilers import PassThroughProfiler
from pytorch_lightning.profilers import PassThroughProfiler as OlderPassThroughProfiler

from fitprof.guard import Guard
from fitprof.session.events import LoopEvents

_MOST_ACTIONS = 2000  # a user's own action names may be endless
_IGNORE: Any = "".format  # a built-in function that takes any arguments, and gives something false


class Span(NamedTuple):
    """What to do as an action begins and ends. `leave` gets the type of its exception, or None."""

    enter: Callable[[], None] | None
    leave: Callable[[Any], None] | None


class Phase(ContextDecorator):
    """An action that is one slot's time. Most of a step's are, so these take the fewest calls."""

    def __init__(self, events: LoopEvents, guard: Guard, slot: str, updates: bool = False) -> None:
        self._events, self._guard, self._slot, self._updates = events, guard, slot, updates

    def __enter__(self) -> None:
        try:
            self._events.enter(self._slot, self._updates)
        except Exception as error:  # noqa: BLE001  # the boundary
            self._guard.fail(error)

    def __exit__(self, kind: Any = None, value: Any = None, traceback: Any = None) -> None:
        try:
            self._events.leave(self._slot)
        except Exception as error:  # noqa: BLE001  # the boundary
            self._guard.fail(error)


class _Untimed(ContextDecorator):
    """An action that is not timed. A step has thirty, so its methods are built-in functions."""

    __slots__ = ("__enter__",)
    __exit__ = staticmethod(_IGNORE)

    def __init__(self, action: str) -> None:
        self.__enter__: Any = repeat(action).__next__


class _Timed(ContextDecorator):
    """A span inside the failure boundary."""

    def __init__(self, action: str, span: Span, guard: Guard) -> None:
        self._action, self._guard, (self._enter, self._leave) = action, guard, span

    def __enter__(self) -> str:
        if self._enter is not None:
            self._guard(self._enter)
        return self._action

    def __exit__(self, kind: Any, value: Any, traceback: Any) -> None:
        if self._leave is not None:
            self._guard(self._leave, kind)


class ProfilerProxy:
    """Wraps a profiler, and passes for it: to `isinstance`, to pickle, and in its attributes."""

    inner: Any
    _span: Any
    _guard: Guard
    _delegates: bool

    def __init__(self, inner: Any, guard: Guard) -> None:
        # Lightning's default does nothing, but slowly. Skipping it pays for the timing.
        delegates = type(inner) not in (PassThroughProfiler, OlderPassThroughProfiler)
        vars(self).update(inner=inner, _guard=guard, _delegates=delegates)
        self.follow(None)

    def follow(self, span_for: Callable[[str], Span | Phase | None] | None) -> None:
        """From here on, actions have the spans that `span_for` gives, or none."""

        def timed(action: str) -> _Timed | Phase | None:
            found = span_for and span_for(action)
            return _Timed(action, found, self._guard) if isinstance(found, Span) else found or None

        @lru_cache(_MOST_ACTIONS)
        def span(action_name: str) -> Any:
            return self._guard(timed, action_name) or _Untimed(action_name)

        vars(self).update({"_span": span} if self._delegates else {"_span": span, "profile": span})

    @contextmanager
    def profile(self, action_name: str) -> Iterator[Any]:
        with self.inner.profile(action_name) as value, self._span(action_name):
            yield value

    def start(self, action_name: str) -> None:
        if self._delegates:
            self.inner.start(action_name)
        self._span(action_name).__enter__()

    def stop(self, action_name: str) -> None:
        self._span(action_name).__exit__(*sys.exc_info())
        if self._delegates:
            self.inner.stop(action_name)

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
    """An action's span that torch.compile does not look into."""

    def __init__(self, proxy: ProfilerProxy, action: str) -> None:
        self._proxy, self._action = proxy, action

    def __enter__(self) -> str:
        self._proxy.start(self._action)
        return self._action

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self._proxy.stop(self._action)
