"""Samples one thread's stack from another thread, and weighs each sample by the time it stands for.

A profile hook, as pyinstrument's, would displace the user's own, slow each call, and give a loop's
time to the next line that calls something. Sampling keeps a little of that bias, between calls
that take only microseconds.
"""

import math
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from fitprof.collect.lines.callee import Callee, callee
from fitprof.private import python_api

# Else a thread that runs Python keeps the interpreter for 5 ms, and is caught at its next operator.
_SWITCH_INTERVAL_S = 0.000011  # which no user would choose
_DEFAULT_SWITCH_INTERVAL_S = 0.005
_MOST_SAMPLES = 1000  # the interval grows, so that any length takes a few times this many
_MOST_FRAMES = 200
_lock = threading.Lock()


def _change_switch_interval(before_s: float, after_s: float) -> None:
    """One that the user has set is left alone."""
    if math.isclose(sys.getswitchinterval(), before_s):
        sys.setswitchinterval(after_s + 1e-9)  # it is rounded down


def restore_switch_interval() -> None:
    """Also for the end of a run: the user may have saved the short one, and put it back later."""
    _change_switch_interval(_SWITCH_INTERVAL_S, _DEFAULT_SWITCH_INTERVAL_S)


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    restore_switch_interval()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Site(NamedTuple):
    """A place in the code."""

    module: str
    file: str
    function: str
    line: int


class Sample(NamedTuple):
    """A stack with its outermost frame first, and the native function that it was in."""

    slot: str
    stack: tuple[Site, ...]
    callee: Callee | None


class Sampler:
    """Samples the thread that makes it. `slot` tells what that thread is doing."""

    def __init__(self, slot: Callable[[], str], interval_s: float = 0.001) -> None:
        self._slot, self._interval_s, self._target = slot, interval_s, threading.get_ident()
        self._stop, self._thread = threading.Event(), threading.Thread()
        self._spent: Counter[tuple[str, tuple[tuple[int, int], ...]]] = Counter()
        self._places: dict[tuple[int, int], tuple[Site, Any, dict[str, Any]]] = {}
        self._callees: dict[tuple[int, int], Callee | None] = {}
        self._error: Exception | None = None

    def start(self) -> None:
        self._stop.clear()
        self._thread = threading.Thread(target=self.run, name="fitprof-lines", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(5.0)

    def run(self, longest_s: float = float("inf")) -> None:
        """On another thread, until `stop`."""
        if not _lock.acquire(blocking=False):  # a second fit, in a thread of its own
            return
        try:
            _change_switch_interval(_DEFAULT_SWITCH_INTERVAL_S, _SWITCH_INTERVAL_S)
            began = last = time.perf_counter_ns()
            while (last - began) / 1e9 < longest_s:
                if self._stop.wait(max(self._interval_s, (last - began) / 1e9 / _MOST_SAMPLES)):
                    break
                earlier, last = last, time.perf_counter_ns()
                self._spent[self._slot(), self._stack()] += last - earlier
        except Exception as error:  # noqa: BLE001  # `take` raises it, inside the boundary
            self._error = error
        finally:
            restore_switch_interval()
            _lock.release()

    def _stack(self) -> tuple[tuple[int, int], ...]:
        stacks = python_api.current_stacks()
        frames = stacks.get(self._target, [])
        if frames and frames[0].f_globals.get("__name__") == "torch.autograd.graph":
            # A device's backward pass runs its Python functions on a thread that Python never made.
            known = {t.ident for t in threading.enumerate() if not t.name.startswith("Dummy-")}
            frames = next((f for ident, f in stacks.items() if ident not in known), []) + frames
        keys = []
        for frame in frames[:_MOST_FRAMES]:
            code, names = frame.f_code, frame.f_globals
            keys.append(key := (id(code), frame.f_lasti))
            if key not in self._places:
                line = python_api.line_at(code, key[1])
                site = Site(str(names.get("__name__")), code.co_filename, code.co_name, line)
                self._places[key] = (site, code, names)
        return tuple(keys)

    def take(self) -> Counter[Sample]:
        """The nanoseconds of each stack since the last call."""
        if self._error is not None:
            raise self._error
        spent, self._spent, samples = self._spent, Counter(), Counter[Sample]()
        for (slot, keys), ns in spent.items():
            if keys:
                if keys[0] not in self._callees:
                    _, code, names = self._places[keys[0]]
                    self._callees[keys[0]] = callee(code, keys[0][1], names)
                stack = tuple(self._places[key][0] for key in reversed(keys))
                samples[Sample(slot, stack, self._callees[keys[0]])] += ns
        return samples
