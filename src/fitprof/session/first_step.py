"""The work before a fit's first step: the estimate, and the benchmark."""

import math
from typing import Any

from torch import nn

from fitprof.collect import benchmark
from fitprof.collect.batches import flatten_loaders
from fitprof.collect.loader_benchmark import time_loader
from fitprof.collect.model_benchmark import ModelBench
from fitprof.collect.setup import is_sharded
from fitprof.collect.step_estimate import StepEstimator
from fitprof.estimator.shadow import Obstacle
from fitprof.record.parts import Benchmark
from fitprof.render import terminal
from fitprof.session.guard import Guard, Voice
from fitprof.settings import Settings


class FirstStep:
    def __init__(self, settings: Settings, trainer: Any, voice: Voice) -> None:
        self.due = settings.estimate or settings.benchmark
        self.estimator = StepEstimator(trainer, settings.estimate_timeout_s)
        self.benchmark: Benchmark | None = None
        self._settings, self._trainer, self._voice = settings, trainer, voice
        self._estimating, self._timing = Guard("the estimate", voice), Guard("the benchmark", voice)
        self._loader_ms: float | None = None
        self._loader_notes: list[str] | None = None
        self._put_off = False

    def loader_ready(self) -> None:
        """Before the real loader starts, so that its workers do not compete."""
        if self._settings.benchmark and self._loader_notes is None:
            self._loader_notes = []
            self._timing(self._time_loaders)

    def _time_loaders(self) -> None:
        rounds = benchmark.WARMUP + benchmark.ITERATIONS
        total_ms, notes = 0.0, []
        try:
            for loader in flatten_loaders(self._trainer.train_dataloader):
                with benchmark.progress("the loader", rounds, self._voice.verbose) as tick:
                    ms, more = time_loader(
                        loader, benchmark.WARMUP, benchmark.ITERATIONS, tick, self._trainer
                    )
                # Loaders with workers run side by side; the others take turns.
                total_ms = max(total_ms, ms) if getattr(loader, "num_workers", 0) else total_ms + ms
                notes += more
            self._loader_ms = total_ms
        except (Obstacle, ValueError) as obstacle:
            notes.append(f"The benchmark did not time the loader: {obstacle}.")
        self._loader_notes = notes

    def run(self, batch: Any, batch_index: int) -> None:
        model = self._trainer.lightning_module
        if not self._put_off and any(map(nn.parameter.is_lazy, model.parameters())):
            self._put_off = True  # the first step gives them their shapes
            return
        self.due = False
        if self._settings.estimate:
            self._estimating(self._estimate, batch, batch_index)
        if self._settings.benchmark:
            self._timing(self._time_model, batch)

    def _estimate(self, batch: Any, batch_index: int) -> None:
        estimator = self.estimator
        estimator.run(batch, batch_index)
        if estimator.cost is None:
            settings = self._settings
            counts = settings.trace and settings.record_shapes and not is_sharded(self._trainer)
            self._voice.say(terminal.no_estimate(estimator.obstacle, counts))
            return
        self._voice.say(terminal.estimate_line(estimator.cost))
        if shortage := estimator.shortage():
            self._voice.warn(f"fitprof: this step will probably run out of memory. {shortage}")
        estimator.release_batch()

    def _time_model(self, batch: Any) -> None:
        trainer, notes = self._trainer, self._loader_notes or []
        bench = ModelBench(trainer.lightning_module, None, trainer, trainer.strategy.root_device)
        times: dict[str, float | None] = {"loader": self._loader_ms}
        try:
            if is_sharded(trainer):
                raise Obstacle("a rank of a sharded model cannot run a step alone")
            rounds = 2 * (benchmark.WARMUP + benchmark.ITERATIONS)
            with benchmark.progress("the model", rounds, self._voice.verbose) as tick:
                times |= bench.run(batch, benchmark.WARMUP, benchmark.ITERATIONS, tick)
        except Obstacle as obstacle:
            notes.append(f"The benchmark did not time the model: {obstacle}.")
        batches = trainer.num_training_batches
        self.benchmark = benchmark.combine(
            times, batches if math.isfinite(batches) else None, notes
        )
        self._voice.say(terminal.benchmark(self.benchmark))

    def out_of_memory(self) -> None:
        if self.estimator.cost is not None:
            shortage = self._estimating(self.estimator.shortage, True)
            self._voice.say(terminal.estimate_line(self.estimator.cost))
            if shortage:
                self._voice.note(f"The run was out of memory. {shortage}")
                self._voice.say(f"fitprof: out of memory. {shortage}")
