"""The trial of a loop that takes its batches from `Profiler.steps`, or from Accelerate.

The script's own epochs run while it has more. In its last one, and in every later turn, the passes
over the loader follow each other inside one epoch, so that the script does not get to its end.
"""

import math
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import DataLoader

from fitprof.collect.run import RunInfo
from fitprof.loops import description, wrappers
from fitprof.loops.trial import changes, failures, places, updates
from fitprof.loops.trial.accumulation import AccumulationByHand
from fitprof.loops.trial.data import ProbeLoader
from fitprof.loops.trial.epochs import planned_length
from fitprof.loops.trial.fit import TimedFit, batches_of, light_profile
from fitprof.loops.trial.pauses import Pauses
from fitprof.private import lightning_api, torch_api
from fitprof.tune.inside import running_trial
from fitprof.tune.protocol import FitFacts
from fitprof.tune.stopwatch import FitLength

_ONLY_STEPS = "The code between epochs, such as validation, is not in the projected time."
_NOT_SHORTENED = (
    "The code between two epochs, such as validation, runs whole, and is taken to follow each "
    "epoch. What runs only every so many steps or epochs may be missing from the projected time."
)


def attach(kind: Any) -> None:
    """Makes each of the script's Profilers a trial."""
    own = type("Profiler", (kind,), {name: vars(kind)[name] for name in ("_started", "__exit__")})
    fits: WeakKeyDictionary[Any, _PlainFit] = WeakKeyDictionary()

    def started(profiler: Any) -> "_PlainFit":
        if profiler not in fits:
            fits[profiler] = _PlainFit(profiler._model, profiler._optimizers, own)
        return fits[profiler]

    def close(profiler: Any, _: object, error: BaseException | None, __: object) -> None:
        profiler._entered = False
        if error is not None:
            failures.fail(error)
        if profiler in fits:
            fits[profiler].close()

    kind._started, kind.__exit__ = started, close


class _PlainFit(TimedFit):
    """One Profiler's loop. A pass over a loader is an epoch if a backward pass runs in it."""

    def __init__(self, model: torch.nn.Module, optimizers: list[Any], profiler: Any) -> None:
        super().__init__()
        self._model, self._optimizers, config = model, optimizers, running_trial().config
        self.device = self.describe().device
        self._loader: Any = None
        self._pauses = Pauses(1, self.device)
        self._others: list[Any] = []
        self._length: FitLength | None = None
        self._epochs, self._training = 0, False
        self._ended_at = self._between_s = self._shift_s = 0.0
        self.by_hand = AccumulationByHand(optimizers, description.ddp_in(model))
        changes.change_model(model, config.changes)
        if config.changes.get("compile"):
            wrappers.inner_model(model).compile()
        self._profiler = config.profile and profiler(model, optimizers, **light_profile())
        if self._profiler:
            self._profiler.__enter__()
        self._change_every_loader()
        self.change_process()
        self.compare_losses(config.accumulation)
        updates.hear_losses(self.hear_loss)

    def _change_every_loader(self) -> None:
        original = DataLoader.__iter__

        @wraps(original)
        def iterate(loader: Any) -> Any:
            if not isinstance(loader, ProbeLoader):
                changes.change_loader(
                    loader, running_trial().config.changes, loader is self._loader
                )
                if not self._training and loader not in self._others and self._epochs == 1:
                    self._others.append(loader)
            return original(loader)

        DataLoader.__iter__ = iterate  # type: ignore[method-assign]

    def now(self) -> float:
        return super().now() + self._shift_s

    def epoch(self, loader: Any) -> Iterator[Any]:
        inner, began = wrappers.inner_loader(loader), self.now()
        if self._training:  # a validation within the epoch, or a second loader
            yield from loader
            return
        places.note_call("fit")
        trains = torch.is_grad_enabled() and self._model.training
        changes.change_loader(inner, running_trial().config.changes, trains)
        batches = self._iterate(loader)
        for batch in batches:
            before = self._progress()
            self._begins_unknown(batch)
            with nullcontext() if self._length else updates.expected():
                yield batch
            running_trial().heartbeat(time.perf_counter())
            if self._progress() > before and not self._training:
                self._training, self._loader = True, inner
                try:
                    yield from self._train(loader, batches, began)
                finally:
                    self._training, self._ended_at = False, self.now()
                return

    def _progress(self) -> int:
        return updates.backward_passes() + (self.by_hand.updates if self.by_hand else 0)

    def _begins_unknown(self, batch: Any) -> None:
        """Before it is known whether the pass trains."""
        done, self.done = self.done, 0
        self._first_batch = None
        self.batch_begins(batch)
        self.done = done

    def _train(self, loader: Any, batches: Iterator[Any], began: float) -> Iterator[Any]:
        """The pass's first batch has just trained."""
        self._epochs += 1
        if self._length is None:
            planned, batches_of_epoch = planned_length(), batches_of(loader)
            self._length = FitLength(batches_of_epoch, planned.epochs, planned.batches)
            self.may_end_early = planned.may_break
            self._timing_begins(began)
        else:
            self._between_s = began - self._ended_at
            if self.epoch_ends(began):
                batches = self._next_turn(loader, batches)
        started = not running_trial().turn
        while True:
            yield from self._pass(loader, batches, started)
            if not running_trial().turn and self._epochs < self._length.epochs < math.inf:
                return
            self._shift_s += self._between_s
            getattr(batches, "close", list)()
            enough, started = self.epoch_ends(self.now()), False
            batches = self._next_turn(loader, batches) if enough else self._iterate(loader)

    def _timing_begins(self, began: float) -> None:
        assert self._length is not None
        self.timing_begins(self._length, None, began)
        self._pauses = Pauses(running_trial().config.accumulation, self.device)

    def paused_s(self) -> float:
        return self._pauses.total_s

    def _iterate(self, loader: Iterable[Any]) -> Iterator[Any]:
        profiled: Iterable[Any] = self._profiler.steps(loader) if self._profiler else loader
        return iter(profiled)

    def _pass(self, loader: Any, batches: Iterator[Any], started: bool) -> Iterator[Any]:
        length = batches_of(loader)
        if started and self.batch_ends(length == 1):
            return
        for batch in batches:
            self.batch_begins(batch)
            self._pauses.batch_begins()
            graphs = torch_api.compiled_graphs()
            try:
                yield batch
            except GeneratorExit:  # a `break`, or an exception that is still on its way
                if running_trial().turn:
                    failures.fail(None)
                self.watch.loop_breaks(self.done + 1, self.now())
                self.done += 1
                raise
            if graphs == torch_api.compiled_graphs():  # compiling is a cost of its setting
                self._shift_s -= self._pauses.batch_ends()
            if self.batch_ends(self.done + 1 == length or wrappers.read_ahead_to_its_end(loader)):
                return
        if not self.done:
            failures.fail(RuntimeError("the loader has no batches for a second pass"))
        if self.done != length:
            self.watch.loader_ends(self.done, self.now())

    def _next_turn(self, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        getattr(batches, "close", list)()
        self._report(running_trial().config.stays)
        self.change_process()
        changes.change_loader(self._loader, running_trial().config.changes, trains=True)
        self._timing_begins(self.now())
        return self._iterate(loader)

    def _report(self, goes_on: bool) -> None:
        if profiler := self._profiler:
            self._profiler = None
            profiler.__exit__(None, None, None)
        self.notes = [_NOT_SHORTENED if self._epochs > 1 else _ONLY_STEPS]
        self.report(goes_on)

    def close(self) -> None:
        """The script has left its loop."""
        if self.done and not running_trial().turn:
            self.epoch_ends(self._ended_at + self._between_s)
            self.watch.length = self.watch.length._replace(epochs=self._epochs)
            self._report(goes_on=False)
        if self._length is not None:
            failures.fail(None)

    def describe(self) -> RunInfo:
        run = description.describe_own_loop(self._model, self._optimizers, lambda: None)
        run.setup.loop = "accelerate" if "Accelerator" in places.called else "plain"
        fabric = lightning_api.fabric_precision(self._model)
        run.setup.precision = fabric or _accelerates() or description.precision(run.model, None)
        return run

    def loaders(self) -> tuple[list[Any], list[Any]]:
        return [self._loader], [each for each in self._others if each is not self._loader]

    def add_facts(self, facts: FitFacts) -> None:
        # DDP has fixed its gradients' layout before the trial could change the weights'.
        facts.has_convolutions &= description.ddp_in(self._model) is None


def _accelerates() -> str | None:
    if "Accelerator" not in places.called:
        return None
    mixed = sys.modules["accelerate.state"].AcceleratorState().mixed_precision
    return {"bf16": "bf16-mixed", "fp16": "16-mixed"}.get(mixed)
