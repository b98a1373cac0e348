"""Turns an unchanged script's first fit into a plan. It runs as Python starts, inside a trial.

The script runs alone on the CPU as far as its first batch. What it asks of GPUs is written down.
"""

import os
import sys
import traceback
from importlib import import_module
from typing import Any

from fitprof.imports import after_import
from fitprof.loops.planning import weightless
from fitprof.loops.trial import updates
from fitprof.private.transformers_api import TRAINER_MODULE
from fitprof.record.redact import describe
from fitprof.tune.inside import running_trial
from fitprof.tune.protocol import Failure

_CANNOT_FOLLOW = (
    "it trains in a loop of its own{}, and only the Trainers of Lightning and Hugging Face are "
    "followed. Call fitprof.plan(model, batch, optimizer=optimizer) in the script"
)
_OF_THE_LAUNCHER = ("FSDP_", "ACCELERATE_USE_", "ACCELERATE_DEEPSPEED_", "ACCELERATE_DYNAMO_")
launched: dict[str, str] = {}  # the variables as torchrun or Accelerate set them


def attach() -> None:
    trial = running_trial()
    launched.update(os.environ)
    if os.environ.get("RANK", "0") != "0" and "LOCAL_RANK" in os.environ:
        trial.wait_to_be_ended()
    for name in launched:
        if name.startswith(_OF_THE_LAUNCHER):
            del os.environ[name]
        elif name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_NTASKS", "SLURM_NNODES"):
            os.environ[name] = "1"
    os.environ["USE_HUB_KERNELS"] = "0"  # they are built for a real device
    sys.excepthook = _raised
    weightless.attach(trial.config.keeps_weights)
    after_import("torch", lambda torch: updates.watch(torch, _CANNOT_FOLLOW))
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(package, _later("lightning", "attach"))
    after_import("transformers.utils", _without_triton)
    after_import("transformers.training_args", _later("hugging_face", "attach_to_arguments"))
    after_import(TRAINER_MODULE, _later("hugging_face", "attach"))


def _without_triton(utils: Any) -> None:
    """Its kernels cannot run on shapes. TRL then does the same work with torch's operators."""
    utils.is_triton_available = lambda *_, **__: False


def _raised(kind: Any, error: BaseException, frames: Any) -> None:
    """A launcher's own report would hide the script's error."""
    traceback.print_exception(error)
    running_trial().fail(Failure(describe(error)))


def _later(module: str, function: str) -> Any:
    return lambda done: getattr(import_module(f"fitprof.loops.planning.{module}"), function)(done)


def launched_ranks() -> int | None:
    return int(launched["WORLD_SIZE"]) if "WORLD_SIZE" in launched else None
