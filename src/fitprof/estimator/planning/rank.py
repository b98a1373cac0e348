"""The fullest rank of a planned job: its memory at any batch size, and the job's time."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

from fitprof.estimator import memory
from fitprof.estimator.batch_search import largest_batch
from fitprof.estimator.batches import Recordings
from fitprof.estimator.devices.allocator import OutOfMemory
from fitprof.estimator.devices.gpu import Gpu
from fitprof.estimator.devices.gpu_table import Datasheet
from fitprof.estimator.devices.tf32 import uses_tf32
from fitprof.estimator.memory import Usage
from fitprof.estimator.planning import accuracy
from fitprof.estimator.planning.accuracy import Prediction
from fitprof.estimator.planning.building import build
from fitprof.estimator.planning.layouts.divider import Divider
from fitprof.estimator.planning.layouts.pipeline import Stage
from fitprof.estimator.planning.links import Links
from fitprof.estimator.planning.program import Program
from fitprof.estimator.planning.setting import Setting
from fitprof.estimator.planning.sharding import Fsdp, Fsdp2
from fitprof.estimator.planning.strategies import Ddp, Strategy, Zero1
from fitprof.estimator.planning.timing import JobTimeline, Timeline
from fitprof.estimator.tape import WORKSPACES, Tape

Programs = list[tuple[Stage, Program]]


class Footprint(NamedTuple):
    """A rank's memory. If it does not fit, the peaks are those without a limit."""

    usage: Usage
    fits: bool
    parts: dict[str, int]
    offloaded_bytes: int


def programs_of(stages: list[Stage], setting: Setting) -> Programs:
    kind = Strategy
    if setting.sharding:
        # PEFT has FSDP wrap quantized weights apart from those that train, much as FSDP2 does.
        packed = any(weight.itemsize == 1 for weight in stages[0].part.tape.weights)
        kind = Fsdp if setting.sharding.flat and not packed else Fsdp2
    elif setting.replicated:
        kind = Zero1 if setting.shards_state else Ddp
    return [(stage, build(kind(stage.part, setting))) for stage in stages]


def timeline_of(
    programs: Programs, links: Links, tf32: Callable[[str], bool] = uses_tf32
) -> JobTimeline:
    stages = [(s, Timeline(s.part.tape.calls, program, links, tf32)) for s, program in programs]
    return JobTimeline(stages, links)


class PlannedRank:
    """Replays the tapes of one setting. `gpu` is None on the CPU. Methods raise `CannotDivide`."""

    def __init__(
        self, recordings: Recordings, setting: Setting, divider: Divider | None = None
    ) -> None:
        self.recordings, self.setting, self.divider = recordings, setting, divider or Divider()
        self._programs: dict[int, Programs] = {}  # by the id of a tape's events

    @cached_property
    def blocks_of_stages(self) -> list[int]:
        return self.divider.blocks_of_stages(self.recordings.first, self.setting)

    def _built(self, tape: Tape) -> Programs:
        stages = self.divider.stages(tape, self.setting, self.blocks_of_stages)
        return programs_of(stages, self.setting)

    def programs(self, tape: Tape | None = None) -> Programs:
        first = self.recordings.first
        tape = first if tape is None or tape.events is first.events else tape
        if id(tape.events) not in self._programs:
            self._programs[id(tape.events)] = self._built(tape)
        return self._programs[id(tape.events)]

    def _at(self, batch: int | None, gpu: Gpu | None, stage: int) -> tuple[Program, list[int]]:
        first = self.recordings.first
        tape, sizes = (first, first.sizes) if batch is None else self.recordings.sizes(batch)
        if gpu is not None:
            workspace = gpu.cublas_workspace_bytes()
            sizes = [
                workspace if kind == WORKSPACES else size for size, kind in zip(sizes, tape.kinds)
            ]
        programs = self.programs(tape)
        _, program = programs[min(stage, len(programs) - 1)]
        return program, program.sizes(sizes)

    def _stages(self) -> range:
        return range(len(self.programs()))

    def footprint(self, gpu: Gpu | None, limit: float = math.inf) -> Footprint:
        each = [self._footprint(gpu, limit, stage) for stage in self._stages()]
        return max(each, key=lambda one: (not one.fits, one.usage.reserved_bytes))

    def _footprint(self, gpu: Gpu | None, limit: float, stage: int) -> Footprint:
        program, sizes = self._at(None, gpu, stage)
        try:
            usage, fits = memory.replay(program, sizes, gpu is not None, limit), True
        except OutOfMemory:
            usage, fits = memory.replay(program, sizes, gpu is not None), False
        parts = memory.peak_parts(program, sizes, usage)
        return Footprint(usage, fits, parts, program.offloaded_bytes)

    def fits(self, gpu: Gpu | None, limit: float) -> bool:
        return all(self._fits(None, gpu, limit, stage) for stage in self._stages())

    def _fits(self, batch: int | None, gpu: Gpu | None, limit: float, stage: int) -> bool:
        try:
            memory.replay(*self._at(batch, gpu, stage), gpu is not None, limit)
        except OutOfMemory:
            return False
        return True

    def largest_batch(self, gpu: Gpu | None, limit: float, given_fits: bool) -> int:
        given = self.recordings.given
        if not given:
            raise ValueError("no input has a dimension to take as the batch")
        bounds = {"low": given} if given_fits else {"high": given - 1}
        for stage in self._stages():
            most = bounds.get("high")
            if not (stage and (not most or self._fits(most, gpu, limit, stage))):
                at = partial(self._at, gpu=gpu, stage=stage)
                bounds["high"] = largest_batch(at, limit, gpu is not None, **bounds)
        return bounds["high"]

    def predict(
        self, sheet: Datasheet, batch: int | None = None, quantize: str | None = None
    ) -> Prediction:
        """`quantize` may be the model's own. Raises `NoRate`, or what the step raises."""
        programs = self.programs() if batch is None else self._built(self.recordings.exact(batch))
        return accuracy.predict(timeline_of(programs, Links(sheet, self.setting)), quantize)
