"""What is stored of the attempts of a job that was resumed. Add, never rename or remove."""

from pathlib import Path

import msgspec
from msgspec import Struct

from fitprof.record.process import Process

TRAIL_FILE = "attempt.state"  # JSON; scripts that look for a run's .json files must not find it
DIED = "died"


class Attempt(Struct, kw_only=True):
    """One start of a job. Moments are seconds since 1970, and steps are counted on rank 0."""

    id: str  # of its record
    folder: str
    run_id: str | None = None  # in MLflow, of an earlier attempt
    status: str = "running"  # as a record's, or died
    began_at: float  # for a later attempt, when its process did
    trained_from: float | None = None  # when its first step began
    ended_at: float = 0.0  # or was last seen
    resumed_from: str | None = None  # a checkpoint
    steps: int = 0
    steps_s: float = 0.0  # of those that ran to their end
    kept_steps: int | None = None  # that the next attempts built on; None if that is unknown
    kept_s: float | None = None  # the time of those
    checkpoints: int = 0  # several files of one step count once
    checkpoint_s: float = 0.0


class Save(Struct, array_like=True):
    """A checkpoint that an attempt began to write, and the work that it holds."""

    path: str
    global_step: int
    steps: int
    steps_s: float


class Trail(Struct, kw_only=True):
    """What an attempt leaves in its folder for the next one to find."""

    attempts: list[Attempt]  # its own is the last
    process: Process
    model: str | None
    launch: str | None  # the scheduler's job and the command, which a requeued job has again
    saves: list[Save] = []  # the latest


def read_trail(folder: Path) -> Trail | None:
    try:
        trail = msgspec.json.decode((folder / TRAIL_FILE).read_bytes(), type=Trail)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    return trail if trail.attempts else None
