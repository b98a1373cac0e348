"""The step of a `transformers.Trainer`, as the estimate and a plan run it in a child."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from fitprof.collect.run import SHARDED, RunInfo, SideSteps
from fitprof.estimator.planning import blocks
from fitprof.estimator.planning.recording import PlannedStep, PrecisionWrapper, TrialModel
from fitprof.estimator.planning.setting import HUGGING_FACE, Setting, precision_named, usual
from fitprof.estimator.shapes import optimizers
from fitprof.estimator.shapes.trial import Trial
from fitprof.loops import wrappers
from fitprof.loops.sharding import as_wrapped
from fitprof.muting import NullObject
from fitprof.private import distributed_api, fsdp_api, transformers_api

_COLLECTIVES = ("gather", "gather_for_metrics", "reduce", "pad_across_processes")


class TrialStep:
    """The Trainer's own `training_step`, and an update. It changes the Trainer's objects."""

    def __init__(self, trainer: Any, trial: Trial, precision: PrecisionWrapper | None) -> None:
        self._trainer, self._trial = trainer, trial
        self._accumulates = trainer.args.gradient_accumulation_steps > 1
        self._model = model = fsdp_api.inside(trainer.model)
        trial.sandbox.add_model(model)
        with trial.optimizing():
            optimizer = wrappers.inner_optimizer(trainer.optimizer)
            self._optimizer = optimizers.adopt(optimizer, trial.sandbox)
        if precision:
            forward = precision.forward(transformers_api.forward_without_autocast(model))
            if precision_named(precision.name).autocast:
                forward = import_module("accelerate.utils").convert_outputs_to_fp32(forward)
            vars(model)["forward"] = forward
        for owner in (trainer.args, trainer.accelerator):
            on_device = {"device": trial.interpreter.device}
            owner.__class__ = type(type(owner).__name__, (type(owner),), on_device)
        local = dict.fromkeys(_COLLECTIVES, lambda value, *_, **__: value)
        vars(trainer.accelerator).update(local, backward=self._backward)
        vars(trainer).update(log=NullObject(), model_wrapped=model)

    def _backward(self, loss: Tensor, **options: Any) -> None:
        self._trial.forward_ends()
        loss.backward(retain_graph=options.get("retain_graph"))

    def __call__(self, batch: Any) -> None:
        if not self._accumulates:
            self._trial.drop_gradients()  # as the Trainer did after the last update
        type(self._trainer).training_step(self._trainer, self._model, batch, None)
        if self._trial.optimizer_problem is None:
            self._trial.step(self._optimizer)


def planned_step(trainer: Any, batch: Any, block: Any = None) -> PlannedStep:
    model, wrapper, own = (
        fsdp_api.inside(trainer.model),
        trainer.model_wrapped,
        precision_of(trainer.args),
    )

    def opened(trial: Trial) -> TrialModel:
        _, *units = [*fsdp_api.units(wrapper)] or [model]
        if fsdp_api.units(wrapper):
            fsdp_api.unshard(wrapper, [wrappers.inner_optimizer(trainer.optimizer)])

        def start(precision: PrecisionWrapper) -> Callable[[Any], None]:
            as_it_is = precision.name == own and trial.interpreter.device == trainer.args.device
            return TrialStep(
                trainer, trial, None if as_it_is and not precision.gathered else precision
            )

        return TrialModel(model, units, blocks.find(model, block), start)

    return PlannedStep(model, batch, opened, trainer.args.device, block=block)


def precision_of(args: Any) -> str:
    """By Lightning's name. Without autocast, the weights stay as they are."""
    return "bf16-mixed" if args.bf16 else "16-mixed" if args.fp16 else "32-true"


def syncs_each_batch(args: Any) -> bool:
    options = args.accelerator_config.gradient_accumulation_kwargs or {}
    return bool(options.get("sync_each_batch"))


def setting_of(trainer: Any) -> Setting:
    args = trainer.args
    batches = args.gradient_accumulation_steps
    plain = usual(None, args.world_size, precision_of(args), False, batches, HUGGING_FACE)
    return as_wrapped(plain, trainer.model_wrapped, trainer.model, not syncs_each_batch(args))


def add_side_steps(run: RunInfo, trainer: Any) -> None:
    wrapper = trainer.model_wrapped
    sharded = wrappers.is_deepspeed(wrapper) or distributed_api.is_sharded(trainer.model)
    devices = {weight.device for weight in trainer.model.parameters()}
    if sharded and (run.setup.tensor_parallel or not fsdp_api.units(wrapper)):
        run.obstacle = SHARDED
    elif run.data_parallel or len(devices - {torch.device("cpu")}) > 1:
        run.obstacle = "one process divides the step among several devices"
    else:
        run.side_steps = SideSteps(
            lambda trial, _: TrialStep(trainer, trial, None),
            lambda batch, _: planned_step(trainer, batch),
            partial(setting_of, trainer),
        )
