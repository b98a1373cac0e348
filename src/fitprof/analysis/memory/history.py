"""A snapshot's allocations on one device, each with its lifetime and its origin."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from fitprof.analysis.memory.origins import Origin, origin
from fitprof.record.memory import GRADIENTS

BEFORE, NEVER = -1, sys.maxsize  # in place of an event's number
_RESERVES = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


class _Block(Struct):
    """A part of a segment. Before torch 2.1, its stack was in its `history`."""

    size: int
    state: str
    requested_size: int | None = None
    frames: Any = None
    history: list[dict[str, Any]] = []


class _Segment(Struct):
    """What the allocator has from the device."""

    address: int
    total_size: int
    blocks: list[_Block]
    device: int = 0
    stream: int = 0


class _Event(Struct):
    """One entry of the history."""

    action: str
    addr: int = 0
    size: int = 0
    stream: int = 0
    device_free: int | None = None
    frames: Any = None


class Snapshot(Struct):
    """What `torch.cuda.memory._snapshot` gives."""

    segments: list[_Segment]
    device_traces: list[list[_Event]] = []

    @classmethod
    def of(cls, content: Any) -> "Snapshot":
        """Also of `torch.cuda.memory_snapshot`, which gives the segments alone."""
        return msgspec.convert({"segments": content} if type(content) is list else content, cls)

    def devices(self) -> list[int]:
        traced = (device for device, events in enumerate(self.device_traces) if events)
        return sorted({*traced, *(segment.device for segment in self.segments)})


@dataclass(slots=True)
class Allocation:
    """One block, between two events."""

    address: int
    size: int  # as requested
    stream: int
    origin: Origin
    born: int = BEFORE
    freed: int = NEVER


class Failure(NamedTuple):
    """A request that the allocator could not meet."""

    event: int
    size: int
    origin: Origin
    free_bytes: int | None  # on the device
    reserved_bytes: int


@dataclass
class History:
    """One device's part of a snapshot."""

    allocations: list[Allocation] = field(default_factory=list)
    events: int = 0
    reserved_bytes: int = 0  # at the end
    most_reserved_bytes: int = 0
    failure: Failure | None = None  # the last

    def alive(self, event: int) -> list[Allocation]:
        """Just after it."""
        return [each for each in self.allocations if each.born <= event < each.freed]


class _Origins:
    """Stacks are often shared, so each is read once."""

    def __init__(self, in_loop: bool) -> None:
        self._in_loop, self._known = in_loop, dict[int, Origin]()

    def __call__(self, frames: Any) -> Origin:
        if id(frames) not in self._known:
            stack = ((each["filename"], each["line"], each["name"]) for each in frames or ())
            self._known[id(frames)] = origin(stack, self._in_loop)
        return self._known[id(frames)]


def history(snapshot: Snapshot, device: int, in_loop: bool = False) -> History:
    """It is read backwards from the last blocks, since the first events may have been dropped."""
    origins, segments = _Origins(in_loop), [s for s in snapshot.segments if s.device == device]
    alive = {each.address: each for segment in segments for each in _in_use(segment, origins)}
    events = snapshot.device_traces[device] if 0 <= device < len(snapshot.device_traces) else []
    reserved = sum(segment.total_size for segment in segments)
    found = History(list(alive.values()), len(events), reserved, reserved)
    completes = Counter(event.action for event in events)["free_completed"]
    frees = ("free_completed",) if completes else ("free", "free_requested")
    for number, event in reversed(list(enumerate(events))):
        if event.action in frees and event.addr not in alive:
            alive[event.addr] = Allocation(
                event.addr, event.size, event.stream, Origin(None), freed=number
            )
            found.allocations.append(alive[event.addr])
        elif event.action == "alloc" and (block := alive.pop(event.addr, None)):
            block.born, block.origin = number, origins(event.frames)
        elif event.action == "oom" and found.failure is None:
            found.failure = Failure(
                number, event.size, origins(event.frames), event.device_free, reserved
            )
        elif event.action in _RESERVES:
            reserved -= _RESERVES[event.action] * event.size
            found.most_reserved_bytes = max(found.most_reserved_bytes, reserved)
    found.allocations.sort(key=lambda each: each.born)
    if any(each.born >= 0 and each.origin.kind for each in found.allocations):
        for each in found.allocations:  # autograd's thread has no Python stack
            if each.born >= 0 and each.origin.kind is None:
                each.origin = Origin(GRADIENTS)
    return found


def _in_use(segment: _Segment, origins: _Origins) -> list[Allocation]:
    found, address = [], segment.address
    for block in segment.blocks:
        if block.state.startswith("active"):
            old = block.history[0] if block.history else {}
            size = block.requested_size or int(old.get("real_size", block.size))
            made = origins(block.frames or old.get("frames"))
            found.append(Allocation(address, size, segment.stream, made))
        address += block.size
    return found
