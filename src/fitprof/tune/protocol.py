"""What the search and a trial tell each other, through files in the trial's folder."""

import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from fitprof.record.parts import Setup
from fitprof.record.storage import write_atomically
from fitprof.record.tuning import Changes, Ending, Value

Message = TypeVar("Message", bound=Struct)

VARIABLE = "FITPROF_TRIAL"  # names the trial's folder
FAILURE = "failure.json"
ATTACHED = "attached"  # exists once a Python with fitprof has started
HEARTBEAT = "heartbeat"  # touched as the fit goes on
TRAINING = "training"  # has the time at which the script's set-up ended
PROFILE = "profile"
PLAN = "plan.json"
SCRATCH = "scratch"


class TrialConfig(Struct, kw_only=True):
    """What a trial is to do."""

    changes: Changes = {}
    most_measure_s: float = 2.0
    profile: bool = False
    draws: int | None = None  # the seed of the first steps; None seeds nothing
    checks_data: bool = False
    accumulation: int = 1  # of a loop that does not tell it, as the first trial saw it
    epoch_batches: float | None = None  # likewise, of a loader without a length
    stays: bool = False  # the process then waits for turns
    in_turn: bool = False  # the process that stayed takes it
    plan: dict[str, Any] | None = None  # the arguments of a plan, which replaces the trial
    keeps_weights: bool = True  # else a plan's script builds its models without them
    supervisor: int = 0
    overlay_marker: str | None = None  # without one, files from before `began` are guarded
    began: float = 0.0


class FitFacts(Struct, kw_only=True):
    """The fit as the trial found it, before its own changes to the loader."""

    setup: Setup
    settings: dict[str, Value | None] = {}  # by the names of the changes
    places: dict[str, list[str]] = {}  # file:line of each loader, optimizer, Trainer and fit
    loader_is_plain: bool = False  # a DataLoader, whose workers are fitprof's to set
    accumulation: int = 1  # the batches of an update
    checkpointing_option: str | None = None  # of TrainingArguments, if that turns it on
    batch_is_plain: bool = False
    has_convolutions: bool = False
    loader_starts: float = 1
    epoch_batches: float | None = None
    epoch_is_known: bool = False
    hydra_config: str | None = None


class DataFacts(Struct, kw_only=True):
    """What a loader's batches showed."""

    workers: int = 0
    same_in_workers: bool = False  # their random draws
    same_in_epochs: bool = False
    same_first_batch: bool = False  # in two epochs
    stale: str | None = None  # an attribute of the dataset whose change persistent workers miss
    shared_file: str | None = None  # whose position the workers move for each other
    cache: str | None = None  # an attribute of the dataset that fills as it is read
    stream: list[int] | None = None  # of an IterableDataset: a hash of each sample that was read
    stream_ended: bool = False
    unchecked: str | None = None  # why


class Measurement(Struct, kw_only=True):
    """A trial's figures. Those of the whole fit are projected."""

    workload: FitFacts
    training_s: float
    step_s: float
    first_s: float  # what is paid once, such as compiling
    batches: float
    samples: float | None
    wait_share: float  # of the steps' time, between one batch and the next
    length: str
    losses: list[float | None] = []  # None is not finite
    notes: list[str] = []
    steps: int = 0  # that the trial ran
    paused_s: float = 0.0  # in rare, long steps among those, which the other figures leave out
    memory_share: float = 0.0  # the peak, of the device's memory
    data: list[DataFacts] = []  # of each training loader
    stays: bool = False


class Failure(Struct):
    """What ended a trial's fit."""

    reason: str
    status: Ending = "crashed"
    outside_overlay: bool = False


def config_file(turn: int = 0) -> str:
    """Turn 0 is the trial that the process was started for."""
    return f"order-{turn}.json"


def measurement_file(turn: int) -> str:
    return f"measurement-{turn}.json"


def trial_folder() -> Path | None:
    """None outside a trial."""
    return Path(folder) if (folder := os.environ.get(VARIABLE)) else None


def send(path: Path, message: Struct) -> None:
    write_atomically(path, msgspec.json.encode(message))


def receive(path: Path, kind: type[Message]) -> Message | None:
    return msgspec.json.decode(path.read_bytes(), type=kind) if path.exists() else None
