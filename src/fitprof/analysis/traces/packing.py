"""Turns a trace as torch exported it into the stored file, and analyses it.

Runs as a process of its own, `python -m ... RAW TARGET RESULT`, so that it never holds the
training process's interpreter lock or memory.
"""

import gzip
import os
import re
import sys
from pathlib import Path

import msgspec

from fitprof.analysis.traces.reader import BLOCK_BYTES
from fitprof.analysis.traces.summary import analyse
from fitprof.record.storage import write_atomically

# TensorBoard's plugin drops annotations, and with them the time spent in the DataLoader.
_LOADER_CATEGORY = re.compile(rb'"user_annotation"(?=,\s*"name":\s*"enumerate\(DataLoader\))')
# It also knows launches only by their name of 2021, and without them no kernel has an operator.
_LAUNCH_CATEGORY = re.compile(rb'"cat":\s*"cuda_(runtime"|driver"(?=,\s*"name":\s*"cuLaunch))')
_CONTROLS = bytes(set(range(32)) - {10})
_CONTROLS_TO_SPACES = bytes.maketrans(_CONTROLS, b" " * len(_CONTROLS))


def pack(raw: Path, target: Path, result: Path) -> None:
    partial = target.with_name(f".{target.name}.partial")
    try:
        with raw.open("rb") as source, gzip.open(partial, "wb", compresslevel=4) as packed:
            while block := source.read(BLOCK_BYTES):
                # Read on to the end of an object, so that no category is parted from its name.
                block += source.readline()
                while not block.rstrip().endswith((b"}", b"},")) and (line := source.readline()):
                    block += line
                strict = block.translate(_CONTROLS_TO_SPACES).decode(errors="replace").encode()
                mended = _LOADER_CATEGORY.sub(b'"cpu_op"', strict)
                packed.write(_LAUNCH_CATEGORY.sub(b'"cat": "Runtime"', mended))
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
    write_atomically(result, msgspec.json.encode(analyse(target)))


if __name__ == "__main__":
    pack(*map(Path, sys.argv[1:]))
