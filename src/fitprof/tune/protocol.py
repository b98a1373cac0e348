"""What the search and a trial tell each other, through files in the trial's folder."""

import os
from pathlib import Path

import msgspec
from msgspec import Struct

from fitprof.record.parts import Setup
from fitprof.record.storage import write_atomically
from fitprof.record.tuning import Changes, Value

VARIABLE = "FITPROF_TRIAL"  # names the trial's folder
CONFIG = "order.json"
MEASUREMENT = "measurement.json"
FAILURE = "failure.json"
ATTACHED = "attached"  # exists once a Python with fitprof has started
HEARTBEAT = "heartbeat"  # touched as the fit goes on
PROFILE = "profile"
SCRATCH = "scratch"
CREATED = "created"  # beside the trials' folders: a record of each path that one has made


class TrialConfig(Struct, kw_only=True):
    """What a trial is to do."""

    changes: Changes = {}
    most_measure_s: float = 2.0
    profile: bool = False
    draws: int | None = None  # the seed of the first steps; None seeds nothing
    supervisor: int = 0


class FitFacts(Struct, kw_only=True):
    """The fit as the trial found it, before its own changes to the loader."""

    setup: Setup
    settings: dict[str, Value | None] = {}  # by the names of the changes
    places: dict[str, list[str]] = {}  # file:line of each loader, optimizer, Trainer and fit
    loader_is_plain: bool = False  # a DataLoader, whose workers are fitprof's to set
    batch_is_plain: bool = False
    has_convolutions: bool = False
    loader_starts: float = 1
    epoch_batches: float | None = None
    hydra_config: str | None = None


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

    @property
    def cost(self) -> float:
        """Seconds a sample, by which trials are compared."""
        return self.training_s / (self.samples or self.batches)


class Failure(Struct):
    """What ended a trial's fit."""

    reason: str
    out_of_memory: bool = False


def trial_folder() -> Path | None:
    """None outside a trial."""
    return Path(folder) if (folder := os.environ.get(VARIABLE)) else None


def send(path: Path, message: Struct) -> None:
    write_atomically(path, msgspec.json.encode(message))


def read_config(folder: Path) -> TrialConfig:
    return msgspec.json.decode((folder / CONFIG).read_bytes(), type=TrialConfig)
