"""`fitprof.section` and `fitprof.Timings`."""

import asyncio
import functools
import inspect
import os
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import parent_process
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from torch.compiler import is_compiling

from fitprof.collect import annotations
from fitprof.collect.sections.durations import DurationsByName
from fitprof.collect.sections.worker_files import Inbox, Outbox, SectionCall
from fitprof.estimator.shapes.sandbox import TRIAL_THREADS
from fitprof.private.profiler_api import profiler_recording
from fitprof.record.parts import Section
from fitprof.record.redact import describe
from fitprof.render import frames, terminal, views

if TYPE_CHECKING:
    import pandas

F = TypeVar("F", bound=Callable[..., Any])
Token = tuple[int, Any]  # when a section began, and its range in the trace

_collectors: list["Timings"] = []
_outbox: Outbox | None = None
_lock = threading.RLock()


def _after_fork() -> None:
    global _lock, _outbox
    _lock, _outbox = threading.RLock(), None
    _collectors.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _parent_collects() -> bool:
    global _outbox
    if (parent := parent_process()) is None:
        return False
    with _lock:
        _outbox = _outbox or Outbox(cast(int, parent.pid))
    return _outbox.wanted()


def begin(name: str) -> Token | None:
    if is_compiling():
        return None
    try:
        if not (_collectors or profiler_recording() or _parent_collects()):
            return None
        if TRIAL_THREADS and threading.get_ident() in TRIAL_THREADS:
            return None
        annotation = annotations.begin(name) if profiler_recording() else None
    except Exception as error:  # noqa: BLE001  # the boundary
        _fail(error)
        return None
    return time.perf_counter_ns(), annotation


def end(name: str, token: Token | None, count: bool = True) -> None:
    if token is not None:
        try:
            ns = time.perf_counter_ns() - token[0]
            annotations.end(token[1])
            if count:
                report(name, ns)
        except Exception as error:  # noqa: BLE001  # the boundary
            _fail(error)


def report_faults(timings: "Timings", fail: Callable[[Exception], None]) -> None:
    """While `timings` is open, `fail` hears of each fault in timing a section."""
    timings._fail = fail


def _fail(error: Exception) -> None:
    for fail in [timings._fail for timings in _collectors if timings._fail] or [_warn]:
        fail(error)


def _warn(error: Exception) -> None:
    with suppress(Warning):
        warnings.warn(f"fitprof could not time a section: {describe(error)}", stacklevel=1)


def report(name: str, ns: int) -> None:
    def call() -> SectionCall:
        return SectionCall(
            name, time.time() - ns / 1e9, ns / 1e6, os.getpid(), threading.get_ident()
        )

    with _lock:
        for timings in _collectors:
            timings._table.row(name).add(ns)
            if timings._calls is not None:
                timings._calls.append(call())
        if _parent_collects() and _outbox is not None:
            _outbox.send(call(), ns)


def _caller() -> object:
    try:
        return asyncio.current_task()
    except RuntimeError:  # no event loop
        return threading.get_ident()


class section:
    """Times a block, or each call of a function, for the running callback or `Timings`.

    The time is the host's: work that is only launched on a GPU is not waited for.
    """

    __slots__ = ("_name", "_open")

    def __init__(self, name: str) -> None:
        if type(name) is not str and not isinstance(name, str):
            raise TypeError(f'a section needs a name, as in section("decode"), not {name!r}')
        self._name = name if name.isascii() else annotations.decodable(name)
        self._open: list[tuple[object, Token]] = []  # it may serve several threads or tasks

    def __enter__(self) -> None:
        # What `begin` would find, without the call: mostly, nothing collects.
        wanted = _collectors or profiler_recording() or is_compiling() or parent_process()
        if wanted and (token := begin(self._name)):
            self._open.append((_caller(), token))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._open:
            caller = _caller()
            if entries := [entry for entry in self._open.copy() if entry[0] == caller]:
                self._open.remove(entries[-1])
                end(self._name, entries[-1][1])

    def __call__(self, function: F) -> F:
        name = self._name

        def timed(*args: Any, **kwargs: Any) -> Any:
            if (token := begin(name)) is None:
                return function(*args, **kwargs)
            try:
                return function(*args, **kwargs)
            finally:
                end(name, token)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with section(name):
                return await function(*args, **kwargs)

        def generating(*args: Any, **kwargs: Any) -> Any:
            with section(name):
                return (yield from function(*args, **kwargs))

        wrapper = awaited if inspect.iscoroutinefunction(function) else timed
        wrapper = generating if inspect.isgeneratorfunction(function) else wrapper
        return cast(F, functools.wraps(function)(wrapper))


class Timings:
    """Collects sections while it is open: from all threads, and from worker processes.

    Args:
        keep_calls: Also keep every call, with its time, process and thread. Memory then grows.
    """

    def __init__(self, keep_calls: bool = False) -> None:
        self._table = DurationsByName()
        self._calls: list[SectionCall] | None = [] if keep_calls else None
        self._inbox: Inbox | None = None
        self._fail: Callable[[Exception], None] | None = None

    def __enter__(self) -> "Timings":
        if self._inbox is not None:
            raise RuntimeError("this Timings is open already")
        self._inbox = Inbox(keep_calls=self._calls is not None)
        with _lock:
            _collectors.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        inbox, self._inbox = self._inbox, None
        with _lock:
            if inbox is None or self not in _collectors:  # a forked child's copy
                return
            _collectors.remove(self)
        try:
            self._table.merge(inbox.read())
            if self._calls is not None:
                self._calls += inbox.calls()
        finally:
            inbox.close()

    @property
    def sections(self) -> dict[str, Section]:
        """By name: `count`, `total_ms`, `mean_ms`, `std_ms`, `min_ms` and `max_ms`."""
        table = DurationsByName()
        with _lock:
            table.merge(self._table)
            if self._inbox is not None:
                table.merge(self._inbox.read())
        return {name: durations.section() for name, durations in table.items()}

    def to_dataframe(self, table: str = "sections") -> "pandas.DataFrame":
        """The table "sections", or, with `keep_calls`, "calls"."""
        return frames.dataframe(self._frame(table))

    def to_csv(self, path: str | os.PathLike[str], table: str = "sections") -> None:
        """Writes a table of `to_dataframe`."""
        Path(path).expanduser().write_bytes(frames.csv_bytes(self._frame(table)))

    def _frame(self, table: str) -> frames.Frame:
        if table == "sections":
            return frames.named(Section, self.sections)
        if table != "calls" or self._calls is None:
            raise ValueError(
                'the tables are "sections" and, with Timings(keep_calls=True), "calls"'
            )
        calls = [*self._calls, *(self._inbox.calls() if self._inbox else ())]
        calls.sort(key=lambda call: call.start_s)
        return frames.Frame(list(SectionCall._fields), list(calls))

    def __str__(self) -> str:
        return terminal.table(views.sections(self.sections)) or "No section ran."

    def _repr_html_(self) -> str:
        from fitprof.render import pages

        return pages.fragment([views.sections(self.sections)], [])
