"""What each action that Lightning reports to its profiler means for a step."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from fitprof.collect.sections import timings
from fitprof.collect.steps.slots import (
    BACKWARD,
    CHECKPOINT,
    EPOCH_HOOK,
    FORWARD,
    IDLE,
    OPTIMIZER,
    REBUILDING,
    SETUP,
    TRANSFER,
    VALIDATION,
)
from fitprof.guard import Guard
from fitprof.loops.lightning.description import HOOK_WORD, STEP_METHOD, overrides
from fitprof.loops.lightning.profiler_proxy import Phase, Span
from fitprof.private import lightning_api
from fitprof.record.parts import LOADING, LOGGING, STARTING, STEPPING
from fitprof.session.events import LoopEvents

_OUTER_HOOK = re.compile(r"on_(train|validation|test|predict)(_epoch)?_(start|end)")
_TRAINING_HOOKS = ["on_before_zero_grad", "on_before_backward", "on_after_backward"]
_TRAINING_HOOKS += ["on_before_optimizer_step", "lr_scheduler_step"]


def _around(
    phase: Phase | None, before: Callable[[], None] | None, after: Callable[[], None] | None
) -> Span:
    def enter() -> None:
        if before is not None:
            before()
        if phase is not None:
            phase.__enter__()

    def leave(raised: type | None) -> None:
        if phase is not None:
            phase.__exit__()
        if after is not None:
            after()

    return Span(enter, leave)


class Actions:
    """Turns the actions of one stage into events. `spans` is the setting of that name."""

    def __init__(
        self,
        trainer: Any,
        stage: str,
        events: LoopEvents,
        guard: Guard,
        callback: Any,
        spans: Mapping[str, Sequence[str]],
    ) -> None:
        self._trainer, self._stage, self._word = trainer, stage, HOOK_WORD[stage]
        self._events, self._callback, self._in_epoch = events, callback, False
        self._guard = guard
        self._fresh_validation = False  # its loader has yet to give a batch
        self._spans, self._span_starts = spans, dict[str, int]()

    def span_for(self, action: str) -> Span | Phase | None:
        events = self._events
        if action == lightning_api.FETCH[self._stage]:
            return Span(events.fetch_begins, events.fetch_ends)
        if self._stage == "fit" and action == lightning_api.FETCH["validate"]:
            return Span(self._validation_fetches, lambda _: self._validation_part(""))
        if action == lightning_api.EPOCH:
            return Span(self._epoch_begins, self._epoch_ends)
        if action == lightning_api.BATCH:
            return Span(events.batch_runs, None)
        if action == lightning_api.SAVE_CHECKPOINT:
            return Span(partial(events.enter, CHECKPOINT), self._checkpoint_ends)
        if action == lightning_api.MANUAL_OPTIMIZER_STEP:
            # A gradient scaler runs the closure out here, where no hook of ours can wrap it.
            scaled = getattr(self._trainer.precision_plugin, "scaler", None) is not None
            return None if scaled else self._phase(OPTIMIZER)
        owner, _, hook = action.rpartition(".")
        kind, _, name = owner.removeprefix("[").partition("]")
        ours = kind == "Callback" and name == self._callback.state_key
        spanned = ours and any(hook in ends for ends in self._spans.values())
        mark = partial(self._mark_spans, hook) if spanned else None
        if self._stage != "fit" and hook == f"on_{self._word}_epoch_end":
            # An evaluation's epoch is no action.
            own = self._outer_hook(self._owner(kind, name), hook) if not ours else None
            return _around(own, events.epoch_ends, mark)
        if ours:
            return Span(mark, None) if mark else None
        if kind == "Strategy" and hook == f"on_{self._word}_end":
            return Span(partial(events.switch, SETUP), None)  # as the teardown counts
        if kind == "LightningDataModule" and hook == "on_before_batch_transfer":
            return self._phase(TRANSFER)
        if kind == "Strategy" and hook == "backward":
            return self._phase(BACKWARD)
        if kind == "Strategy" and self._stage == "fit" and hook == STEP_METHOD["validate"]:
            return Span(partial(self._validation_part, STEPPING), self._validated)
        if own := self._outer_hook(self._owner(kind, name), hook):
            return own
        if kind == "Strategy":
            slot = {"batch_to_device": TRANSFER, STEP_METHOD[self._stage]: FORWARD}.get(hook)
            return self._phase(slot) if slot else None
        if kind == "LightningModule":
            return self._module_span(self._trainer.lightning_module, hook)
        return self._hook_span(self._owner(kind, name), hook) if kind == "Callback" else None

    def _owner(self, kind: str, name: str) -> Any:
        trainer = self._trainer
        if kind == "Callback":
            return next((each for each in trainer.callbacks if each.state_key == name), None)
        owners = {
            "LightningModule": trainer.lightning_module,
            "LightningDataModule": trainer.datamodule,
        }
        return owners.get(kind)

    def _outer_hook(self, owner: Any, hook: str) -> Phase | None:
        """One that runs outside the steps."""
        if owner is None or not overrides(owner, hook):
            return None
        if hook == "train_dataloader":
            return self._phase(REBUILDING)
        of_validation = self._stage == "fit" and hook.startswith("on_validation_")
        if not (_OUTER_HOOK.fullmatch(hook) or (of_validation and "_batch_" in hook)):
            return None
        stretch = EPOCH_HOOK if "epoch" in hook and not of_validation else SETUP
        return self._phase(f"{stretch}{type(owner).__name__}.{hook}")

    def validation_starts_loader(self, new_workers: int) -> None:
        self._validation_begins(new_workers)
        self._validation_part(STARTING)
        self._fresh_validation = True

    def _validation_part(self, name: str) -> None:
        """It lasts until the next part."""
        if self._events.slot.startswith(VALIDATION):
            self._events.switch(VALIDATION + name)

    def _validation_fetches(self) -> None:
        self._validation_part(STARTING if self._fresh_validation else LOADING)

    def _validated(self, raised: type | None) -> None:
        self._fresh_validation = False
        self._validation_part("")

    def _phase(self, slot: str, updates: bool = False) -> Phase:
        return Phase(self._events, self._guard, slot, updates)

    def _module_span(self, module: Any, hook: str) -> Span | Phase | None:
        events, own = self._events, self._hook_span(module, hook)
        if hook == "optimizer_step":
            return self._phase(OPTIMIZER, updates=True)
        if hook == "optimizer_zero_grad" and self._trainer.accumulate_grad_batches > 1:
            return self._phase(OPTIMIZER)
        if hook == "on_before_batch_transfer" and overrides(module, hook):
            return self._phase(TRANSFER)
        if self._stage == "fit" and hook.startswith("on_validation_model_"):
            return None if hook.endswith("train") else Span(self._validation_begins, None)
        if hook == f"on_{self._word}_batch_end":  # what is then left of a step is the logger's
            logs = partial(events.switch, LOGGING)
            return _around(own, None, logs) if own else Span(logs, None)
        if not module.automatic_optimization:  # these hooks are all that shows of its backward
            if hook == "on_before_backward":
                return _around(own, None, partial(events.enter, BACKWARD))
            if hook == "on_after_backward":
                return _around(own, None, partial(events.leave, BACKWARD))
        return own

    def _hook_span(self, owner: Any, hook: str) -> Phase | None:
        timed = (f"on_{self._word}_batch_start", f"on_{self._word}_batch_end", *_TRAINING_HOOKS)
        wanted = hook in timed and owner is not None and overrides(owner, hook)
        return self._phase(f"{type(owner).__name__}.{hook}") if wanted else None

    def _epoch_begins(self) -> None:
        """A Tuner takes the callbacks away for its trial epochs, which are not the user's."""
        if any(each is self._callback for each in self._trainer.callbacks):
            self._in_epoch = True
            self._events.epoch_begins()

    def _epoch_ends(self, raised: type | None) -> None:
        # After an exception, the ending does the rest: nothing may hide or delay it here.
        self._in_epoch = False
        if raised is None:
            self._events.epoch_ends()
        else:
            self._events.switch(IDLE)

    def _validation_begins(self, new_workers: int | None = None) -> None:
        if self._in_epoch:  # the sanity check is not timed
            self._events.validation_begins(new_workers=new_workers)
            self._validation_part("")

    def _checkpoint_ends(self, raised: type | None) -> None:
        self._events.leave(CHECKPOINT)
        if "Checkpoint." in self._events.slot:  # the rest of its hook deletes and logs checkpoints
            self._events.switch(CHECKPOINT)

    def _mark_spans(self, hook: str) -> None:
        now = time.perf_counter_ns()
        for name, (first, last) in self._spans.items():
            if hook == last and name in self._span_starts:
                timings.report(name, now - self._span_starts.pop(name))
            if hook == first:
                self._span_starts[name] = now
