"""The estimate of a loop's real step before it first runs, which is made in a forked child."""

import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import asdict
from torch import Tensor, empty_like, nn

from fitprof.analysis.derive.measurements import FirstStep, Measurements
from fitprof.analysis.findings.options import option
from fitprof.analysis.units import size
from fitprof.collect.out_of_memory import free_bytes, is_out_of_memory
from fitprof.collect.protocol import Collector, Context
from fitprof.collect.run import RunInfo
from fitprof.collect.steps.slots import EPOCH_HOOK
from fitprof.collect.steps.step import Step
from fitprof.estimator.api import constants_of
from fitprof.estimator.batch_mapping import NotPlain, map_batch
from fitprof.estimator.batches import Recordings
from fitprof.estimator.devices import gpu_table
from fitprof.estimator.devices.gpu import Gpu, copy_to_host
from fitprof.estimator.errors import Obstacle
from fitprof.estimator.isolation.child import ChildFailed, NoChild, OutOfTime
from fitprof.estimator.planning.planner import Planner
from fitprof.estimator.planning.rank import PlannedRank
from fitprof.estimator.planning.recording import PlannedStep
from fitprof.estimator.planning.remedies import Remedies
from fitprof.estimator.planning.timing import NoRate
from fitprof.estimator.result import Estimate
from fitprof.estimator.routes import (
    DEPENDS_ON_VALUES,
    MADE_UP,
    MODELS_ERRORS,
    EstimateJob,
    StepFailed,
)
from fitprof.estimator.tape import GRADIENT_BUCKETS, PARAMETERS
from fitprof.private import torch_api
from fitprof.record.parts import WARMUP_STEPS, PredictedStep, StepCost
from fitprof.render import terminal

_ONE_RANK = "The estimated peak is one rank's. Other sizes are the whole model's."
_SURELY_FITS = 0.5  # of the free memory: the allocator's waste does not double a peak


def estimate_step(
    run: RunInfo, batch: Any, batch_index: int, timeout_s: float
) -> tuple[Estimate, PlannedRank | None] | str:
    """The estimate, with this rank's replay on a GPU or under sharding. Or why there is none."""
    steps, device = run.side_steps, run.device
    if run.obstacle or steps is None:
        return run.obstacle or "without a Trainer, call fitprof.estimate(model, batch) for one"
    if device.type not in ("cpu", "cuda"):
        return f"fitprof has no model of a device of type {device.type}"
    gpu, setting = Gpu.of(device), steps.setting()
    if setting.sharding:
        step = steps.planned(batch, batch_index)
        job = step.job(step.recipe(setting), gpu)
    else:
        torch_api.load_compiler()
        copies = copy_to_host(constants_of(run.model, batch)) if gpu else {}
        job = EstimateJob(lambda trial: steps.trial(trial, batch_index), batch, device, gpu, copies)
        job.records = gpu is not None
    job.deadline = time.monotonic() + timeout_s
    try:
        cost = job.estimate()
    except OutOfTime:
        return f"it passed its time limit, estimate_timeout_s={timeout_s:g}"
    except StepFailed as failure:
        return f"{failure}. The training is not affected"
    except (Obstacle, NoChild, ChildFailed) as obstacle:
        return str(obstacle)
    rank = PlannedRank(Recordings(job), setting) if job.tape else None
    if setting.sharding or setting.bucket_views:  # these are of the step on one device
        cost.course, cost.peak_modules = [], {}
    if setting.sharding and setting.sharding.irregular:
        cost.notes.append(f"The estimate has no peak and no time: {setting.sharding.irregular}.")
        cost.peak_bytes, cost.peak_parts, rank = None, {}, None
    elif rank and (setting.sharding or setting.bucket_views):
        footprint = rank.footprint(gpu)
        cost.peak_bytes, cost.peak_parts = footprint.usage.peak_bytes, footprint.parts
        cost.notes += [_ONE_RANK] * bool(setting.sharding)
    elif setting.replicated and not setting.bucket_views and cost.peak_bytes is not None:
        cost.peak_parts[GRADIENT_BUCKETS] = cost.gradient_bytes or 0
        cost.peak_bytes += cost.gradient_bytes or 0
        cost.peak_modules.setdefault("", {})[GRADIENT_BUCKETS] = cost.gradient_bytes or 0
        for moment in cost.course:
            moment.bytes += cost.gradient_bytes or 0
    return cost, rank


class EstimateCollector(Collector):
    """Estimates a fit's first step on rank 0, and prints that."""

    part, kind, keeps_results = "the estimate", "estimate", True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._wanted = self.guard.on = self.run.stage == "fit" and not self.run.rank
        self._cost: StepCost | None = None
        self._obstacle: str | None = None
        self._prediction: PredictedStep | None = None
        self._why_no_prediction: str | None = None
        self._step: PlannedStep | None = None  # to try changes on
        self._shortage: str | None = None
        self._first: Step | None = None
        self._last_step = context.last_step
        self._trained: set[tuple[bool, ...]] = set()  # unfreezing changes a step's work
        if self._wanted and self.settings.estimate:
            self.scheduler.before_first_step(partial(self.guard, self._estimate))

    def step_begins(self, step: Step) -> None:
        if self._first is None:
            self._first, self._trained = step, {self._trained_now()}

    def between_steps(self, stretch: str, hook: str) -> None:
        if stretch is EPOCH_HOOK and len(self._trained) == 1:
            self._trained.add(self._trained_now())

    def _trained_now(self) -> tuple[bool, ...]:
        return tuple(weight.requires_grad for weight in self.run.model.parameters())

    def result(self) -> Measurements:
        if not self._wanted:
            return Measurements()
        model, cost = self.run.model, self._cost
        weights = self.run.weights().of(model)
        buffers = [buffer for buffer in model.buffers() if not nn.parameter.is_lazy(buffer)]
        first_step = FirstStep(
            parameters=sum(weight.elements for weight in weights),
            parameter_bytes=round(sum(weight.elements * weight.itemsize for weight in weights)),
            buffer_bytes=sum(buffer.numel() * buffer.element_size() for buffer in buffers),
            recurrent_modules=[n for n, m in model.named_modules() if isinstance(m, nn.RNNBase)],
            frozen_layers_vary=len(self._trained | {self._trained_now()}) > 1,
            data_parallel=self.run.data_parallel,
            batch=self._first.batch if self._first else None,
            cost=cost,
            obstacle=self._obstacle,
            obstacle_if_wrong=DEPENDS_ON_VALUES if cost and MADE_UP in cost.notes else None,
            bucket_bytes=cost.peak_parts.get(GRADIENT_BUCKETS, 0) if cost else 0,
            prediction=self._prediction,
            why_no_prediction=self._why_no_prediction,
        )
        return Measurements(first_step=first_step, estimated_remedy=self._shortage)

    def _estimate(self, batch: Any, batch_index: int) -> None:
        settings, steps = self.settings, self.run.side_steps
        outcome = estimate_step(self.run, batch, batch_index, settings.estimate_timeout_s)
        if isinstance(outcome, str):
            self._obstacle = outcome
            counts = settings.trace and settings.record_shapes
            if steps is not None:  # other loops never have one
                self.notifier.say(terminal.no_estimate(outcome, counts))
            return
        assert steps is not None
        estimate, rank = outcome
        self._cost, self._gpu = StepCost(**asdict(estimate)), Gpu.of(self.run.device)
        if rank and self._gpu:
            self._predict(rank, self._gpu)
        self.notifier.say(terminal.estimate_line(self._cost, self._prediction))
        self._step = steps.planned(batch, batch_index)
        self._step.copy_constants()
        if self._is_short(self._cost, rank):
            self._shortage = self._describe_shortage(self._cost)
            self.notifier.warn(
                f"fitprof: this step will probably run out of memory. {self._shortage}"
            )
        try:
            _release_batch(self._step)
        except NotPlain:
            self._step = None

    def _predict(self, rank: PlannedRank, gpu: Gpu) -> None:
        if (sheet := gpu_table.of_device(gpu.name)) is None:
            self._why_no_prediction = f"the table of GPUs lacks the {gpu.name}"
        elif rank.setting.devices != self.run.setup.world_size or self.run.data_parallel:
            self._why_no_prediction = "fitprof has no model of this way to divide the work"
        else:
            try:
                times, error, unchecked, _ = rank.predict(sheet)
                self._prediction = PredictedStep(sum(times), error, sheet.name, unchecked)
            except NoRate as dtype:
                self._why_no_prediction = f"the {sheet.name} has no known rate in {dtype}"

    def finish(self, error: BaseException | None) -> None:
        last = self._last_step()
        # Later on, the step that was estimated has run, and something else has changed.
        early = (
            self._shortage
            or last is None
            or last.index < WARMUP_STEPS
            or self.run.device.type == "cpu"
        )
        if self._cost is not None and early and is_out_of_memory(error):
            self.notifier.say(terminal.estimate_line(self._cost))
            if shortage := self._shortage or self._describe_shortage(self._cost):
                self._shortage = shortage
                self.notifier.note("run", f"The run was out of memory. {shortage}")
                self.notifier.say(f"fitprof: out of memory. {shortage}", in_repeats=True)

    def _free_bytes(self, cost: StepCost) -> int | None:
        held = cost.peak_parts.get(PARAMETERS, cost.parameter_bytes) + cost.buffer_bytes
        return free_bytes(self.run.device, held)

    def _is_short(self, cost: StepCost, rank: PlannedRank | None) -> bool:
        peak, free = cost.peak_bytes, self._free_bytes(cost)
        if peak is None or free is None or peak <= _SURELY_FITS * free:
            return False
        return not rank.fits(self._gpu, free) if rank else peak > free

    def _describe_shortage(self, cost: StepCost) -> str | None:
        peak, free = cost.peak_bytes, self._free_bytes(cost)
        if peak is None or free is None:
            return None
        sentences = [f"The estimated peak is {size(peak)}, and {size(free)} of memory is free."]
        # Time may run out, and the batch's size may be fixed.
        with suppress(Obstacle, NoChild, ChildFailed, *MODELS_ERRORS):
            for sentence in self._advice(peak, free):
                sentences.insert(1, sentence)
        return " ".join(sentences)

    def _advice(self, peak: int, free: int) -> Iterator[str]:
        """The last sentence first, since it is the quickest to find."""
        steps, gpu, setup = self.run.side_steps, self._gpu, self.run.setup
        if self._step is None or steps is None:
            return
        planner, setting = Planner(self._step, may_copy=False), steps.setting()
        planner.deadline = time.monotonic() + self.settings.estimate_timeout_s
        remedies = Remedies(planner, setting, gpu, gpu and gpu_table.of_device(gpu.name), free)
        with suppress(*MODELS_ERRORS):
            largest = remedies.largest_batch()
            fitting = (
                f"the largest batch that fits is {largest}" if largest else "no batch fits now"
            )
            yield f"By the estimate, {fitting}."
        if planner.rank(setting, gpu).fits(gpu, free):
            return
        if change := remedies.cheapest(partial(option, setup) if setup.loop else None):
            yield f"The cheapest change that fits is {change}."
        if peak <= free:
            yield "The allocator cannot use all of that, since its blocks leave gaps."


def _release_batch(step: PlannedStep) -> None:
    """Keeps what later advice needs, without holding on to the device's memory."""
    copies, kept = step.host_copies or {}, {}

    def hollow(tensor: Tensor) -> Tensor:
        if tensor.is_cpu and not tensor.is_floating_point():
            return tensor.clone()
        twin = empty_like(tensor, device="meta")
        if id(tensor) in copies:
            kept[id(twin)] = (twin, copies.pop(id(tensor))[1])
        return twin

    step.inputs = map_batch(step.inputs, hollow)
    step.host_copies = copies | kept
