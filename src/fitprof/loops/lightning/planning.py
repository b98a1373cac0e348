"""A Trainer's step and its settings, as a plan takes them."""

from typing import Any

from torch import nn

from fitprof.estimator.planning import blocks
from fitprof.estimator.planning.recording import PlannedStep, PrecisionWrapper, TrialModel
from fitprof.estimator.planning.setting import Setting, Sharding
from fitprof.estimator.shapes.trial import Trial
from fitprof.loops.lightning.side_steps import TrialStep
from fitprof.private import fsdp_api
from fitprof.private.distributed_api import WholeWeights

_NEGLIGIBLE = 0.01  # of the weights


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

    return PlannedStep(model, batch, opened, trainer.strategy.root_device)


def trainer_shards(trainer: Any) -> bool:
    return bool(fsdp_api.units(trainer.strategy.model))


def setting_of(trainer: Any) -> Setting:
    wrapper = trainer.strategy.model
    setting = Setting(
        devices=trainer.world_size,
        replicated=isinstance(wrapper, nn.parallel.DistributedDataParallel),
        sharding=None,
        precision=str(trainer.precision),
        checkpointing=False,  # the model's own is part of its step
        accumulation=trainer.accumulate_grad_batches,
        bucket_views=getattr(wrapper, "gradient_as_bucket_view", False),
    )
    units = fsdp_api.units(wrapper)
    if not units:
        return setting
    whole = WholeWeights(wrapper)
    sizes = {unit: sum(weight.elements for weight in whole.of(unit)) for unit in units}
    root, *inner = units
    usual = units[max(inner, key=sizes.__getitem__, default=root)]
    others = sum(sizes[unit] for unit in inner if units[unit] != usual and units[unit].ranks)
    total = sum(weight.elements for weight in whole.of(trainer.lightning_module))
    irregular = (
        "FSDP offloads weights to the CPU"
        if usual.offloads
        else "no single FSDP unit holds the whole model"
        if sizes[root] < (1 - _NEGLIGIBLE) * total
        else "FSDP's units differ in their settings"
        if others > _NEGLIGIBLE * total
        else None
    )
    stored = next(root.parameters()).dtype
    gathered = None if usual.gathered == stored else usual.gathered
    sharding = Sharding(usual.flat, usual.reshards, gathered, usual.reduced, True, irregular)
    return setting._replace(devices=max(1, usual.ranks), sharding=sharding)
