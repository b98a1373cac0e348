"""A LightningModule's step as the estimate and the benchmark run it, apart from the training."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fitprof.collect.benchmark.model import Forward
from fitprof.estimator.copying import Copier
from fitprof.estimator.errors import Obstacle
from fitprof.estimator.shapes import optimizers
from fitprof.estimator.shapes.inputs import tensors_in
from fitprof.estimator.shapes.trial import Trial
from fitprof.loops.lightning.detached import DetachedOptimizer, DetachedTrainer, training_step
from fitprof.muting import NullObject
from fitprof.private import lightning_api, torch_api

Loss = Callable[[Any, Any], Any]


class TrialStep:
    """Lightning's step, as the estimate's child runs it. It changes the Trainer's objects.

    `precision` wraps the forward pass in place of the Trainer's own.
    """

    def __init__(
        self,
        trainer: Any,
        trial: Trial,
        batch_index: int,
        precision: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None,
    ) -> None:
        self._trial, self._batch_index = trial, batch_index
        self._model = trainer.lightning_module
        self._accumulates = trainer.accumulate_grad_batches > 1
        trial.sandbox.add_model(self._model)
        self._optimizers = [
            DetachedOptimizer(self._adopt(real), trial.step) for real in trainer.optimizers
        ]
        detached = DetachedTrainer(trainer, lambda v: v, self._optimizers, Tensor.backward)
        detached.attach(self._model)
        self._forward = precision(training_step) if precision else detached.training_step

    def _adopt(self, real: Any) -> Any:
        with self._trial.optimizing():
            return optimizers.adopt(real, self._trial.sandbox)
        return optimizers.idle(real, self._trial.sandbox.adopt)

    def __call__(self, batch: Any) -> None:
        loss = self._forward(self._model, batch, self._batch_index)
        self._trial.forward_ends()
        if not self._model.automatic_optimization:
            return
        if loss is None:
            raise Obstacle("training_step returned no loss for the first batch")
        if not self._accumulates:
            self._trial.drop_gradients()
        loss.backward()
        for optimizer in self._optimizers:
            optimizer.step()


def copied_step(
    original: nn.Module,
    loss: Loss | None,
    trainer: Any,
    copy: Copier,
    copy_weight: Callable[[Tensor], Tensor],
    backward: Callable[..., None],
) -> tuple[nn.Module, Forward]:
    """A copy of any module and its forward pass, for the benchmark. It needs no Trainer."""
    real = trainer.optimizers if trainer else []
    wrapped = [DetachedOptimizer(optimizers.idle(each, copy_weight), NullObject()) for each in real]
    detached = DetachedTrainer(trainer, copy, wrapped, backward)
    copy.replaced |= detached.stand_ins
    if trainer is None and (earlier := lightning_api.trainer_of(original)):
        copy.replaced[id(earlier)] = None
    model, loss = copy((original, loss))
    if trainer is None and loss is None and not getattr(model, "automatic_optimization", True):
        leaves = torch_api.tree_leaves(model.configure_optimizers())
        own = [leaf for leaf in leaves if isinstance(leaf, torch.optim.Optimizer)]
        wrapped += [
            DetachedOptimizer(optimizers.idle(each, lambda w: w), NullObject()) for each in own
        ]
    detached.attach(model)
    if hasattr(model, "lr_schedulers"):  # some refuse to be stepped this often
        count = len(trainer.lr_scheduler_configs) if trainer else 0
        vars(model)["lr_schedulers"] = lambda: [NullObject()] * count if count > 1 else NullObject()
    if trainer is None and not model.training:
        model.train()
    if loss is not None:
        return model, lambda batch: loss(model, batch)
    if not hasattr(model, "manual_backward"):
        return model, lambda batch: _summed_output(model, batch)
    if "dataloader_iter" in inspect.signature(type(model).training_step).parameters:
        raise Obstacle("training_step takes dataloader_iter, not a batch")
    return model, lambda batch: detached.training_step(model, batch, 0)


def _summed_output(model: nn.Module, batch: Any) -> Any:
    output = model(**batch) if isinstance(batch, dict) else model(next(tensors_in(batch)))
    return sum(tensor.sum() for tensor in tensors_in(output) if tensor.is_floating_point())
