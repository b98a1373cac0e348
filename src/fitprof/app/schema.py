"""The types of fitprof-train's config. `Any` marks unions, and the user's own groups."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING

Task = Enum("Task", "train estimate benchmark plan")


@dataclass
class TrainerConfig:
    """The Trainer's most used arguments."""

    _target_: str = "lightning.pytorch.Trainer"
    max_epochs: int | None = None
    max_steps: int = -1
    accelerator: str = "auto"
    devices: Any = 1
    num_nodes: int = 1
    strategy: Any = "auto"
    precision: Any = "32-true"
    accumulate_grad_batches: int = 1
    log_every_n_steps: int = 50
    limit_train_batches: Any = None
    limit_val_batches: Any = None
    fast_dev_run: Any = False
    enable_progress_bar: bool = True


@dataclass
class MlflowConfig:
    """Where the job's run goes."""

    tracking_uri: str | None = None
    experiment: str = "fitprof"
    run_name: str | None = None


@dataclass
class PlanConfig:
    """The arguments of `fitprof.plan`."""

    gpu: Any = "H100-SXM-80GB"
    devices: Any = None
    strategy: Any = None
    precision: Any = None
    checkpointing: Any = False
    accumulation: Any = None
    samples: float | None = None
    price_per_hour: Any = None
    block: Any = None
    tensor_parallel: Any = None
    pipeline_parallel: Any = 1
    master_weights: Any = False
    quantize: Any = None
    offload: Any = None
    global_batch: int | None = None
    tokens: float | None = None


@dataclass
class Config:
    """The whole config."""

    task: Task = Task.train
    seed: int = 0
    profiler: Any = MISSING
    model: Any = MISSING
    data: Any = MISSING
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    mlflow: MlflowConfig = field(default_factory=MlflowConfig)
    plan: PlanConfig = field(default_factory=PlanConfig)


def register() -> None:
    ConfigStore.instance().store(name="fitprof_train_schema", node=Config)
