"""The estimate of a Trainer's real `training_step`, which runs only in a forked child."""

import time
from collections import UserDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec.structs import asdict
from torch import Tensor, empty_like

from fitprof.analysis.units import size
from fitprof.collect.memory import free_bytes
from fitprof.collect.rehearsal import Rehearsal, Stepper, takes_iterator
from fitprof.collect.setup import is_sharded
from fitprof.estimator import optimizers
from fitprof.estimator.api import constants_of
from fitprof.estimator.devices.gpu import Gpu, copy_to_host
from fitprof.estimator.isolation.child import ChildFailed, NoChild, OutOfTime
from fitprof.estimator.result import Estimate
from fitprof.estimator.routes import Job
from fitprof.estimator.shadow import Obstacle
from fitprof.estimator.trial import Trial, tensors_in
from fitprof.private import torch_api
from fitprof.record.parts import StepCost


class _TrainerStep:
    """Lightning's step, as the child runs it. It changes the Trainer's objects for good."""

    def __init__(self, trial: Trial, trainer: Any, batch_index: int) -> None:
        self._trial, self._batch_index = trial, batch_index
        self._model = trainer.lightning_module
        self._accumulates = trainer.accumulate_grad_batches > 1
        trial.sandbox.add_model(self._model)
        self._steppers = [Stepper(self._adopt(real), trial.step) for real in trainer.optimizers]
        self._rehearsal = Rehearsal(trainer, lambda value: value, self._steppers, Tensor.backward)
        self._rehearsal.dress(self._model)

    def _adopt(self, real: Any) -> Any:
        with self._trial.optimizing():
            return optimizers.adopt(real, self._trial.sandbox)
        return optimizers.idle(real, self._trial.sandbox.adopt)

    def __call__(self, batch: Any) -> None:
        loss = self._rehearsal.training_step(self._model, batch, self._batch_index)
        self._trial.forward_ends()
        if not self._model.automatic_optimization:
            return
        if loss is None:
            raise Obstacle("training_step returned no loss for the first batch")
        if not self._accumulates:
            self._trial.drop_gradients()
        loss.backward()
        for stepper in self._steppers:
            stepper.step()


class StepEstimator:
    """After `run`, it has either a `cost` or the `obstacle` to one."""

    def __init__(self, trainer: Any, timeout_s: float) -> None:
        self.cost: StepCost | None = None
        self.obstacle: str | None = None
        self._trainer, self._timeout_s = trainer, timeout_s
        self._device = trainer.strategy.root_device
        self._job: Job | None = None
        self._estimate: Estimate | None = None

    def run(self, batch: Any, batch_index: int) -> None:
        try:
            job = self._new_job(batch, batch_index)
            self._job, self._estimate = job, job.estimate()
        except OutOfTime:
            self.obstacle = f"it passed its time limit, estimate_timeout_s={self._timeout_s:g}"
        except (Obstacle, NoChild, ChildFailed) as obstacle:
            self.obstacle = str(obstacle)
        else:
            self.cost = StepCost(**asdict(self._estimate))
            self._add_gradient_buckets(self.cost)

    def _new_job(self, batch: Any, batch_index: int) -> Job:
        trainer, model, device = self._trainer, self._trainer.lightning_module, self._device
        if is_sharded(trainer):
            raise Obstacle("a rank of a sharded model cannot run a step alone")
        if takes_iterator(model):
            raise Obstacle("training_step takes dataloader_iter, so no batch comes before it")
        if device.type not in ("cpu", "cuda"):
            raise Obstacle(f"fitprof has no model of a device of type {device.type}")
        torch_api.load_compiler()
        return Job(
            lambda trial: _TrainerStep(trial, trainer, batch_index),
            batch,
            device,
            Gpu.of(device),
            copy_to_host(constants_of(model, batch)) if device.type == "cuda" else {},
            deadline=time.monotonic() + self._timeout_s,
        )

    def _bucket_bytes(self, cost: StepCost) -> int:
        """DDP keeps a second copy of the gradients, unless they are views of its buckets."""
        shared = getattr(self._trainer.strategy.model, "gradient_as_bucket_view", True)
        return 0 if shared else cost.gradient_bytes or 0

    def _add_gradient_buckets(self, cost: StepCost) -> None:
        if cost.peak_bytes is not None and (buckets := self._bucket_bytes(cost)):
            cost.peak_bytes += buckets
            cost.peak_parts["DDP buckets"] = buckets

    def shortage(self, out_of_memory: bool = False) -> str | None:
        """What to tell the user if the step does not fit."""
        cost = self.cost
        if cost is None or cost.peak_bytes is None:
            return None
        free = free_bytes(self._device, cost.parameter_bytes + cost.buffer_bytes)
        if free is None or (cost.peak_bytes <= free and not out_of_memory):
            return None
        message = (
            f"The estimated peak is {size(cost.peak_bytes)}, and {size(free)} of memory is free."
        )
        if self._job and self._estimate:
            self._job.deadline = time.monotonic() + self._timeout_s
            with suppress(RuntimeError, ValueError, IndexError):  # the batch's size may be fixed
                largest = self._estimate.max_batch_size(free - self._bucket_bytes(cost))
                message += f" By the estimate, the largest batch that fits is {largest}."
        return message

    def release_batch(self) -> None:
        """Keeps what a later `shortage` needs, without holding on to the device's memory."""
        job = self._job
        if job is None:
            return
        copies, job.host_copies = job.host_copies, {}

        def hollow(tensor: Tensor) -> Tensor:
            if tensor.is_cpu and not tensor.is_floating_point():
                return tensor.clone()
            twin = empty_like(tensor, device="meta")
            if id(tensor) in copies:
                job.host_copies[id(twin)] = (twin, copies.pop(id(tensor))[1])
            return twin

        try:
            job.inputs = _mapped(job.inputs, hollow)
            job.host_copies |= copies
        except _NotPlain:
            self._job = self._estimate = None


class _NotPlain(Exception):
    pass


def _mapped(batch: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """Into plain containers only: rebuilding any other would call the user's code."""
    if isinstance(batch, Tensor):
        return convert(batch) if type(batch) is Tensor else batch
    if isinstance(batch, dict | UserDict):
        return {key: _mapped(item, convert) for key, item in batch.items()}
    if type(batch) in (list, tuple):
        return type(batch)(_mapped(item, convert) for item in batch)
    if next(tensors_in(batch), None) is not None:
        raise _NotPlain
    return batch
