"""A trace's events, sorted by kind into compact columns."""

import copy
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitprof.analysis.traces.names import LINE_CATEGORY, NODE_CATEGORY, RECORDING_ANNOTATION
from fitprof.analysis.traces.reader import Args, ArgsWithInputs, Event, Id, TraceReader

OPERATOR, ANNOTATION, RUNTIME, KERNEL, COPY, MEMSET, ALLOCATION, LINE, NODE = range(9)
FUNCTION, GARBAGE, UNKNOWN = range(9, 12)  # an unknown event has its category for a name
DEVICE = (KERNEL, COPY, MEMSET)
# In lower case. The short names are those of 2021.
_KINDS: dict[str, int | None] = {
    "cpu_op": OPERATOR,
    "operator": OPERATOR,
    "user_annotation": ANNOTATION,
    "cuda_runtime": RUNTIME,
    "cuda_driver": RUNTIME,
    "xpu_runtime": RUNTIME,
    "runtime": RUNTIME,
    "kernel": KERNEL,
    "gpu_memcpy": COPY,
    "memcpy": COPY,
    "gpu_memset": MEMSET,
    "memset": MEMSET,
    LINE_CATEGORY: LINE,
    NODE_CATEGORY: NODE,
    "python_function": FUNCTION,
    # These repeat other events, or are the tracer's own.
    **dict.fromkeys(("", "trace", "gpu_user_annotation", "cuda_sync", "cuda_event", "overhead")),
    **dict.fromkeys(("cuda_profiler_range", "cpu_instant_event", "python", "collective_comm")),
}
_KINDS_BY_PROCESS: dict[Id, int] = {"CPU functions": OPERATOR}
HOST_MEMORY, DEVICE_MEMORY = "cpu", "device"

Mask = NDArray[np.bool_]
Inputs = tuple[bytes, bytes, bytes]  # an operator's shapes, types and scalar values, as JSON
_NO_INPUTS = (b"", b"", b"")
_NOT_USERS = ("torch/", "<built-in", "nn.Module: ")
_FOREVER_US = 1e30
_COLUMNS = ("kind", "name", "thread", "link", "key", "duration", "start", "end")


class _Allocator:
    """The peak of one device's memory events, which may come in any order."""

    def __init__(self) -> None:
        self.times, self.sizes, self.addresses = array("d"), array("q"), array("q")
        self.reported: int | None = None

    def peak(self, restarts: list[float]) -> int:
        if self.reported is not None:
            return self.reported
        alive: dict[int, int] = {}
        now = peak = 0
        for index in np.argsort(np.asarray(self.times), kind="stable").data:
            while restarts and self.times[index] >= restarts[0]:
                alive, now, restarts = {}, 0, restarts[1:]
            size, address = self.sizes[index], self.addresses[index]
            if size > 0:
                now -= alive.get(address, 0) if address else 0  # freed while recording paused
                alive[address] = size
            elif address in alive:
                del alive[address]
            elif address:
                continue  # allocated before the trace began
            now += size
            peak = max(peak, now)
        return peak


class _Categories(dict[str | None, int | None]):
    """The kind of event that each category of a trace stands for."""

    def __missing__(self, category: str | None) -> int | None:
        return self.setdefault(category, _KINDS.get((category or "").lower(), UNKNOWN))


class Events:
    """A trace's events, one a row.

    `link` joins device work to its operator, or holds a size. `key` is -1, or an operator's
    sequence number, the correlation of a launch and its work, or the bytes that are reserved after
    an allocation. For a line, the two are the names of its entry into the model and of its loop.
    """

    def __init__(self, batches: TraceReader) -> None:
        self.inputs: list[Inputs] = []  # empty unless the reader gives them
        distinct_inputs, with_inputs = {_NO_INPUTS: _NO_INPUTS}, batches.with_inputs
        self._allocators: dict[tuple[bool, Id], _Allocator] = {}
        kinds, names, threads, links = array("b"), array("i"), array("i"), array("q")
        starts, durations, keys = array("d"), array("d"), array("q")
        self.sites: dict[str, Any] = {}  # by "file:line", what the trace says of that line
        self.python_calls: dict[int, int] = {}  # by the row of a line
        self.collectives: dict[int, Args] = {}  # by row, of those that describe one
        self.by_function = False  # a line stands for the function that begins there
        self.untimed = 0  # events of the device without a start or a duration that could be true
        name_ids: dict[Id, int] = {}
        thread_ids: dict[tuple[str, str], int] = {}
        kinds_by_category = _Categories()
        pid: Id = None
        tid: Id = None
        thread = -1
        for batch in batches:
            for event in batch:
                args, name, start = event.args, event.name, event.ts
                if start is None or not -_FOREVER_US < start < _FOREVER_US:
                    continue
                if event.ph == "X":
                    kind = kinds_by_category[event.cat]
                    if event.cat is None:  # before Kineto, the process's name told the kind
                        kind = _KINDS_BY_PROCESS.get(event.pid)
                    if kind is None or event.dur is None or not 0 <= event.dur < _FOREVER_US:
                        self.untimed += kind in DEVICE
                        continue
                    if kind >= FUNCTION:
                        if name == "Python GC":
                            kind = GARBAGE
                        elif kind == UNKNOWN:
                            name = event.cat
                        elif str(name).startswith(_NOT_USERS):  # most are, so they take no room
                            continue
                    elif args and args.collective is not None:
                        self.collectives[len(kinds)] = args
                    given = (args.external_id or args.old_external_id) if args else 0
                    link = given if type(given) is int and 0 <= given < 1 << 62 else _integer(given)
                    key = args and (args.sequence if args.correlation is None else args.correlation)
                    if kind == LINE and args:
                        self.python_calls[len(kinds)] = _integer(args.calls)
                        self.sites |= args.sites if isinstance(args.sites, dict) else {}
                        link, key = (
                            name_ids.setdefault(other, len(name_ids)) if type(other) is str else -1
                            for other in (args.entry, args.loop)
                        )
                elif name == "[memory]" and args and args.size:
                    kind, link, key = ALLOCATION, _integer(args.size), args.reserved
                    name = DEVICE_MEMORY if args.device_type else HOST_MEMORY
                    self._allocate(event)
                else:
                    continue
                if with_inputs:
                    inputs = _inputs(args) if isinstance(args, ArgsWithInputs) else _NO_INPUTS
                    self.inputs.append(distinct_inputs.setdefault(inputs, inputs))
                kinds.append(kind)
                names.append(name_ids.setdefault(name, len(name_ids)))
                if event.tid != tid or event.pid != pid:  # events come in runs of one thread
                    pid, tid = event.pid, event.tid
                    thread = thread_ids.setdefault((str(pid), str(tid)), len(thread_ids))
                threads.append(thread)
                links.append(link)
                keys.append(key if type(key) is int and 0 <= key < 1 << 62 else -1)
                starts.append(start)
                durations.append(event.dur or 0.0)
        self.names = [str(name) for name in name_ids]
        self.kind: NDArray[Any] = np.asarray(kinds)
        self.name: NDArray[Any] = np.asarray(names)
        self.thread: NDArray[Any] = np.asarray(threads)
        self.link: NDArray[Any] = np.asarray(links)
        self.key: NDArray[Any] = np.asarray(keys)
        self.duration: NDArray[Any] = np.asarray(durations)
        self.start: NDArray[Any] = np.asarray(starts)
        self._restarts = sorted(self.start[self.named(RECORDING_ANNOTATION.__eq__)])
        self.origin_us = 0.0  # of the times, by the trace's clock
        timed = self.start[self.kind != FUNCTION]
        self.begin_at(float(timed.min()) if len(timed) else 0.0)

    def begin_at(self, origin_us: float) -> None:
        """Epoch times leave a float no room for fractions."""
        self.origin_us += origin_us
        self.start = self.start - origin_us
        self.end: NDArray[Any] = self.start + self.duration

    def select(self, rows: NDArray[Any]) -> "Events":
        """A copy with these rows."""
        found, place = copy.copy(self), np.full(len(self.kind), -1)
        place[rows] = np.arange(len(rows))
        vars(found).update({column: getattr(self, column)[rows] for column in _COLUMNS})
        found.inputs = [self.inputs[row] for row in rows.tolist()] if self.inputs else []
        found.python_calls = {
            int(place[r]): n for r, n in self.python_calls.items() if place[r] >= 0
        }
        found.collectives = {int(place[r]): a for r, a in self.collectives.items() if place[r] >= 0}
        return found

    def _allocate(self, event: Event) -> None:
        args = event.args
        assert args is not None
        on_device = bool(args.device_type)
        key = (on_device, args.device_id)
        allocator = self._allocators.get(key) or self._allocators.setdefault(key, _Allocator())
        # The CPU's running total drifts, as it misses whatever is freed between traces.
        if on_device and args.allocated is not None:
            allocator.reported = max(allocator.reported or 0, args.allocated)
        else:
            allocator.times.append(event.ts or 0.0)
            allocator.sizes.append(_integer(args.size))
            allocator.addresses.append(_integer(args.address))

    def peak_bytes(self, on_device: bool) -> int | None:
        peaks = [
            a.peak(self._restarts)
            for (device, _), a in self._allocators.items()
            if device == on_device
        ]
        return max(peaks, default=None)

    def of_kind(self, *kinds: int) -> Mask:
        return np.isin(self.kind, kinds)

    def named(self, test: Callable[[str], object]) -> Mask:
        matches = np.fromiter((bool(test(name)) for name in self.names), bool, len(self.names))
        mask: Mask = matches[self.name]
        return mask

    def name_at(self, row: int) -> str:
        return self.names[int(self.name[row])]

    def merged(self, mask: Mask) -> tuple[NDArray[Any], NDArray[Any]]:
        """The starts and ends of the stretches that these events cover."""
        order = np.argsort(self.start[mask], kind="stable")
        starts, ends = self.start[mask][order], np.maximum.accumulate(self.end[mask][order])
        if not len(starts):
            return starts, ends
        gaps = starts[1:] > ends[:-1]
        return starts[np.append(True, gaps)], ends[np.append(gaps, True)]

    def covered(self, mask: Mask) -> float:
        starts, ends = self.merged(mask)
        return float((ends - starts).sum())

    def covered_until(self, mask: Mask, times: NDArray[Any]) -> NDArray[Any]:
        """For each time, how much of the time before it these events cover."""
        starts, ends = self.merged(mask)
        if not len(starts):
            return np.zeros(np.shape(times))
        busy = np.repeat(np.append(0.0, np.cumsum(ends - starts)), 2)[1:-1]
        covered: NDArray[Any] = np.interp(times, np.stack((starts, ends), 1).ravel(), busy)
        return covered


def _inputs(args: ArgsWithInputs) -> Inputs:
    return bytes(args.dims), bytes(args.types), bytes(args.values)


def _integer(value: Id) -> int:
    if type(value) is int and -(1 << 63) <= value < 1 << 63:
        return value
    return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 19 else 0
