"""A run as collectors see it, whichever loop drives it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fitprof.collect.benchmark.model import CopyStep
from fitprof.estimator.planning.recording import PlannedStep
from fitprof.estimator.planning.setting import Setting
from fitprof.estimator.shapes.trial import Trial
from fitprof.private.distributed_api import WholeWeights
from fitprof.record.parts import Setup

SHARDED = "a rank of a sharded model cannot run a step alone"


class SideSteps(NamedTuple):
    """A loop's training step, for runs on shapes. The functions take a batch's index last."""

    trial: Callable[[Trial, int], Callable[[Any], None]]  # as the loop runs it
    planned: Callable[[Any, int], PlannedStep]  # of a batch, to be run in any setting
    setting: Callable[[], Setting]  # the loop's own


@dataclass
class RunInfo:
    """A loop's description of its run. What the loop may replace midway is given as a function."""

    stage: str  # fit, validate, test or predict
    model: torch.nn.Module
    device: torch.device
    setup: Setup
    optimizers: Callable[[], Sequence[Any]]
    loaders: Callable[[], Any]  # one, or lists and mappings of them
    epoch_length: Callable[[], float | None] = lambda: None  # in batches
    rank: int = 0
    wrapper: torch.nn.Module | None = None  # what the loop calls, such as FSDP around the model
    ddp: torch.nn.Module | None = None
    length_grouping: str | None = None  # the loop's option for that; "" if it is set already
    checkpointing: str | None = None  # the loop's option for that, if it is on
    root_dir: str = ""
    data_parallel: bool = False  # by `nn.DataParallel`, over several devices
    dry_run: bool = False  # a few steps that only try the code out
    other_profiler: bool = False  # the loop runs a torch profiler of its own
    found_by_hooks: bool = False  # its passes: backward then begins inside an operator's range
    loggers: Sequence[Any] = ()  # each has `log_metrics(values, step)`
    between_epochs: str = "the Trainer's logging between epochs"  # what runs there, hooks aside
    why_absent: dict[str, str] = field(default_factory=dict)  # the note for each unseen phase
    # These run the user's step on the side: on shapes in a child, and on a copy.
    side_steps: SideSteps | None = None
    copy_step: CopyStep | None = None
    obstacle: str | None = None  # why they cannot
    owner: Any = None  # what runs the loop; a copy of a loader shares it

    def weights(self) -> WholeWeights:
        return WholeWeights(self.model if self.wrapper is None else self.wrapper)
