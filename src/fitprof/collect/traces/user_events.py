"""Adds to an exported trace what torch does not record: the user's lines and unused gradients."""

import math
import os
import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import CodeType
from typing import Any

import msgspec

from fitprof.analysis.traces.names import (
    EVENTS_END,
    LINE_CATEGORY,
    NO_LINE,
    NODE_CATEGORY,
    PARTLY_UNUSED_NODE,
    TAIL_BYTES,
    UNUSED_NODE,
)
from fitprof.collect.lines import ownership
from fitprof.collect.lines.tracer import Context, LineTracer
from fitprof.record.graph import is_installed

_BASE_TIME = re.compile(rb'"baseTimeNanoseconds"\s*:\s*(\d+)')
_SHORTEST_NS = 2000
_LEAST_REPEATS = 8  # of a line in one call, for it to be a loop's


def append(file: Path, tracer: LineTracer, unused: dict[int, bool], began_ns: int) -> None:
    with file.open("r+b") as trace:
        head = trace.read(TAIL_BYTES)
        tail_at = trace.seek(max(0, file.stat().st_size - TAIL_BYTES))
        tail = trace.read()
        ending, base = EVENTS_END.search(tail), _BASE_TIME.search(head + tail)
        if not (ending and base):
            return
        lines, at_us = _lines(tracer, int(base[1])), (began_ns - int(base[1])) / 1000
        nodes = (
            _event(NODE_CATEGORY, name, at_us, 0.0, {"Sequence number": number})
            for number, whole in unused.items()
            for name in [UNUSED_NODE if whole else PARTLY_UNUSED_NODE]
        )
        trace.seek(tail_at + ending.start())
        trace.write(b"".join(b",\n" + msgspec.json.encode(each) for each in (*lines, *nodes)))
        trace.write(b"\n" + ending[0])


def _event(category: str, name: str, at_us: float, us: float, args: Any) -> dict[str, Any]:
    place = {"pid": os.getpid(), "tid": 0}  # a lane of its own
    return {"ph": "X", "cat": category, "name": name, **place, "ts": at_us, "dur": us, "args": args}


def _lines(tracer: LineTracer, base_ns: int) -> Iterator[dict[str, Any]]:
    described, installed = set[str](), cache(is_installed)

    @cache
    def where(code: CodeType, line: int) -> str:
        return f"{ownership.text(code.co_filename)}:{line}"

    def loop(context: Context) -> tuple[CodeType, int] | None:
        while context and tracer.repeats.get(context[1:], 1) < _LEAST_REPEATS:
            context = context[0]
        return context[1:] or None

    def entry(context: Context) -> tuple[CodeType, int]:
        """The line outside the model that led there, and outside libraries if there is one."""
        found = context
        while context:
            found = context[0] if context[1].co_name == "forward" and context[0] else found
            context = context[0]
        own = found
        while own and installed(own[1].co_filename):
            own = own[0]
        return (own or found)[1:]

    def site(code: CodeType, line: int) -> dict[str, Any]:
        """Only a line's first event has its text."""
        if where(code, line) in described:
            return {}
        described.add(where(code, line))
        source = ownership.source(code.co_filename, line)
        return {where(code, line): (_function(code), source)}

    # A visit too short for an operator becomes a part of the one before it.
    pairs = zip(tracer.visits, [*(visit[0] for visit in tracer.visits[1:]), math.inf])
    visits = [visit for visit, then in pairs if then - visit[0] >= _SHORTEST_NS]
    for (began, context, before), (ended, _, after) in pairwise(visits):
        args: dict[str, Any] = {"calls": after - before}
        at_us, us = (began - base_ns) / 1000, (ended - began) / 1000
        if context:
            outer, repeating = entry(context), loop(context)
            args |= {"sites": site(*context[1:]) | site(*outer), "entry": where(*outer)}
            if repeating:
                args |= {"sites": args["sites"] | site(*repeating), "loop": where(*repeating)}
            yield _event(LINE_CATEGORY, where(*context[1:]), at_us, us, args)
        elif args["calls"]:  # the tracer has slowed that too
            yield _event(LINE_CATEGORY, NO_LINE, at_us, us, args)


def _function(code: CodeType) -> str:
    """Such as "Block.forward". A comprehension is a part of its function."""
    names = getattr(code, "co_qualname", code.co_name).split(".")
    while len(names) > 1 and names[-1].startswith("<"):
        names.pop()
    return ".".join(names).rpartition("<locals>.")[2]
