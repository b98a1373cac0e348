"""Turns a trace as torch exported it into the stored file, and analyses it. It needs no torch.

During a run, `main` runs in a helper process and prints the analysis, so that it takes neither
the training process's GIL nor its memory.
"""

import gzip
import os
import re
import sys
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from fitprof.analysis.traces.analyse import analyse
from fitprof.analysis.traces.names import EVENTS_END, STEP_ANNOTATION, TAIL_BYTES
from fitprof.analysis.traces.reader import BLOCK_BYTES, TraceReader
from fitprof.costs.traced import TracedCalls
from fitprof.record.parts import Trace
from fitprof.record.redact import describe
from fitprof.record.storage import InputError

TRACE_SUFFIX = ".pt.trace.json.gz"
# TensorBoard's plugin drops annotations, and with them the time spent in the DataLoader.
_LOADER_CATEGORY = re.compile(rb'"user_annotation"(?=,\s*"name":\s*"enumerate\(DataLoader\))')
# It also knows launches only by their name of 2021, and without them no kernel has an operator.
_LAUNCH_CATEGORY = re.compile(rb'"cat":\s*"cuda_(runtime"|driver"(?=,\s*"name":\s*"cuLaunch))')
_CONTROLS = bytes(set(range(32)) - {10})
_CONTROLS_TO_SPACES = bytes.maketrans(_CONTROLS, b" " * len(_CONTROLS))
_EVENTS_BEGIN = re.compile(rb'"traceEvents"\s*:\s*\[')


def pack(raws: list[Path], target: Path, no_steps: Iterable[str] = ()) -> None:
    """Joins and compresses one window's parts, and removes them. `no_steps` are renamed."""
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    places = [entry.split(":") for entry in no_steps]
    try:
        if parts := [raw for raw in raws if raw.exists()]:  # else `fitprof report` has packed them
            with gzip.open(partial, "wb", compresslevel=4) as packed:
                for part, block in _joined(parts):
                    cut = [
                        f'"{STEP_ANNOTATION}{n}"'.encode() for at, n in places if int(at) == part
                    ]
                    packed.write(_cleaned(block, cut))
            os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
    for raw in raws:
        raw.unlink(missing_ok=True)


def _joined(raws: list[Path]) -> Iterator[tuple[int, bytes]]:
    """By part: the first part's opening, every part's events, and the last part's ending."""
    for position, raw in enumerate(raws, 1):
        with raw.open("rb") as source:
            tail_at = source.seek(max(0, raw.stat().st_size - TAIL_BYTES))
            ending = EVENTS_END.search(source.read())
            source.seek(0)
            opening = _EVENTS_BEGIN.search(source.read(BLOCK_BYTES))
            if ending is None or opening is None:
                raise InputError(f"{raw} was cut short")
            source.seek(0 if position == 1 else opening.end())
            while (left := tail_at + ending.start() - source.tell()) > 0:
                block = source.read(BLOCK_BYTES)
                # Read on to the end of an object, so that no category is parted from its name.
                block += source.readline()
                while not block.rstrip().endswith((b"}", b"},")) and (line := source.readline()):
                    block += line
                yield position - 1, block[:left]
            yield position - 1, ending[0] if position == len(raws) else b","


def _cleaned(block: bytes, cut_steps: list[bytes]) -> bytes:
    block = block.translate(_CONTROLS_TO_SPACES).decode(errors="replace").encode()
    for name in cut_steps:
        block = block.replace(name, b'"[no whole step]"')
    return _LAUNCH_CATEGORY.sub(b'"cat": "Runtime"', _LOADER_CATEGORY.sub(b'"cpu_op"', block))


def main(target: str, no_steps: str, deferred: str, *raws: str) -> None:
    answer: tuple[Trace, TracedCalls] | str
    try:
        pack(list(map(Path, raws)), Path(target), no_steps.split())
        answer = analyse(TraceReader(Path(target), with_inputs=True), True, deferred.split())
    except Exception as error:  # noqa: BLE001  # the training process reports it
        answer = describe(error)
    sys.stdout.buffer.write(msgspec.json.encode(answer))
