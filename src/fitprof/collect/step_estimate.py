"""The estimate of a Trainer's real `training_step`, with its fallbacks."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning.fabric.utilities import move_data_to_device
from lightning_utilities import apply_to_collection
from msgspec.structs import asdict
from torch import Tensor

from fitprof.analysis.units import size
from fitprof.collect.memory import free_bytes
from fitprof.collect.rehearsal import Rehearsal, Stepper, takes_iterator
from fitprof.collect.setup import is_sharded
from fitprof.estimator import optimizers
from fitprof.estimator.api import model_job, real_step_note
from fitprof.estimator.machine import OutOfTime
from fitprof.estimator.result import Estimate
from fitprof.estimator.routes import Job
from fitprof.estimator.shadow import Obstacle
from fitprof.estimator.trial import Trial
from fitprof.record.parts import StepCost
from fitprof.record.redact import describe

EXAMPLE_ROUTE = "example_input_array"


class _TrainerStep:
    def __init__(self, trial: Trial, trainer: Any, batch_index: int) -> None:
        self._trial, self._batch_index = trial, batch_index
        self._model = trainer.lightning_module
        self._accumulates = trainer.accumulate_grad_batches > 1
        self._steppers = [Stepper(self._clone(real), trial.step) for real in trainer.optimizers]
        self._rehearsal = Rehearsal(trainer, trial.sandbox.protect, self._steppers, Tensor.backward)
        trial.sandbox.special = self._rehearsal.special
        trial.sandbox.add_model(self._model)
        self._rehearsal.dress(self._model)

    def _clone(self, real: Any) -> Any:
        with self._trial.optimizing():
            return optimizers.clone(real, self._trial.sandbox)
        return optimizers.idle(real, self._trial.sandbox.adopt)

    def __call__(self, batch: Any) -> None:
        loss = self._rehearsal.training_step(self._model, batch, self._batch_index)
        self._trial.forward_ends()
        if loss is None:
            return
        if not self._accumulates:
            self._trial.drop_gradients()
        loss.backward()
        for stepper in self._steppers:
            stepper.step()


class StepEstimator:
    def __init__(self, trainer: Any, timeout_s: float) -> None:
        self.cost: StepCost | None = None
        self.notes: list[str] = []
        self._trainer, self._timeout_s = trainer, timeout_s
        self._device = trainer.strategy.root_device
        self._job: Job | None = None
        self._estimate: Estimate | None = None

    def run(self, batch: Any, batch_index: int) -> None:
        trainer = self._trainer
        if is_sharded(trainer):
            self.notes.append(
                "There is no estimate: a rank of a sharded model cannot run a step alone."
            )
            return
        deadline = time.monotonic() + self._timeout_s
        job = Job(
            lambda trial: _TrainerStep(trial, trainer, batch_index), batch, self._device, deadline
        )
        failures: list[str] = []
        routes: list[Callable[[], Estimate | None]] = [
            lambda: self._of_step(job, failures, compute=False),
            lambda: self._of_example(deadline, failures[0]),
            lambda: self._of_step(job, failures, compute=True),
        ]
        for route in routes:
            try:
                if found := route():
                    self.cost = StepCost(**asdict(found))
                    return
            except OutOfTime:
                failures = [f"it passed its time limit, estimate_timeout_s={self._timeout_s:g}"]
                break
            except Exception as error:  # noqa: BLE001  # the user's step may raise anything
                failures.append(str(error) if isinstance(error, Obstacle) else describe(error))
        self.notes.append(f"There is no estimate: {'; '.join(dict.fromkeys(failures))}.")

    def _of_step(self, job: Job, failures: list[str], compute: bool) -> Estimate:
        model = self._trainer.lightning_module
        if takes_iterator(model):
            raise Obstacle("training_step takes dataloader_iter, so no batch comes before it")
        found = job.estimate(compute)
        if model.automatic_optimization and not found.backward_passes:
            raise Obstacle("training_step returned no loss for the first batch")
        if compute:
            found.notes.insert(0, real_step_note(failures[0]))
        else:  # only shapes are cheap enough to run again
            self._job, self._estimate = job, found
        self._add_gradient_buckets(found)
        return found

    def _of_example(self, deadline: float, reason: str) -> Estimate | None:
        trainer, model = self._trainer, self._trainer.lightning_module
        example = model.example_input_array
        if example is None:
            return None
        example = move_data_to_device(trainer.precision_plugin.convert_input(example), self._device)
        args = (
            example
            if isinstance(example, list | tuple)
            else ()
            if isinstance(example, dict)
            else (example,)
        )
        kwargs = example if isinstance(example, dict) else {}
        job = model_job(model, (args, kwargs), None, next(iter(trainer.optimizers), None), deadline)
        prepare = job.prepare

        def silenced(trial: Trial) -> Callable[[Any], None]:
            rehearsal = Rehearsal(trainer, trial.sandbox.protect, [], Tensor.backward)
            trial.sandbox.special = rehearsal.special
            step = prepare(trial)
            rehearsal.dress(model)
            return step

        job.prepare = silenced
        with trainer.precision_plugin.train_step_context():
            found = job.estimate()
        found.route = EXAMPLE_ROUTE
        found.notes.insert(
            0,
            f"The estimate's route is forward() on example_input_array, since {reason}. It is not "
            "for the real batch and has no loss, so TFLOP/s, MFU and peak_error are absent.",
        )
        return found

    def _bucket_bytes(self, cost: StepCost) -> int:
        """DDP keeps a second copy of the gradients, unless they are views of its buckets."""
        shared = getattr(self._trainer.strategy.model, "gradient_as_bucket_view", True)
        return 0 if shared else cost.gradient_bytes

    def _add_gradient_buckets(self, cost: StepCost) -> None:
        if cost.peak_bytes is not None and (buckets := self._bucket_bytes(cost)):
            cost.peak_bytes += buckets
            cost.peak_parts["DDP buckets"] = buckets

    def shortage(self, out_of_memory: bool = False) -> str | None:
        """What to tell the user if the step does not fit."""
        cost = self.cost
        if cost is None or cost.peak_bytes is None or cost.route == EXAMPLE_ROUTE:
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
        if self._job is not None:
            self._job.inputs = _hollowed(self._job.inputs)


def _hollowed(batch: Any) -> Any:
    def hollow(tensor: Tensor) -> Tensor:
        return tensor.detach().to("meta") if tensor.is_floating_point() else tensor

    return apply_to_collection(batch, Tensor, hollow, allow_frozen=True)
