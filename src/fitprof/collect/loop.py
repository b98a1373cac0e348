"""Follows Lightning's loop: which action is which phase, and where a step begins and ends."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import lightning.pytorch
import pytorch_lightning

from fitprof.collect.tap import Calls, Span
from fitprof.collect.timer import (
    BACKWARD,
    CHECKPOINT,
    FORWARD,
    IDLE,
    LOADER,
    OPTIMIZER,
    OTHER,
    PROFILER,
    STARTUP,
    TRANSFER,
    VALIDATION,
    SlotTimer,
    Step,
)
from fitprof.private import lightning_api
from fitprof.record.parts import LOGGING

HOOK_WORD = {"fit": "train", "validate": "validation", "test": "test", "predict": "predict"}
_STEP_METHOD = {stage: f"{word}_step" for stage, word in HOOK_WORD.items()} | {
    "fit": "training_step"
}
_TRAINING_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward")
_TRAINING_HOOKS += ("on_before_optimizer_step", "lr_scheduler_step")  # type: ignore[assignment]


class Listener(Protocol):
    def step_begins(self, step: Step) -> None: ...

    def batch_runs(self) -> None: ...

    def step_ended(self, step: Step, ran: bool) -> None: ...

    def validation_begins(self) -> None: ...

    def epoch_ended(self) -> None: ...

    def epoch_begins(self) -> bool:
        """Whether to follow it: a Tuner's trial epochs are not the user's training."""


_LIGHTNINGS_OWN = [
    kind
    for package in (lightning.pytorch, pytorch_lightning)
    for kind in (package.Callback, package.LightningModule)
]


def _overrides(owner: Any, hook: str) -> bool:
    method = getattr(owner, hook, None)
    function = getattr(method, "__func__", method)
    return callable(method) and all(function is not getattr(k, hook, None) for k in _LIGHTNINGS_OWN)


class _Phase:
    """A span whose time goes to one slot. `enter` is for one that does more as it begins."""

    __slots__ = ("__enter__", "__exit__")
    can_wait = True

    def __init__(
        self, timer: SlotTimer, slot: str, enter: Callable[[], None] | None = None
    ) -> None:
        self.__enter__: Any = enter or partial(timer.enter_phase, slot)
        self.__exit__: Any = partial(timer.leave_phase, slot)


class _Epoch:
    can_wait = False

    def __init__(self, loop: "Loop") -> None:
        self._loop = loop

    def __enter__(self) -> None:
        self._loop.epoch_begins()

    def __exit__(self, kind: Any = None, *error: Any) -> None:
        # After an exception, the ending does the rest: nothing may hide or delay it here.
        if kind is None:
            self._loop.epoch_ends()
        else:
            self._loop.timer.switch(IDLE)


class Loop:
    can_wait = True  # as the span of a fetch

    def __init__(self, stage: str, trainer: Any, timer: SlotTimer, listener: Listener) -> None:
        self.timer = timer
        self.steps = self.epochs = self.validations = self.checkpoints = 0
        self.first_startup_ns: float | None = None
        self.following, self.announces_runs = False, True
        self.watched: dict[str, Callable[[], None]] = {}  # by the name of a hook
        self.own_name = ""
        step = getattr(type(trainer.lightning_module), _STEP_METHOD[stage])
        self.step_fetches = "dataloader_iter" in inspect.signature(step).parameters
        self._stage, self._trainer, self._listener = stage, trainer, listener
        self._fresh = True  # the loader has yet to give its first batch
        self._announced = False  # this step's batch has reached the hooks
        self._loader_index = 0
        self._automatic = stage == "fit" and trainer.lightning_module.automatic_optimization

    def span_for(self, action: str) -> Span | None:
        if action == lightning_api.FETCH[self._stage]:
            return self
        if action == lightning_api.EPOCH:
            return _Epoch(self)
        if action == lightning_api.BATCH:
            return Calls(self._listener.batch_runs, None) if self.announces_runs else None
        if action == lightning_api.SAVE_CHECKPOINT:
            return Calls(self._checkpoint_begins, self._checkpoint_ends)
        if action == lightning_api.MANUAL_OPTIMIZER_STEP:
            # A gradient scaler runs the closure out here, where no hook of ours can wrap it.
            scaled = getattr(self._trainer.precision_plugin, "scaler", None) is not None
            return None if scaled else _Phase(self.timer, OPTIMIZER)
        owner, _, hook = action.rpartition(".")
        kind, _, name = owner.removeprefix("[").partition("]")
        if self._stage != "fit" and hook == f"on_{HOOK_WORD[self._stage]}_epoch_end":
            watched = self.watched.get(hook) if name == self.own_name else None
            return Calls(self.epoch_ends, watched)  # an evaluation's epoch is no action
        if kind == "LightningDataModule" and hook == "on_before_batch_transfer":
            return _Phase(self.timer, TRANSFER)
        if kind == "Strategy":
            return self._strategy_span(hook)
        if kind == "LightningModule":
            return self._module_span(hook)
        if kind == "Callback" and name == self.own_name:
            return Calls(self.watched[hook], None) if hook in self.watched else None
        callbacks = self._trainer.callbacks if kind == "Callback" else []
        return self._hook_span(next((c for c in callbacks if c.state_key == name), None), hook)

    def _strategy_span(self, hook: str) -> Span | None:
        if hook == "backward":
            return _Phase(self.timer, BACKWARD, self._backward_begins)
        slot = {"batch_to_device": TRANSFER, _STEP_METHOD[self._stage]: FORWARD}.get(hook)
        return _Phase(self.timer, slot) if slot else None

    def _module_span(self, hook: str) -> Span | None:
        module = self._trainer.lightning_module
        if hook == "optimizer_step":
            return _Phase(self.timer, OPTIMIZER, self._update_begins)
        if hook == "optimizer_zero_grad" and self._trainer.accumulate_grad_batches > 1:
            return _Phase(self.timer, OPTIMIZER)
        if hook == "on_before_batch_transfer" and _overrides(module, hook):
            return _Phase(self.timer, TRANSFER)
        if self._stage == "fit" and hook.startswith("on_validation_model_"):
            return Calls(self._validation_begins, None) if not hook.endswith("train") else None
        own = self._hook_span(module, hook)
        if hook == f"on_{HOOK_WORD[self._stage]}_batch_end":
            return (
                _Then(own, self._logging_begins)
                if own
                else Calls(self._logging_begins, None, can_wait=True)
            )
        if not module.automatic_optimization:  # these hooks are all that shows of its backward
            if hook == "on_before_backward":
                return _Then(own, self._backward_begins)
            if hook == "on_after_backward":
                return _Then(own, partial(self.timer.pop, BACKWARD))
        return own

    def _hook_span(self, owner: Any, hook: str) -> Span | None:
        word = HOOK_WORD[self._stage]
        if hook not in (f"on_{word}_batch_start", f"on_{word}_batch_end", *_TRAINING_HOOKS):
            return None
        name = f"{type(owner).__name__}.{hook}"
        return _Phase(self.timer, name) if owner is not None and _overrides(owner, hook) else None

    def _backward_begins(self) -> None:
        if self.timer.step is not None:
            self.timer.step.backward_passes += 1
            self.timer.enter_phase(BACKWARD)

    def _update_begins(self) -> None:
        if self.timer.step is not None:
            self.timer.step.stepped = True
            self.timer.enter_phase(OPTIMIZER)

    def _logging_begins(self) -> None:
        """After the last hook, what is left of a step is the logger's."""
        if self.timer.step is not None:
            self.timer.switch(LOGGING)

    def loader_starts(self) -> None:
        self._fresh = True
        self.timer.switch(STARTUP)

    def loader_started(self) -> None:
        if self.timer.step is None:
            self.timer.switch(IDLE)

    def epoch_begins(self) -> None:
        self.following = self._listener.epoch_begins()
        if self.following:
            self.epochs += 1
            self.loader_starts()

    def epoch_ends(self) -> None:
        self._end_step(PROFILER)
        if self.following:
            self._listener.epoch_ended()
        self.timer.switch(IDLE)
        self.following = False
        if self.first_startup_ns is None and self.epochs:
            self.first_startup_ns = self.timer.apart[STARTUP]

    def stop(self) -> None:
        """Ends a step that an exception cut short. It counts only if its hooks had run."""
        step = self.timer.step
        if step is not None and LOGGING not in step.spent:
            step.cut_short = True
        self._end_step(IDLE)
        self.following = False

    def __enter__(self) -> None:
        """A fetch begins: the loop is its own span for that."""
        if not self.following:
            return
        timer = self.timer
        # With `dataloader_iter` the fetch is inside the step. Reading ahead fetches twice.
        if timer.step is None or (self._announced and not timer.stack):
            self._begin_step()
        if self._fresh and timer.step is not None:
            timer.step.edge = True
        timer.enter_phase(STARTUP if self._fresh else LOADER)

    def __exit__(self, kind: Any = None, error: Any = None, traceback: Any = None) -> None:
        timer, step = self.timer, self.timer.step
        if step is None or not timer.stack:
            return
        timer.switch(timer.stack.pop()[1])
        self._fresh = self._fresh and not self._announced
        if kind is StopIteration:
            self._edge(step)
        else:
            step.fetches += 1

    def batch_arrives(self, loader_index: int) -> Step | None:
        if not self.following:
            return None
        if self.timer.step is None or self._announced:
            self._begin_step()
        step = self.timer.step
        assert step is not None
        self._announced = True
        self._fresh = self._fresh and not step.edge
        if loader_index != self._loader_index:
            self._loader_index = loader_index
            self._edge(step)
        return step

    def _edge(self, step: Step) -> None:
        step.edge = True
        self.timer.move(LOADER, STARTUP)

    def _begin_step(self) -> None:
        self._end_step(PROFILER)
        step = Step(self.steps)
        step.stepped = not self._automatic
        self._listener.step_begins(step)
        self.timer.open(step, OTHER)

    def _end_step(self, then: str) -> None:
        step = self.timer.close(PROFILER)
        if step is not None:
            ran = self._announced and FORWARD in step.spent
            self.steps += ran and not step.cut_short
            self._listener.step_ended(step, ran)
        self._announced = False
        if then is not PROFILER:
            self.timer.switch(then)

    def _validation_begins(self) -> None:
        if self.following and self.timer.slot is not VALIDATION:
            self.validations += 1
            self._end_step(PROFILER)
            self._listener.validation_begins()
            self.timer.switch(VALIDATION)

    def _checkpoint_begins(self) -> None:
        self.checkpoints += 1
        self.timer.push(CHECKPOINT)

    def _checkpoint_ends(self) -> None:
        timer = self.timer
        timer.pop(CHECKPOINT)
        if "Checkpoint." in timer.slot:  # the rest of its hook deletes and logs checkpoints
            timer.switch(CHECKPOINT)


class _Then:
    """A span, and something to do after it."""

    __slots__ = ("_after", "_span")
    can_wait = True

    def __init__(self, span: Span | None, after: Callable[[], None]) -> None:
        self._span, self._after = span, after

    def __enter__(self) -> None:
        if self._span is not None:
            self._span.__enter__()

    def __exit__(self, *error: Any) -> None:
        if self._span is not None:
            self._span.__exit__(*error)
        self._after()
