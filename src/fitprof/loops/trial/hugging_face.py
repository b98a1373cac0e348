"""The trial of a `transformers.Trainer`. Each turn is another call of its `train`."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
import transformers

from fitprof.collect.run import RunInfo
from fitprof.loops import description, wrappers
from fitprof.loops.hugging_face import HuggingFaceCallback, checkpointing_option
from fitprof.loops.trial import changes, places, training_arguments, updates
from fitprof.loops.trial.fit import TimedFit, batches_of, light_profile
from fitprof.private.methods import wrap_method
from fitprof.record.redact import describe
from fitprof.tune.arguments import NAMES
from fitprof.tune.inside import running_trial
from fitprof.tune.protocol import FitFacts
from fitprof.tune.stopwatch import FitLength

_WITHOUT_METRICS = "Evaluation is timed on its first batches, without compute_metrics."
_NOT_EVALUATED = "Evaluation is not in the projected time: prediction_step alone raised {}."


class _TurnEnds(Exception):
    """Leaves `train` before it loads the best model, or calls a callback's `on_train_end`."""


def run(trainer: Any, train: Callable[[], Any]) -> None:
    updates.follow()
    places.note_call("fit")
    fit, handler = _HuggingFaceFit(trainer), trainer.callback_handler
    handler.callbacks = [each for each in handler.callbacks if not _reports(each)]
    profiler = HuggingFaceCallback(**light_profile()) if running_trial().config.profile else None
    # It comes last, to overrule the others' wishes to save and to evaluate.
    handler.callbacks += [*filter(None, [profiler]), _TrialCallback(fit, profiler)]
    changes.change_model(trainer.model, running_trial().config.changes)
    wrap_method(trainer, "training_step", fit.training_step)
    updates.hear_losses(fit.hear_loss)
    while True:
        fit.change_arguments()
        with suppress(_TurnEnds):
            train()
            return
        fit.report(running_trial().config.stays)
        handler.callbacks = [each for each in handler.callbacks if each is not profiler]


def _reports(callback: Any) -> bool:
    integrations = transformers.integrations.integration_utils.INTEGRATION_TO_CALLBACK
    return isinstance(callback, (HuggingFaceCallback, *integrations.values()))


class _HuggingFaceFit(TimedFit):
    """One Trainer, in one rank."""

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self._trainer, self.device, self.loader = trainer, trainer.args.device, None
        self._own = {name: getattr(trainer.args, NAMES[name]) for name in changes.OF_A_LOADER}
        self._checkpointing = checkpointing_option(trainer.args)
        self._evaluation: list[Any] = []
        self.found = dict(self._own)

    def change_arguments(self) -> None:
        trainer, wanted = self._trainer, self._own | running_trial().config.changes
        if not wanted["num_workers"]:
            wanted |= {"prefetch_factor": None, "persistent_workers": False}
        vars(trainer.args).update({NAMES[name]: wanted[name] for name in changes.OF_A_LOADER})
        trainer.args.eval_on_start, self._evaluation = False, []
        if self._checkpointing:
            vars(trainer.args)[self._checkpointing] = wanted.get("checkpointing", True)
            if "checkpointing" in wanted:  # an earlier turn, or TRL's Trainer, has switched it on
                getattr(trainer.model, f"{self._checkpointing}_disable")()

    def training_step(self, method: Any, model: Any, inputs: Any, *args: Any, **more: Any) -> Any:
        self.sees(inputs)
        return method(model, inputs, *args, **more)

    def length(self, state: Any) -> FitLength:
        args, an_epoch = self._trainer.args, batches_of(self.loader)
        accumulation = args.gradient_accumulation_steps
        batches = (state.max_steps - state.global_step) * accumulation
        if math.isfinite(an_epoch):  # an epoch's last update may have fewer batches
            batches = round(
                batches * an_epoch / (accumulation * math.ceil(an_epoch / accumulation))
            )
        length = FitLength(an_epoch, math.ceil(batches / an_epoch) or math.inf, batches)
        if args.eval_strategy == "epoch":
            return length._replace(validate_epochs=1)
        if args.eval_strategy == "steps":
            return length._replace(validate_batches=state.eval_steps * accumulation)
        return length

    def evaluate(self) -> None:
        """`evaluate` cannot be cut short: a script's metrics may need every prediction."""
        trainer = self._trainer
        if not self._evaluation:
            sets = trainer.eval_dataset
            names = sets if isinstance(sets, dict) else [None]
            self._evaluation = [trainer.get_eval_dataloader(name) for name in names]
            if trainer.compute_metrics and _WITHOUT_METRICS not in self.notes:
                self.notes.append(_WITHOUT_METRICS)
        for index, loader in enumerate(self.loaders()[1]):
            # The Trainer keeps a loader whose workers persist, with its old settings.
            wanted = {name: getattr(trainer.args, NAMES[name]) for name in changes.OF_A_LOADER}
            changes.change_loader(loader, wanted, trains=changes.is_stream(loader))
            if running_trial().config.checks_data and changes.is_stream(loader):
                self.check_data(f"evaluation {index}", loader, None)
        marks = self.watch.validation_begins(list(map(batches_of, self._evaluation)), self.now())
        trainer.model.eval()
        for index, (first, most) in enumerate(self.broadcast(marks)):
            self._evaluate_on(index, first, most)
        self.watch.validation_ends(self.now())

    def _evaluate_on(self, index: int, first_mark: int, most: int) -> None:
        trainer = self._trainer
        loss_only = trainer.compute_metrics is None or trainer.args.prediction_loss_only
        try:
            for done, batch in enumerate(islice(self._evaluation[index], most), 1):
                with torch.no_grad():
                    trainer.prediction_step(trainer.model, batch, loss_only)
                running_trial().heartbeat(time.perf_counter())
                if done >= min(first_mark, most):
                    self.watch.validation_mark(index, done, self.now())
        except Exception as error:  # noqa: BLE001  # a subclass may evaluate in its own way
            if (note := _NOT_EVALUATED.format(describe(error))) not in self.notes:
                self.notes.append(note)

    def describe(self) -> RunInfo:
        trainer, args = self._trainer, self._trainer.args
        optimizers = [wrappers.inner_optimizer(trainer.optimizer)]
        run = description.describe_own_loop(trainer.model_wrapped, optimizers, lambda: None)
        mixed = "bf16-mixed" if args.bf16 else "16-mixed" if args.fp16 else None
        run.setup.loop = "hugging_face"
        run.setup.precision = mixed or description.precision(run.model, None)
        return run

    def loaders(self) -> tuple[list[Any], list[Any]]:
        inner = wrappers.inner_loader
        return [inner(self.loader)], [inner(each) for each in self._evaluation]

    def add_facts(self, facts: FitFacts) -> None:
        args = self._trainer.args
        facts.places["TrainingArguments"] = places.of([args])
        facts.checkpointing_option = self._checkpointing and (
            training_arguments.written.get(id(args)) or self._checkpointing
        )
        facts.settings["batch_size"], facts.batch_is_plain = args.per_device_train_batch_size, True
        facts.settings.pop("gradient_as_bucket_view", None)  # it has no such argument
        # A subclass may make its loader without these arguments.
        facts.loader_is_plain &= facts.setup.num_workers == args.dataloader_num_workers


class _TrialCallback(transformers.TrainerCallback):
    """The Trainer tells of updates, so an epoch is cut after a whole one."""

    def __init__(self, fit: _HuggingFaceFit, profiler: HuggingFaceCallback | None) -> None:
        self._fit, self._profiler, self._evaluates = fit, profiler, False

    def on_train_begin(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        fit = self._fit
        fit.loader = more["train_dataloader"]
        fit.change_process()
        length = fit.length(state)
        self._evaluates = length.closed().validations(math.inf) != 0
        fit.timing_begins(length, args.gradient_accumulation_steps, fit.now())

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._fit.batch_begins(None)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        fit, control.should_save, control.should_evaluate = self._fit, False, False
        left = batches_of(fit.loader) - fit.done
        batches = int(min(args.gradient_accumulation_steps, left))
        is_last = batches == left or wrappers.read_ahead_to_its_end(fit.loader)
        if fit.batch_ends(is_last, control.should_training_stop, batches):
            control.should_epoch_stop = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        fit, control.should_save, control.should_evaluate = self._fit, False, False
        if not fit.done:
            return
        if not (control.should_epoch_stop or control.should_training_stop):
            fit.watch.loader_ends(fit.done, fit.now())
        if self._evaluates:
            fit.evaluate()
        if fit.epoch_ends(fit.now()) or control.should_training_stop:
            if profiler := self._profiler:
                self._profiler = None
                profiler.on_train_end()
            raise _TurnEnds
