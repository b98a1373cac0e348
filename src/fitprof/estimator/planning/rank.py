"""One rank of a planned job: its memory at any batch size, and its time."""

import math
from functools import partial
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
from fitprof.estimator.planning.program import Program
from fitprof.estimator.planning.setting import Setting
from fitprof.estimator.planning.sharding import Fsdp, Fsdp2
from fitprof.estimator.planning.strategies import Ddp, Strategy
from fitprof.estimator.planning.timing import Timeline
from fitprof.estimator.tape import WORKSPACES, Tape


class Footprint(NamedTuple):
    """A rank's memory. If it does not fit, the peaks are those without a limit."""

    usage: Usage
    fits: bool
    parts: dict[str, int]


def program_of(tape: Tape, setting: Setting) -> Program:
    sharding, devices = setting.sharding, setting.devices
    strategy = Strategy(tape)
    if sharding:
        kind = Fsdp if sharding.flat else Fsdp2
        wire = sharding.reduced.itemsize if sharding.reduced else None
        strategy = kind(tape, devices, sharding.reshards, wire)
    elif setting.replicated:
        strategy = Ddp(tape, devices, setting.bucket_views)
    return build(tape, strategy, setting.accumulation, setting.precision == "16-mixed")


class PlannedRank:
    """Replays the tapes of one setting. `gpu` is None on the CPU."""

    def __init__(self, recordings: Recordings, setting: Setting) -> None:
        self.recordings, self.setting = recordings, setting
        self._programs: dict[int, Program] = {}  # by the id of a tape's events

    def _program(self, tape: Tape) -> Program:
        if id(tape.events) not in self._programs:
            self._programs[id(tape.events)] = program_of(tape, self.setting)
        return self._programs[id(tape.events)]

    def _at(self, batch: int | None, gpu: Gpu | None) -> tuple[Program, list[int]]:
        first = self.recordings.first
        tape, sizes = (first, first.sizes) if batch is None else self.recordings.sizes(batch)
        if gpu is not None:
            workspace = gpu.cublas_workspace_bytes()
            sizes = [
                workspace if kind == WORKSPACES else size for size, kind in zip(sizes, tape.kinds)
            ]
        program = self._program(tape)
        return program, program.sizes(sizes)

    def footprint(self, gpu: Gpu | None, limit: float = math.inf) -> Footprint:
        program, sizes = self._at(None, gpu)
        try:
            usage, fits = memory.replay(program, sizes, gpu is not None, limit), True
        except OutOfMemory:
            usage, fits = memory.replay(program, sizes, gpu is not None), False
        return Footprint(usage, fits, memory.peak_parts(program, sizes, usage))

    def fits(self, gpu: Gpu | None, limit: float) -> bool:
        try:
            memory.replay(*self._at(None, gpu), gpu is not None, limit)
        except OutOfMemory:
            return False
        return True

    def largest_batch(self, gpu: Gpu | None, limit: float, given_fits: bool) -> int:
        given = self.recordings.given
        if not given:
            raise ValueError("no input has a dimension to take as the batch")
        search = partial(largest_batch, partial(self._at, gpu=gpu), limit, gpu is not None)
        return search(low=given) if given_fits else search(high=given - 1)

    def predict(self, sheet: Datasheet, batch: int | None = None) -> Prediction:
        """Raises `NoRate`, or what the step raises at that size."""
        tape = self.recordings.first if batch is None else self.recordings.exact(batch)
        setting = self.setting
        program = self._program(tape) if batch is None else program_of(tape, setting)
        timeline = Timeline(
            tape.calls, program, sheet, setting.devices, setting.accumulation, uses_tf32
        )
        return accuracy.predict(timeline, sheet, setting.replicated)
