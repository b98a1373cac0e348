"""The collectives in one rank's trace: what each is, who called it, and what of it is exposed."""

import re
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from fitprof.analysis.traces import names
from fitprof.analysis.traces.events import OPERATOR, RUNTIME, Events
from fitprof.analysis.traces.lanes import Lanes
from fitprof.analysis.traces.operators import at
from fitprof.analysis.traces.reader import Args, TraceReader, whole_number
from fitprof.costs.traced import TracedTensor
from fitprof.record.job import DDP_GRADIENTS, CollectiveCall, Group

# By what its name holds, in lower case and without underscores. The first that fits counts.
_NAMES = {
    "reduce_scatter": "reducescatter",
    "all_reduce": "allreduce|shotreduce|devicereduce",
    "all_gather": "allgather",
    "all_to_all": "all(to|2)all|a2a|dispatch|combine|int(er|ra)node",
    "send_recv": "sendrecv",
    **{
        name: name
        for name in ("broadcast", "barrier", "reduce", "gather", "scatter", "send", "recv")
    },
}
_BACKENDS = ("nccl:", "gloo:", "mpi:", "xccl:")
_LAUNCHING = ("c10d::", "_c10d_functional", "c10d_functional")
_NO_CALLERS = (*_BACKENDS, *_LAUNCHING, "record_param_comms", names.STEP_ANNOTATION)
# As the metadata of a collective names them.
_ITEM_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}
_ITEM_BYTES |= dict.fromkeys(("Byte", "Char", "Bool", "Float8_e4m3fn", "Float8_e5m2"), 1)
_MOST_RANKS = 1 << 20


def collective_calls(reader: TraceReader, lanes: Lanes) -> tuple[list[Group], list[CollectiveCall]]:
    """In the order of their starts. Time in which several overlap is exposed only in the first."""
    events, groups = lanes.events, dict[Group, int]()
    rows = np.flatnonzero(lanes.communication)
    rows = rows[np.argsort(events.start[rows], kind="stable")]
    ends = np.maximum.accumulate(events.end[rows])
    begins = np.maximum(events.start[rows], np.append(-np.inf, ends)[:-1])
    hidden = np.diff(events.covered_until(lanes.compute, np.stack((begins, ends))), axis=0)[0]
    launch = _calls_on_host(events, rows) if lanes.on_host else lanes.launch[rows]
    lines = lanes.lines(at(events.start, launch, -1.0))
    numbers, default = step_numbers(lanes), _default_group(reader)
    exposed, calls = (ends - begins - hidden).clip(min=0).tolist(), []
    for row, launched, exposed_us, where in zip(rows.tolist(), launch.tolist(), exposed, lines):
        around = [row, *_outwards(lanes, launched)]
        args = next((events.collectives[r] for r in around if r in events.collectives), Args())
        marker = next((r for r in around if events.name_at(r).startswith(_BACKENDS)), row)
        name = _name(args.collective, events.name_at(marker), events.name_at(row))
        group, step = _group(reader, args) or default, lanes.step[row]
        if not group.name and (parts := _gathered_parts(events, around)) not in (None, group.size):
            group = Group("?", parts)
        call = CollectiveCall(
            name=name,
            step=numbers[step] if step >= 0 else None,
            start_us=float(events.start[row]),
            us=float(events.duration[row]),
            exposed_us=exposed_us,
            bytes=_stated_bytes(args) or _input_bytes(events, marker, name, group),
            group=groups.setdefault(group, len(groups)),
            sequence=whole_number(args.group_sequence),
            peers=_peers(name, args, group, reader.rank),
            kernel=re.split("[(<]", events.name_at(row).removeprefix("void "))[0][:80],
            caller=_caller(events, around[1:]),
            where=where,
        )
        calls.append(call)
    return list(groups), calls


def step_numbers(lanes: Lanes) -> list[int]:
    marks = (lanes.events.name_at(row).removeprefix(names.STEP_ANNOTATION) for row in lanes.steps)
    return [whole_number(mark) or 0 for mark in marks] or [0]


def _calls_on_host(events: Events, rows: NDArray[Any]) -> NDArray[Any]:
    """gloo's threads do not say who asked, so it is taken to be the last operator that did."""
    asking = events.of_kind(OPERATOR) & events.named(lambda name: name.startswith("c10d::"))
    calls = np.flatnonzero(asking)[np.argsort(events.start[asking], kind="stable")]
    return at(calls, np.searchsorted(events.start[calls], events.start[rows], side="right") - 1)


def _outwards(lanes: Lanes, row: int) -> list[int]:
    found = []
    while row >= 0:
        found.append(row)
        row = int(lanes.parent[row])
    return found


def _name(*texts: object) -> str:
    """By the first text that tells."""
    for text in texts:
        plain = str(text).lower().replace("_", "")
        if name := next((name for name, words in _NAMES.items() if re.search(words, plain)), None):
            return name
    return "unknown"


def _caller(events: Events, around: list[int]) -> str | None:
    callers = [events.name_at(row) for row in around if events.kind[row] != RUNTIME]
    callers = [name for name in callers if not name.startswith(_NO_CALLERS)]
    if callers and callers[0].endswith("AccumulateGrad"):
        return DDP_GRADIENTS
    caller = next(iter(callers), "").removeprefix(names.BACKWARD_NODE)
    for prefix, words in ((names.PHASE_ANNOTATION, "phase"), (names.MODULE_ANNOTATION, "module")):
        caller = caller.replace(prefix, f"the {words} ")
    return caller[:80] or None


def _listed_groups(reader: TraceReader) -> list[dict[str, Any]]:
    listed = reader.distributed.get("pg_config")
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def _default_group(reader: TraceReader) -> Group:
    """Of a call that names none: all ranks, unless the job has smaller groups."""
    size = whole_number(reader.distributed.get("world_size"))
    sizes = {whole_number(group.get("pg_size")) for group in _listed_groups(reader)}
    return Group("?") if sizes - {None, 1, size} else Group("", size)


def _group(reader: TraceReader, args: Args) -> Group | None:
    if not (size := whole_number(args.group_size)) or size > _MOST_RANKS:
        return None
    name = "" if args.group is None else str(args.group)
    listed = (each.get("ranks") for each in _listed_groups(reader) if each.get("pg_name") == name)
    for text in (args.group_ranks, *listed):  # a long list is cut short in an event
        if len(ranks := re.findall("[0-9]{1,9}", str(text))) == size:
            return Group(name, size, tuple(map(int, ranks)))
    if size == whole_number(reader.distributed.get("world_size")):
        return Group(name, size)
    return Group(f"{name} {args.group_ranks}" if args.group_ranks else name or "?", size)


def _peers(name: str, args: Args, group: Group, rank: int) -> tuple[int, int] | None:
    if name not in ("send", "recv"):
        return None
    own = group.ranks.index(rank) if rank in group.ranks else whole_number(args.group_rank)
    own = rank if own is None else own
    other = whole_number(args.receiver if name == "send" else args.sender)
    if other is None and group.size == 2:
        other = 1 - own
    return None if other is None else (own, other) if name == "send" else (other, own)


def _stated_bytes(args: Args) -> int | None:
    elements = max(whole_number(args.elements_in) or 0, whole_number(args.elements_out) or 0)
    return elements * _ITEM_BYTES.get(str(args.dtype), 0) or None


def _gathered_parts(events: Events, around: list[int]) -> int | None:
    """An all-gather into one tensor shows the size of its group."""
    for row in (row for row in around if events.name_at(row) == "c10d::_allgather_base_"):
        with suppress(TypeError, ValueError, IndexError, KeyError, ZeroDivisionError):
            whole, part = map(TracedTensor, msgspec.json.decode(events.inputs[row][0])[:2])
            return whole.numel() // part.numel()
    return None


def _input_bytes(events: Events, row: int, name: str, group: Group) -> int | None:
    """An all-gather's input is one rank's part."""
    parts = group.size if name in ("all_gather", "gather") else 1
    with suppress(TypeError, ValueError, IndexError, KeyError):  # no shapes, or unusual ones
        dims, types = (msgspec.json.decode(text) for text in events.inputs[row][:2])
        types = [{"long": "long int"}.get(each, each) for each in types]
        tensors = list(map(TracedTensor, dims, types))
        if parts and all(tensor.dtype not in types or tensor.dtype == "bool" for tensor in tensors):
            return parts * sum(tensor.numel() * tensor.itemsize for tensor in tensors) or None
    return None
