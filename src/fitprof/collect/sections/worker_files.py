"""Carries sections from worker processes to their parent.

Each worker keeps its running totals in a file of its own, and updates them after every call.
"""

import json
import os
import struct
import uuid
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from fitprof.collect.sections.durations import MOST_NAMES, OVERFLOW, Durations, DurationsByName
from fitprof.collect.worker_folder import WorkerFolder, root_of

_HEAD = struct.Struct("<I5dI")  # a checksum, the totals, and the length of the name that follows
_TOTALS, _CALLS = ".sections", ".calls"


class SectionCall(NamedTuple):
    """One call of a section."""

    name: str
    start_s: float
    duration_ms: float
    process: int
    thread: int


class Inbox(WorkerFolder):
    """The folder in which a parent reads its workers' sections."""

    def __init__(self, keep_calls: bool) -> None:
        super().__init__(_CALLS if keep_calls else _TOTALS)
        self._ended = DurationsByName()

    def read(self) -> DurationsByName:
        running = DurationsByName()
        for file in self.path.glob("*.totals"):
            ended = not psutil.pid_exists(int(file.name.partition("-")[0]))
            (self._ended if ended else running).merge(_read_totals(file))
            if ended:  # an epoch's workers must not pile up
                file.unlink()
        running.merge(self._ended)
        return running

    def calls(self) -> Iterator[SectionCall]:
        for file in self.path.glob("*.log"):
            whole_lines = file.read_text().split("\n")[:-1]
            yield from (SectionCall(*json.loads(line)) for line in whole_lines)


def _read_totals(file: Path) -> DurationsByName:
    for _ in range(20):  # a read can cross a write
        data, table, offset, whole = file.read_bytes(), DurationsByName(), 0, True
        while offset + _HEAD.size <= len(data):
            checksum, *values, length = _HEAD.unpack_from(data, offset)
            end = offset + _HEAD.size + length
            if checksum == zlib.crc32(data[offset + 4 : end]):
                table[data[end - length : end].decode(errors="replace")] = Durations(*values)
            else:
                whole = False
            offset = end
        if whole:
            break
    return table


class _WorkerFile:
    """One worker's totals, and its calls if those are kept, in one collector's folder."""

    def __init__(self, folder: Path) -> None:
        stem = folder / f"{os.getpid()}-{uuid.uuid4().hex[:8]}"
        self.totals = stem.with_suffix(".totals").open("wb", buffering=0)
        keeps = folder.name.endswith(_CALLS)
        self.log = stem.with_suffix(".log").open("wb", buffering=0) if keeps else None
        self._rows: dict[str, tuple[int, Durations]] = {}

    def add(self, call: SectionCall, ns: int) -> None:
        name = call.name if call.name in self._rows or len(self._rows) < MOST_NAMES else OVERFLOW
        if name not in self._rows:
            self._rows[name] = (self.totals.seek(0, os.SEEK_END), Durations())
        offset, durations = self._rows[name]
        durations.add(ns)
        text = name.encode(errors="replace")
        body = _HEAD.pack(0, *durations.values(), len(text))[4:] + text
        self.totals.seek(offset)
        self.totals.write(struct.pack("<I", zlib.crc32(body)) + body)
        if self.log is not None:
            self.log.write(json.dumps(call).encode() + b"\n")

    def close(self) -> None:
        for file in filter(None, (self.totals, self.log)):
            file.close()


class Outbox:
    """Writes a worker's sections. It looks for folders at each call, as it may outlive them."""

    def __init__(self, parent_pid: int) -> None:
        self._root = root_of(parent_pid)
        self._files: dict[str, _WorkerFile] = {}

    def wanted(self) -> bool:
        return os.access(self._root, os.F_OK)

    def send(self, call: SectionCall, ns: int) -> None:
        with suppress(OSError):  # the collector has just closed, or the disk is full
            names = [name for name in os.listdir(self._root) if name.endswith((_TOTALS, _CALLS))]
            for name in self._files.keys() - names:
                self._files.pop(name).close()
            for name in names:
                if name not in self._files:
                    self._files[name] = _WorkerFile(self._root / name)
                self._files[name].add(call, ns)
