"""A trace's events, sorted by kind into compact columns."""

from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitprof.analysis.traces.names import LINE_CATEGORY, NODE_CATEGORY, RECORDING_ANNOTATION
from fitprof.analysis.traces.reader import ArgsWithInputs, Event, Id, TraceReader

OPERATOR, ANNOTATION, RUNTIME, KERNEL, COPY, MEMSET, ALLOCATION, LINE, NODE = range(9)
# In lower case. The short names are those of 2021.
_KINDS = {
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
}
_KINDS_BY_PROCESS: dict[Id, int] = {"CPU functions": OPERATOR}
HOST_MEMORY, DEVICE_MEMORY = "cpu", "device"

Mask = NDArray[np.bool_]
Inputs = tuple[bytes, bytes, bytes]  # an operator's shapes, types and scalar values, as JSON
_NO_INPUTS = (b"", b"", b"")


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
        return self.setdefault(category, _KINDS.get((category or "").lower()))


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
        name_ids: dict[Id, int] = {}
        thread_ids: dict[tuple[str, str], int] = {}
        kinds_by_category = _Categories()
        pid: Id = None
        tid: Id = None
        thread = -1
        for batch in batches:
            for event in batch:
                args, name, start = event.args, event.name, event.ts
                if start is None:
                    continue
                if event.ph == "X":
                    kind = kinds_by_category[event.cat]
                    if event.cat is None:  # before Kineto, the process's name told the kind
                        kind = _KINDS_BY_PROCESS.get(event.pid)
                    if kind is None or event.dur is None or event.dur < 0:
                        continue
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
        if len(starts):
            self.start -= self.start.min()  # epoch times leave a float no room for fractions
        self.end: NDArray[Any] = self.start + self.duration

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


def _inputs(args: ArgsWithInputs) -> Inputs:
    return bytes(args.dims), bytes(args.types), bytes(args.values)


def _integer(value: Id) -> int:
    if type(value) is int and -(1 << 63) <= value < 1 << 63:
        return value
    return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 19 else 0
