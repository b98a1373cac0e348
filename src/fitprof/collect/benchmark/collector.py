"""The collector of the benchmark."""

from functools import partial
from typing import Any

from fitprof.analysis.derive.measurements import Measurements
from fitprof.collect.benchmark.loader import time_loader
from fitprof.collect.benchmark.model import ModelBench
from fitprof.collect.benchmark.result import ITERATIONS, WARMUP, combine, progress
from fitprof.collect.protocol import Collector, Context
from fitprof.collect.run import SHARDED
from fitprof.collect.steps.batches import flatten_loaders
from fitprof.estimator.errors import Obstacle
from fitprof.record.parts import Benchmark
from fitprof.render import terminal


class BenchmarkCollector(Collector):
    """Times the loader before it starts, so that no workers compete, and then the model."""

    part, kind = "the benchmark", "benchmark"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._times: dict[str, float | None] = {}
        self._notes: list[str] = []
        self._result: Benchmark | None = None
        if self.settings.benchmark and self.run.stage == "fit" and not self.run.rank:
            self.scheduler.before_loader(partial(self.guard, self._time_loader))
            self.scheduler.before_first_step(partial(self.guard, self._time_model))

    def _time_loader(self) -> None:
        self._times["loader"], total_ms = None, 0.0
        try:
            for loader in flatten_loaders(self.run.loaders()):
                with progress("the loader", WARMUP + ITERATIONS, self.notifier.verbose) as tick:
                    ms, notes = time_loader(loader, WARMUP, ITERATIONS, tick, self.run.owner)
                # Loaders with workers run side by side; the others take turns.
                total_ms = max(total_ms, ms) if getattr(loader, "num_workers", 0) else total_ms + ms
                self._notes += notes
            self._times["loader"] = total_ms
        except (Obstacle, ValueError) as obstacle:
            self._notes.append(f"The benchmark did not time the loader: {obstacle}.")

    def _time_model(self, batch: Any, batch_index: int) -> None:
        run = self.run
        try:
            if run.setup.sharded:
                raise Obstacle(SHARDED)
            if run.obstacle or run.copy_step is None:
                raise Obstacle(run.obstacle or "fitprof.benchmark does, given the loss")
            bench = ModelBench(run.model, run.copy_step, run.device, run.setup.world_size > 1)
            with progress("the model", 2 * (WARMUP + ITERATIONS), self.notifier.verbose) as tick:
                self._times |= bench.run(batch, WARMUP, ITERATIONS, tick)
        except Obstacle as obstacle:
            self._notes.append(f"The benchmark did not time the model: {obstacle}.")
        self._result = combine(self._times, run.epoch_length(), self._notes)
        self.notifier.say(terminal.benchmark(self._result), in_repeats=True)

    def result(self) -> Measurements:
        return Measurements(
            benchmark=self._result, notes=self._result.notes if self._result else []
        )
