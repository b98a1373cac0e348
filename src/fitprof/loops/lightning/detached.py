"""Lets a LightningModule's `training_step` run without affecting its Trainer."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fitprof.muting import NullLogger, NullObject
from fitprof.private import dispatch_api


class _ReadOnly:
    """A stand-in: reads reach the real object, writes stay here, and methods do nothing."""

    def __init__(self, real: Any, protect: Callable[[Any], Any], **own: Any) -> None:
        vars(self).update(own, _real=real, _protect=protect)

    def __getattr__(self, name: str) -> Any:
        with dispatch_api.no_torch_function(), dispatch_api.no_dispatch_modes():
            value = getattr(self._real, name)
        return NullObject() if inspect.ismethod(value) else self._protect(value)


class DetachedOptimizer:
    """A stand-in for a LightningOptimizer."""

    def __init__(self, optimizer: Any, step: Callable[[Any], None]) -> None:
        self.optimizer, self._step = optimizer, step

    def step(self, closure: Callable[[], Any] | None = None, **_: Any) -> Any:
        result = closure() if closure else None
        self._step(self.optimizer)
        return result

    def toggle_model(self, sync_grad: bool = True) -> AbstractContextManager[None]:
        return nullcontext()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.optimizer, name)


class DetachedTrainer:
    """Stands in for a Trainer, its backward and its optimizers, which would reach the real run."""

    def __init__(
        self,
        trainer: Any,
        protect: Callable[[Any], Any],
        wrapped: list[DetachedOptimizer],
        backward: Callable[..., None],
    ) -> None:
        self.stand_ins: dict[int, Any] = {}  # by the id of what they stand for
        self._trainer, self._wrapped, self._backward = trainer, wrapped, backward
        if trainer is None:
            return
        ranks = trainer.world_size
        optimizers = [each.optimizer for each in wrapped]

        def gather(tensor: Tensor, *_: Any, **__: Any) -> Tensor:
            return tensor if ranks == 1 else torch.stack([tensor] * ranks)

        local = dict.fromkeys(("reduce", "broadcast"), lambda value, *_, **__: value)
        strategy = _ReadOnly(
            trainer.strategy, protect, optimizers=optimizers, all_gather=gather, **local
        )
        loggers = [NullLogger() for _ in trainer.loggers]
        self.stand_ins |= dict(zip(map(id, trainer.loggers), loggers))
        self.stand_ins[id(trainer)] = _ReadOnly(
            trainer,
            protect,
            strategy=strategy,
            optimizers=optimizers,
            loggers=loggers,
            logger=next(iter(loggers), None),
            profiler=NullObject(),
            log_dir=trainer.default_root_dir,  # reading the real one is a collective
        )
        self.stand_ins |= dict(zip(map(id, trainer.optimizers), optimizers))

    def attach(self, model: nn.Module) -> None:
        """For a copy of the model, or a child's own: nothing takes this off again."""
        for module in model.modules():
            if hasattr(module, "manual_backward"):
                silenced = ["log", "log_dict", "print"]
                if self._trainer is None:
                    silenced += ["toggle_optimizer", "untoggle_optimizer"]
                else:
                    module.trainer = self.stand_ins[id(self._trainer)]
                vars(module).update(dict.fromkeys(silenced, NullObject()))
                vars(module).update(optimizers=self._optimizers, manual_backward=self._backward)

    def _optimizers(self, use_pl_optimizer: bool = True) -> Any:
        return self._wrapped[0] if len(self._wrapped) == 1 else list(self._wrapped)

    def training_step(self, model: Any, batch: Any, batch_index: int) -> Tensor | None:
        precision = self._trainer and self._trainer.precision_plugin
        with precision.train_step_context() if precision else nullcontext():
            return training_step(model, batch, batch_index)


def training_step(model: Any, batch: Any, batch_index: int) -> Tensor | None:
    """Returns the loss that Lightning would call backward on."""
    takes = inspect.signature(type(model).training_step).parameters.values()
    indexed = len(takes) > 2 or any(p.kind is p.VAR_POSITIONAL for p in takes)
    output = model.training_step(*((batch, batch_index) if indexed else (batch,)))
    if not model.automatic_optimization or output is None:
        return None
    loss: Tensor = output if isinstance(output, Tensor) else output["loss"]
    return loss
