"""Runs the collectors of one stage, step by step, each behind its own guard."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from fitprof.collect import sections, setup
from fitprof.collect.backlog import Backlog
from fitprof.collect.batches import (
    Batch,
    BatchReader,
    CombinedReader,
    batch_size_of,
    flatten_loaders,
)
from fitprof.collect.clock import clock_for
from fitprof.collect.loop import Loop
from fitprof.collect.memory import MemoryWatch
from fitprof.collect.slowdown import SlowdownWatch
from fitprof.collect.steps import WARMUP_STEPS, StepLedger
from fitprof.collect.timer import PROFILER, SlotTimer, Step
from fitprof.collect.transforms import TransformWatch
from fitprof.collect.unreported import watch_optimizers, watch_reductions
from fitprof.private import lightning_api, torch_api
from fitprof.record.parts import Point
from fitprof.session.first_step import FirstStep
from fitprof.session.guard import Guard, Voice
from fitprof.session.module_steps import ModuleSteps
from fitprof.session.tracing import Tracing
from fitprof.settings import Settings

_BOOK_EVERY_NS = 100_000_000
_EXCHANGE_EVERY_S = 0.5


class Collectors:
    """The loop's listener. `following` tells whether the callback is still the Trainer's."""

    def __init__(
        self,
        settings: Settings,
        trainer: Any,
        stage: str,
        voice: Voice,
        tracing: Tracing,
        following: Callable[[], bool],
    ) -> None:
        device, leads = trainer.strategy.root_device, trainer.is_global_zero
        self.on_live: Callable[[Point], None] = lambda point: None
        self.on_exchange: Callable[[], None] = lambda: None
        self.on_save: Callable[[], None] = lambda: None
        self.on_settled: Callable[[], None] = lambda: None
        self.model, self.sharded = trainer.lightning_module, setup.is_sharded(trainer)
        self.timer = SlotTimer(clock_for(device))
        self.loop = Loop(stage, trainer, self.timer, self)
        self.backlog = Backlog(self.timer)
        # Elsewhere a device's events, or hooks on optimizers and reductions, need a timer on time.
        self._may_put_off = (
            stage == "fit"
            and self.timer.clock is None
            and trainer.world_size == 1
            and self.model.automatic_optimization
            and not self.loop.step_fetches
        )
        self.memory = MemoryWatch(device)
        self.memory_guard = Guard("measuring memory", voice)
        self.ledger = StepLedger(self._sample_memory, trainer.log_every_n_steps, self._live)
        self.modules_guard = Guard("module timing", voice, lambda: self.modules.detach())
        self.modules: ModuleSteps = ModuleSteps(
            self.model, clock_for(device), settings.modules and leads, self.modules_guard.fail
        )
        self.first_step = FirstStep(settings, trainer, voice) if stage == "fit" and leads else None
        self.timings = sections.Timings()
        self.sections_guard = Guard("timing sections", voice)
        sections.report_faults(self.timings, self.sections_guard.fail)
        self.transforms: TransformWatch | None = None
        self.steps_guard = Guard("step timing", voice)
        self.work_guard = Guard("counting the steps' work", voice)
        self.recompiles, self.recompile_ns = 0, 0.0
        self.planned_steps = math.inf
        self.tracing = tracing
        self.undo = ExitStack()
        self._settings, self._trainer, self._stage, self._voice = settings, trainer, stage, voice
        self._following = following
        self._batches_guard = Guard("counting samples", voice)
        self._readers: dict[int, BatchReader | CombinedReader] = {}
        self._first_batch: tuple[Any, int] | None = None
        self._graphs = torch_api.compiled_graphs()
        self._save_at = time.monotonic() + min(settings.save_every_s, 1.0)
        self._save_interval_s, self._exchange_at = 1.0, 0.0
        self._sections_open = False
        self._busy = True  # False while steps need nothing but their timing
        self._settled = False  # the estimate and the module timing are over
        self._book_at = 0
        self._trained_at_first: list[bool] = []
        self._span_starts: dict[str, int] = {}
        self.timer.on_clock_error = Guard("the device's clock", voice).fail

    def start(self, compiled: bool, fail: Callable[[Exception], None]) -> None:
        settings, model = self._settings, self._trainer.lightning_module
        if settings.trace_on_slowdown is not None:
            self.ledger.on_clean = partial(
                self._watch_slowdown, SlowdownWatch(settings.trace_on_slowdown)
            )
        if self._stage == "fit" and not model.automatic_optimization:
            for remove in watch_optimizers(self._trainer.optimizers, self.timer, fail):
                self.undo.callback(remove)
        if self._trainer.world_size > 1 and not compiled:
            self.undo.callback(watch_reductions(self._trainer.strategy, self.timer, fail))
        for hook in {hook for ends in (settings.spans or {}).values() for hook in ends}:
            self.loop.watched[hook] = partial(self._span_hook, hook)
        self.undo.callback(self.modules.detach)
        self.undo.callback(self.timings.__exit__)
        if self.first_step is None or not settings.benchmark:
            self.open_sections()

    def open_sections(self) -> None:
        if not self._sections_open:
            self._sections_open = True
            self.sections_guard(self.timings.__enter__)

    def loader_ready(self) -> None:
        self.timer.switch(PROFILER)
        self._readers.clear()
        if self.first_step is not None:
            self.first_step.loader_ready()  # its workers must not count as the training's
        self.open_sections()
        if self._stage == "fit" and self._settings.transforms:
            self.sections_guard(self._time_transforms)
        self.loop.loader_starts()

    def _time_transforms(self) -> None:
        if self.transforms is None:
            wanted = self._settings.transforms
            self.transforms = TransformWatch(wanted if callable(wanted) else None)
            self.undo.callback(self.transforms.detach)
        self.transforms.attach(flatten_loaders(self._trainer.train_dataloader))

    def _trained(self) -> list[bool]:
        return [weight.requires_grad for weight in self._trainer.lightning_module.parameters()]

    def check_frozen(self) -> None:
        """Unfreezing changes a step's work, and not its batch."""
        if self._trained_at_first and self._trained() != self._trained_at_first:
            self.ledger.work_varies = True

    def epoch_begins(self) -> bool:
        self.steps_guard(self.check_frozen)
        return self._following()

    def epoch_ended(self) -> None:
        self.tracing.guard(self.tracing.tracer.epoch_ended, self.loop.epochs - 1)

    def request_trace(self, steps: int) -> None:
        self.tracing.tracer.request("request", steps)
        self.backlog.until_ns = 0

    def step_begins(self, step: Step) -> None:
        if self.backlog.replaying:
            return
        if not (self._busy or self.tracing.tracer.requests):
            self.backlog.until_ns = self._book_at * self._may_put_off
        elif not self._first_due():  # else the trace would hold the estimate: see `batch_runs`
            self._instrument(step)

    def _first_due(self) -> bool:
        return self.first_step is not None and self.first_step.due

    def _instrument(self, step: Step) -> None:
        tracing, modules = self.tracing, self.modules
        step.instrumented |= tracing.tracer.packer.busy
        tracing.guard(tracing.tracer.step_begins, step, self.loop.epochs - 1)
        if step.traced or modules.steps_left:
            is_last = step.index + 1 >= self.planned_steps
            self.modules_guard(modules.step_begins, step, self.ledger.clean_steps, is_last)
            if step.traced:
                self.timer.observer = partial(tracing.guard, tracing.tracer.slot_begins)
            elif modules.timing:
                self.timer.observer = partial(self.modules_guard, modules.slot_begins)
        if not (self._settled or modules.steps_left):
            self._settled = True
            self.on_settled()
        tracer_idle = not tracing.guard.on or tracing.tracer.idle(step.index, self.loop.epochs - 1)
        self._busy = step.instrumented or bool(modules.steps_left) or not tracer_idle

    def batch_arrives(self, batch: Any, batch_index: int, loader_index: int) -> None:
        loop, backlog, read = self.loop, self.backlog, None
        if not loop.following:
            return
        if self._batches_guard.on and not loop.step_fetches:
            try:  # as `_batches_guard` would, without its call
                reader = self._readers.get(loader_index) or self._new_reader(loader_index)
                read = reader.read(batch)
            except Exception as error:  # noqa: BLE001
                self._batches_guard.fail(error)
        logging_step = lightning_api.logging_step(self._trainer) if self._stage == "fit" else None
        if (now := backlog.now()) < backlog.until_ns:
            backlog.events.append((now, self._batch_read, (read, logging_step, loader_index)))
            return
        backlog.replay()
        self._batch_read(read, logging_step, loader_index)
        if self._busy and self._first_due():
            self._first_batch = (batch, batch_index)
        elif self.modules.timing:
            self.modules_guard(self.modules.timer.note_inputs, "", batch)

    def _batch_read(self, batch: Batch | None, logging_step: int | None, loader_index: int) -> None:
        if (step := self.loop.batch_arrives(loader_index)) is not None:
            step.batch = batch
            step.logging_step = step.index if logging_step is None else logging_step

    def batch_done(self, batch: Any) -> None:
        """A step that takes `dataloader_iter` shows its batch only now, and only its last."""
        step = self.timer.step
        if step is not None and self.loop.step_fetches and step.fetches == 1:
            step.batch = self._batches_guard(
                (self._readers.get(0) or self._new_reader(0)).read, batch
            )

    def _new_reader(self, loader_index: int) -> BatchReader | CombinedReader:
        loaders, model = (
            setup.loaders_of(self._trainer, self._stage),
            self._trainer.lightning_module,
        )
        each = flatten_loaders(loaders)
        embeds = any(isinstance(module, nn.Embedding) for module in model.modules())
        if self._stage == "fit" and isinstance(loaders, dict | list | tuple):
            self._readers[loader_index] = CombinedReader(loaders, embeds)
        else:
            size = batch_size_of(each[loader_index]) if loader_index < len(each) else None
            self._readers[loader_index] = BatchReader(size, embeds)
        return self._readers[loader_index]

    def batch_runs(self) -> None:
        """After every `on_train_batch_start`, which may set up what the step needs."""
        if self._first_batch is None or self.first_step is None or self.timer.step is None:
            return
        (batch, batch_index), self._first_batch, step = self._first_batch, None, self.timer.step
        step.instrumented = True
        self.timer.push(PROFILER)
        self.first_step.run(batch, batch_index)
        self.memory_guard(self.memory.discount_peak)
        if not self.first_step.due:
            self._instrument(step)
        self.timer.pop(PROFILER)
        cost = self.first_step.estimator.cost
        self.ledger.first_batch, self._trained_at_first = step.batch, self._trained()
        self.ledger.first_passes = cost.backward_passes if cost else 0

    def loss_ready(self, loss: torch.Tensor) -> None:
        if self.modules.timing:
            self.modules_guard(self.modules.timer.claim_for_root, loss)

    def step_ended(self, step: Step, ran: bool) -> None:
        if self.timer.observer is not None:
            self.timer.observer = None
            self.modules_guard(self.modules.detach, ran and not step.cut_short)
            self.tracing.guard(self.tracing.tracer.step_ended, step, ran, self.loop.epochs - 1)
        if ran and not step.cut_short:
            # Compiling is slow, so the step that did it is the first to end after the backlog.
            if (
                not self.backlog.replaying
                and (graphs := torch_api.compiled_graphs()) != self._graphs
            ):
                self._note_compilation(step, graphs)
            self.timer.pending.append(step)
        # Booking many quick steps at once costs a fraction of booking each.
        if self._busy or self.timer.since >= self._book_at:
            self._book_at = self.timer.since + _BOOK_EVERY_NS
            self.steps_guard(self.book_finished)
            if not self.steps_guard.on:
                self.timer.pending.clear()
            self._housekeeping()

    def _note_compilation(self, step: Step, graphs: int) -> None:
        self._graphs, step.instrumented = graphs, True
        if step.index >= WARMUP_STEPS:
            self.recompiles += 1
            self.recompile_ns += sum(step.spent.values())

    def _housekeeping(self) -> None:
        tracer = self.tracing.tracer
        analysed = len(tracer.traces)
        if tracer.packer.jobs:
            self.tracing.guard(tracer.poll)
            self._busy |= tracer.packer.busy
        if time.monotonic() >= self._exchange_at:
            self._exchange_at = time.monotonic() + _EXCHANGE_EVERY_S
            self.on_exchange()
        if time.monotonic() >= self._save_at or len(tracer.traces) > analysed:
            self.on_save()
            # Often at first, since a job that dies mostly dies early.
            self._save_interval_s = min(2 * self._save_interval_s, self._settings.save_every_s)
            self._save_at = time.monotonic() + self._save_interval_s

    def book_finished(self) -> None:
        self.ledger.add(*self.timer.finished())

    def validation_begins(self) -> None:
        self.tracing.guard(self.tracing.tracer.validation_begins)

    def validation_ended(self) -> None:
        self._graphs = torch_api.compiled_graphs()  # what it compiled is no step's doing

    def _sample_memory(self, force: bool) -> tuple[int | None, int | None]:
        return self.memory_guard(self.memory.sample, force) or (None, None)

    def _live(self, point: Point) -> None:
        self.on_live(point)

    def _watch_slowdown(self, watch: SlowdownWatch, step_ns: float) -> None:
        if watch.add(step_ns):
            self.tracing.tracer.request("slowdown", self._settings.active)

    def _span_hook(self, hook: str) -> None:
        now = time.perf_counter_ns()
        for name, (first, last) in self._settings.spans.items():
            if hook == last and name in self._span_starts:
                sections.report(name, now - self._span_starts.pop(name))
            if hook == first:
                self._span_starts[name] = now
