"""Carries sections from worker processes to their parent, through files.

A collector is a folder. Each worker keeps its running totals in a file of its own there, and
updates them after every call. So nothing is shared, no lock can be left held, and a worker that
is killed or never exits has reported all that it finished.
"""

import hashlib
import json
import multiprocessing
import os
import platform
import shutil
import struct
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from fitprof.collect.sections.durations import MOST_NAMES, OVERFLOW, Durations, DurationsByName

_HEAD = struct.Struct("<I5dI")  # a checksum, the totals, and the length of the name that follows
_KEEPS_CALLS = ".calls"


class SectionCall(NamedTuple):
    """One call of a section."""

    name: str
    start_s: float
    duration_ms: float
    process: int
    thread: int


def _root(parent_pid: int) -> Path:
    """Workers inherit the key however they are started, and no other process knows it."""
    secret = bytes(multiprocessing.current_process().authkey) + str(parent_pid).encode()
    key = hashlib.sha256(secret).hexdigest()[:20]
    return Path(tempfile.gettempdir(), f"fitprof-sections-{_process_space()}-{parent_pid}-{key}")


def _process_space() -> str:
    """A name for where process ids mean the same. Hosts and containers may share a folder."""
    space = ""
    with suppress(OSError):
        space = os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(f"{platform.node()} {space}".encode()).hexdigest()[:8]


def remove_abandoned_folders() -> None:
    """Those of runs that were killed."""
    for folder in Path(tempfile.gettempdir()).glob(f"fitprof-sections-{_process_space()}-*-*"):
        pid = folder.name.split("-")[3]
        if pid.isdecimal() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(folder, ignore_errors=True)


class Inbox:
    """The folder in which a parent reads its workers' sections."""

    def __init__(self, keep_calls: bool) -> None:
        remove_abandoned_folders()
        self._folder = _root(os.getpid()) / (uuid.uuid4().hex + _KEEPS_CALLS * keep_calls)
        self._folder.parent.mkdir(mode=0o700, exist_ok=True)
        self._folder.mkdir()
        self._ended = DurationsByName()

    def read(self) -> DurationsByName:
        running = DurationsByName()
        for file in self._folder.glob("*.totals"):
            ended = not psutil.pid_exists(int(file.name.partition("-")[0]))
            (self._ended if ended else running).merge(_read_totals(file))
            if ended:  # an epoch's workers must not pile up
                file.unlink()
        running.merge(self._ended)
        return running

    def calls(self) -> Iterator[SectionCall]:
        for file in self._folder.glob("*.log"):
            whole_lines = file.read_text().split("\n")[:-1]
            yield from (SectionCall(*json.loads(line)) for line in whole_lines)

    def close(self) -> None:
        doomed = self._folder.with_name(f".{self._folder.name}")  # no worker can add to it now
        with suppress(OSError):
            self._folder.rename(doomed)
            shutil.rmtree(doomed)
            self._folder.parent.rmdir()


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
        keeps = folder.name.endswith(_KEEPS_CALLS)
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
        self._root = _root(parent_pid)
        self._files: dict[str, _WorkerFile] = {}

    def wanted(self) -> bool:
        return os.access(self._root, os.F_OK)

    def send(self, call: SectionCall, ns: int) -> None:
        with suppress(OSError):  # the collector has just closed, or the disk is full
            names = [name for name in os.listdir(self._root) if not name.startswith(".")]
            for name in self._files.keys() - names:
                self._files.pop(name).close()
            for name in names:
                if name not in self._files:
                    self._files[name] = _WorkerFile(self._root / name)
                self._files[name].add(call, ns)
