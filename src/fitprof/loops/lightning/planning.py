"""A Trainer's step and its settings, as a plan takes them."""

import re
from collections.abc import Sized
from typing import Any

from fitprof.estimator.planning import blocks
from fitprof.estimator.planning.recording import PlannedStep, PrecisionWrapper, TrialModel
from fitprof.estimator.planning.setting import Setting, usual
from fitprof.estimator.shapes.trial import Trial
from fitprof.loops.lightning.side_steps import TrialStep
from fitprof.loops.sharding import as_wrapped
from fitprof.private import fsdp_api


def planned_step(trainer: Any, batch: Any, batch_index: int, block: Any = None) -> PlannedStep:
    model, wrapper = trainer.lightning_module, trainer.strategy.model

    def opened(trial: Trial) -> TrialModel:
        _, *units = [*fsdp_api.units(wrapper)] or [model]
        if trainer_shards(trainer):
            fsdp_api.unshard(wrapper, trainer.optimizers)

        def start(precision: PrecisionWrapper) -> TrialStep:
            own = precision.name == trainer.precision and not precision.gathered
            return TrialStep(trainer, trial, batch_index, None if own else precision.forward)

        return TrialModel(model, units, blocks.find(model, block), start)

    return PlannedStep(model, batch, opened, trainer.strategy.root_device, block=block)


def trainer_shards(trainer: Any) -> bool:
    return bool(fsdp_api.units(trainer.strategy.model))


def setting_of(trainer: Any) -> Setting:
    """A model's own checkpointing is part of its step. Lightning has `no_sync` only for FSDP."""
    wrapper, batches = trainer.strategy.model, trainer.accumulate_grad_batches
    plain = usual(None, trainer.world_size, str(trainer.precision), False, batches)
    is_flat = any(policy.flat for policy in fsdp_api.units(wrapper).values())
    return as_wrapped(plain, wrapper, trainer.lightning_module, skips_sync=is_flat)


def count_devices(devices: Any, nodes: Any) -> int | None:
    """Lightning takes a count, or a list of indices, either of which may be text."""
    if isinstance(devices, str) and re.fullmatch(r"[\d, ]+", devices):
        devices = re.findall(r"\d+", devices) if "," in devices else int(devices)
    count = len(devices) if isinstance(devices, Sized) and not isinstance(devices, str) else devices
    return count * int(nodes) if isinstance(count, int) and count > 0 else None
