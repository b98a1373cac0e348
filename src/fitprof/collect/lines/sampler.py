"""Samples one thread's stack from another thread, and weighs each sample by the time it stands for.

A profile hook, as pyinstrument's, would displace the user's own, slow each call, and give a loop's
time to the next line that calls something. Sampling keeps a little of that bias, between calls
that take only microseconds. It also books native code that keeps the interpreter lock to the next
call, unless a `LineTracer` runs beside it, which lets it in at the end of each line.
"""

import math
import os
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

from fitprof.collect.lines.callee import Callee, callee, has_drawn
from fitprof.collect.lines.tracer import ON_LINE, LineTracer
from fitprof.collect.steps.slots import Sighting
from fitprof.private import python_api
from fitprof.private.python_api import Frame

# Else a thread that runs Python keeps the interpreter for 5 ms, and is caught at its next operator.
_SWITCH_INTERVAL_S = 0.000011  # which no user would choose
_DEFAULT_SWITCH_INTERVAL_S = 0.005
_MOST_SAMPLES = 1000  # the interval grows, so that any length takes a few times this many
_MOST_FRAMES = 200
_HELD_NS = 1_500_000  # a sample that comes this much too late has waited for the interpreter lock
_lock = threading.Lock()
_Keys = tuple[tuple[int, int], ...]  # of a stack's places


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
    owner: str = ""  # the class of a method
    random: bool = False  # its function has drawn random numbers by then, to judge by names


def _site(code: CodeType, offset: int, names: dict[str, Any]) -> Site:
    owner = ["", *getattr(code, "co_qualname", "").split(".")][-2]
    place = (str(names.get("__name__")), code.co_filename, code.co_name)
    line = python_api.line_at(code, offset)
    return Site(*place, line, owner if owner.isidentifier() else "", has_drawn(code, offset))


class Sample(NamedTuple):
    """A stack with its outermost frame first, and the native function that it was in."""

    slot: str
    stack: tuple[Site, ...]
    callee: Callee | None


class Sampler:
    """Samples the thread that makes it. `sight` tells what that thread is doing."""

    def __init__(
        self, sight: Callable[[], Sighting], interval_s: float = 0.001, on_device: bool = False
    ) -> None:
        self._on_device = on_device
        self._sight, self._interval_s, self._target = sight, interval_s, threading.get_ident()
        self._go_on, self._thread = threading.Lock(), threading.Thread()  # held until `stop`
        self._go_on.acquire()
        self._seen: defaultdict[_Keys, list[tuple[Sighting, int]]] = defaultdict(list)
        self._places: dict[tuple[int, int], tuple[Site, Any, dict[str, Any]]] = {}
        self._callees: dict[tuple[int, int], Callee | None] = {}
        self._error: Exception | None = None
        self.tracer, self.held_ns = LineTracer(), 0

    def start(self, until: Collection[str] = (), longest_s: float = math.inf) -> None:
        """It ends by itself in any of the slots `until`."""
        self._go_on.acquire(blocking=False)
        self.held_ns, run = 0, partial(self.run, longest_s, until)
        self._thread = threading.Thread(target=run, name="fitprof-lines", daemon=True)
        self._thread.start()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        self.tracer.stop()
        if self._thread.is_alive():
            with suppress(RuntimeError):  # it was stopped before, and did not end in time
                self._go_on.release()
            self._thread.join(5.0)

    def run(self, longest_s: float, until: Collection[str] = ()) -> None:
        """On another thread, until `stop`."""
        if not _lock.acquire(blocking=False):  # a second fit, in a thread of its own
            return
        try:
            _change_switch_interval(_DEFAULT_SWITCH_INTERVAL_S, _SWITCH_INTERVAL_S)
            began = last = time.perf_counter_ns()
            while (last - began) / 1e9 < longest_s:
                interval_s = max(self._interval_s, (last - began) / 1e9 / _MOST_SAMPLES)
                wait = partial(self._go_on.acquire, True, interval_s)
                came_from = partial(getattr, self.tracer, "offset")
                (stopped, offset), stacks = python_api.stacks_after(wait, came_from)
                if stopped or (sighting := self._sight()).slot in until:
                    break
                earlier, last = last, time.perf_counter_ns()
                self._seen[self._stack(stacks, offset)].append((sighting, last - earlier))
                if (late_ns := last - earlier - int(1e9 * interval_s)) > _HELD_NS:
                    self.held_ns += late_ns
        except Exception as error:  # noqa: BLE001  # `take` raises it, inside the boundary
            self._error = error
        finally:
            restore_switch_interval()
            _lock.release()

    def _stack(self, stacks: dict[int, list[Frame]], came_from: int) -> _Keys:
        frames = stacks.get(self._target, [])
        if self._on_device and frames and frames[0][2].get("__name__") == "torch.autograd.graph":
            # A device's backward pass runs its Python functions on a thread that Python never made.
            known = {t.ident for t in threading.enumerate() if not t.name.startswith("Dummy-")}
            frames = next((f for ident, f in stacks.items() if ident not in known), []) + frames
        if len(frames) > 1 and frames[0][0] is ON_LINE:  # the time is that of the line before
            frames = [(frames[1][0], came_from, frames[1][2]), *frames[2:]]
        keys = []
        for code, offset, names in frames[:_MOST_FRAMES]:
            keys.append(key := (id(code), offset))
            if key not in self._places:
                self._places[key] = (_site(code, offset, names), code, names)
        return tuple(keys)

    def take(self) -> Counter[Sample]:
        """The nanoseconds of each stack since the last call."""
        if self._error is not None:
            raise self._error
        seen, self._seen, samples = self._seen, defaultdict(list), Counter[Sample]()
        for keys, sightings in seen.items():
            if keys:
                if keys[0] not in self._callees:
                    _, code, names = self._places[keys[0]]
                    self._callees[keys[0]] = callee(code, keys[0][1], names)
                stack = tuple(self._places[key][0] for key in reversed(keys))
                for sighting, ns in sightings:
                    samples[Sample(sighting.slot, stack, self._callees[keys[0]])] += ns
        return samples
