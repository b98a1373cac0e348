"""Reads and writes `profile.json`."""

import codecs
import json
import os
import re
import time
import uuid
from pathlib import Path
from typing import TypeVar

import msgspec

from fitprof.record.notes import kind_in_first_release
from fitprof.record.parts import FORMAT_VERSION, PHASES, Record

PROFILE_FILE = "profile.json"
STAGES = ("validate", "test", "predict")
DEATH = "a kill, a crash or the loss of its host"  # the error of a run that could store none
MAX_PROFILE_BYTES = 256 << 20
_QUIET_S = 2.0

R = TypeVar("R", bound=Record)


class InputError(ValueError):
    """A file, folder or run that cannot be used. The message names the cause."""


class _Header(msgspec.Struct):
    """The one field that every version of the file has."""

    format_version: int


def write_atomically(path: Path, data: bytes) -> None:
    """A reader, or a kill, finds either the old content or the new."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.write_bytes(data)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def remove_abandoned_files(folder: Path) -> None:
    """The half-written files that a kill left in a run's folder. A fresh one may be in use."""
    for pattern in ("**/.*.partial", "traces/.*.raw.tmp", "traces/.*.result"):
        for file in folder.glob(pattern):
            if not _changes_soon(file):
                file.unlink(missing_ok=True)


def _changes_soon(file: Path) -> bool:
    try:
        written_at = file.stat().st_mtime
        time.sleep(min(max(0.0, written_at + _QUIET_S - time.time()), _QUIET_S))
        return file.stat().st_mtime != written_at
    except FileNotFoundError:
        return True


def encode(value: object) -> bytes:
    """As JSON. A name that came from an undecodable file name loses the bytes that are no text."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False)
        return text.encode(errors="replace")


def write(record: Record, path: Path) -> None:
    write_atomically(path, encode(record))


def read(path: Path, kind: type[R]) -> R:
    """Reads a profile file, or a run's folder with the evaluations stored under it."""
    if not path.is_dir():
        return _read_file(path, kind)
    folder = run_folder(path)
    record = _read_file(folder / PROFILE_FILE, kind)
    for file in sorted(folder.glob(f"*/{PROFILE_FILE}"), key=_age):
        stage = re.sub(r"-\d+$", "", file.parent.name)
        if stage in STAGES:
            record.stages[stage] = _read_file(file, Record)
    return record


def run_folder(folder: Path) -> Path:
    """The folder itself if it holds a profile, else the newest run folder just below it."""
    if (folder / PROFILE_FILE).exists():
        return folder
    below = list(folder.glob(f"*/{PROFILE_FILE}"))
    if not below:
        raise InputError(f"{folder} holds no {PROFILE_FILE}")
    return max(below, key=_age).parent


def _age(file: Path) -> tuple[int, int, str]:
    return file.stat().st_mtime_ns, len(str(file)), str(file)


def _read_file(path: Path, kind: type[R]) -> R:
    try:
        return _decode(path, _read_bytes(path), kind)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except MemoryError:
        raise InputError(f"there is too little memory to read {path}") from None


def _read_bytes(path: Path) -> bytes:
    data = bytearray()
    with path.open("rb") as file:
        stated = os.fstat(file.fileno()).st_size  # a pipe or a device states none
        while max(stated, len(data)) <= MAX_PROFILE_BYTES:
            if not (block := file.read(1 << 20)):
                return bytes(data).removeprefix(codecs.BOM_UTF8)
            data += block
    raise InputError(f"{path} is past the limit of {MAX_PROFILE_BYTES >> 20} MiB for a profile")


def _decode(path: Path, data: bytes, kind: type[R]) -> R:
    if not data.strip():
        raise InputError(f"{path} is empty")
    try:
        version = msgspec.json.decode(data, type=_Header).format_version
        record = msgspec.json.decode(data, type=kind) if version <= FORMAT_VERSION else None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or is not a fitprof profile: {error}") from None
    if record is None:
        raise InputError(
            f"{path} has format version {version}, newer than this fitprof reads "
            f"({FORMAT_VERSION}). Upgrade fitprof."
        )
    if version < 1 or not (
        _is_consistent(record) and all(map(_is_consistent, record.stages.values()))
    ):
        raise InputError(f"{path} is damaged: it holds figures that no run can give")
    for each in list[Record]([record, *record.stages.values()]):
        each.note_kinds = each.note_kinds or [kind_in_first_release(note) for note in each.notes]
    return record


def _is_consistent(record: Record) -> bool:
    """What the analysis divides by and indexes into."""
    steps = [record.steps, *(rank.steps for rank in record.ranks)]
    widths = (len(PHASES),) if record.steps and record.steps.phases_ms else (0, len(PHASES))
    return (
        all(s.total_ms > 0 and s.count > 0 and record.totals.steps > 0 for s in steps if s)
        and all(p.total_ms and len(p.phases_ms) in widths for p in record.series if p.clean)
        and all(s.total_ms > 0 and s.steps > 0 for s in record.stretches)
        and record.setup.world_size > 0
    )
