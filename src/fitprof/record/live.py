"""What a running job keeps in its folder for others to read, and what they may ask of it there.

These files go when the run ends, so they are no part of the stored format.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from fitprof.record.parts import Line, Totals
from fitprof.record.process import Process
from fitprof.record.stretches import Change, Stretch

LIVE_FILE, STACKS_FILE = ".live.json", "stacks.txt"
CAPTURE_REQUEST, STACKS_REQUEST = ".capture.request", ".stacks.request"
HEARTBEAT_S = 1.0  # the most time between two versions of the live file
_MOST_REQUEST_BYTES = 100


class Request(Struct, forbid_unknown_fields=True):
    """All that can be asked of a job: which file this is in, and one number."""

    steps: Annotated[int, Meta(ge=1, lt=10**9)] | None = None


class RankState(Struct, kw_only=True, omit_defaults=True):
    """Where one rank is, and how its last minute went."""

    rank: int
    at: float
    process: Process
    step: int
    doing: str
    quiet_s: float  # since it began that
    recent: Stretch | None = None
    change: Change | None = None  # its latest
    captured: int = 0  # the number of the last capture that it has finished
    lines: list[Line] = []  # the slowest of that
    gauges: dict[str, float] = {}  # of its GPU, by MLflow's names


class Capture(Struct):
    """The latest capture that the job has begun."""

    number: int
    step: int  # the first that is traced
    steps: int  # 0 if it only samples


class Live(Struct, kw_only=True):
    """A job's heartbeat."""

    id: str
    totals: Totals
    completed_s: float  # the part of the steps' time that is in finished ones
    global_step: int | None
    planned_steps: int | None
    ranks: list[RankState]  # rank 0, and the others that it has heard from
    hang: str | None = None
    ending: bool = False  # the training is over, and the profile is being finished
    capture: Capture | None = None
    next_capture_at: float = 0.0
    stacks: int = 0  # how many requests for them it has taken
    stacks_written: int = 0

    @property
    def at(self) -> float:
        return self.ranks[0].at


def read_live(folder: Path) -> Live | None:
    with suppress(OSError, ValueError, msgspec.DecodeError):
        os.listdir(folder)  # NFS would else lead to the replaced file for up to a minute
        live = msgspec.json.decode((folder / LIVE_FILE).read_bytes(), type=Live)
        return live if live.ranks else None
    return None


def take_request(file: Path) -> Request | None:
    """Removes the file. Whatever is not a request, or cannot be removed, asks for nothing."""
    with suppress(OSError, ValueError, msgspec.DecodeError):
        plain = stat.S_ISREG(file.lstat().st_mode)
        flags = os.O_RDONLY | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
        try:
            with open(os.open(file, flags) if plain else os.devnull, "rb") as source:
                content = source.read(_MOST_REQUEST_BYTES)
        finally:
            file.unlink()
        return msgspec.json.decode(content, type=Request)
    return None
