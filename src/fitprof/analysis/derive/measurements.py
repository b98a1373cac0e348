"""The plain data that collectors hand back. Nothing in it is stored until it is in a `Record`."""

from math import prod
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace

from fitprof.record import parts
from fitprof.record.attempts import Attempt
from fitprof.record.conditions import Conditions
from fitprof.record.machine import MachineUse
from fitprof.record.memory import Holder, MemoryUse
from fitprof.record.notes import NoteKind
from fitprof.record.parts import Line, Record, Stack, StepCost, StepWork
from fitprof.record.stretches import Change

Shapes = tuple[tuple[int, ...], ...]


class Batch(NamedTuple):
    """What is known of a batch from its shapes."""

    samples: int | None
    tokens: int | None
    shapes: Shapes
    sample_shapes: Shapes  # without the batch dimension, which a short last batch changes
    layout: int  # a hash of the shapes
    sizes: tuple[float, float, float]  # samples, elements, and pairs of elements within a sample

    @classmethod
    def of(cls, samples: int | None, tokens: int | None, shapes: Shapes, rest: Shapes) -> "Batch":
        elements, rows = sum(max(0, prod(shape)) for shape in shapes), samples or 1
        return cls(
            samples, tokens, shapes, rest, hash(shapes), (rows, elements, elements**2 / rows)
        )


class CountedStep(NamedTuple):
    """The work of one step, and that step's batch."""

    batch: Batch
    work: StepWork | StepCost


class Workload(NamedTuple):
    """The batches and backward passes of the steps that the figures are taken from."""

    step_ms: float
    sizes: tuple[float, ...]  # the mean of `Batch.sizes`
    layouts: dict[int, tuple[float, float]]  # each one's share of the steps, and its mean ms
    sample_shapes: frozenset[Shapes]  # at most two, which is enough to show that they vary
    backward_passes: tuple[int, ...]  # the first two different counts
    clean: bool  # else every one of them started or ended a loader


class FirstStep(Struct, kw_only=True):
    """The model, and the estimate of its first step or the obstacle to one."""

    parameters: int
    parameter_bytes: int
    buffer_bytes: int
    recurrent_modules: list[str]
    frozen_layers_vary: bool
    data_parallel: bool  # by `nn.DataParallel`
    batch: Batch | None = None
    cost: StepCost | None = None
    obstacle: str | None = None
    obstacle_if_wrong: str | None = None  # set for an estimate that rests on guessed values
    bucket_bytes: int = 0  # of DDP's gradient buckets
    prediction: parts.PredictedStep | None = None
    why_no_prediction: str | None = None


class AllocatorPeaks(NamedTuple):
    """What a device's allocator showed, in bytes. A peak of 0 was hidden by an earlier one."""

    steady: int
    warmup: int
    validation: int
    warmup_was_steady: bool  # the first steps took no memory that the later ones do not take
    reserved: int | None
    device_total: int


class MemoryReadings(NamedTuple):
    """The process's memory and the device's, in bytes."""

    process_peak: int
    host_total: int
    allocator: AllocatorPeaks | None


class SampledLines(NamedTuple):
    """Lines and stacks whose times are the milliseconds that were sampled."""

    lines: list[Line]
    stacks: list[Stack]
    ms: float  # of them all
    steps: float = 1


class Resampling(NamedTuple):
    """The lines that were sampled from one step until another, in the course of a run."""

    step: int
    end: int
    tables: dict[str, SampledLines]  # by phase or hook
    workers: SampledLines


class AroundTrace(NamedTuple):
    """The compute in ms of like clean steps, before a run's first trace on a GPU and after it."""

    before: list[float]
    after: list[float]


class Measurements(Struct, kw_only=True):
    """A collector sets its own fields, and the session merges them all."""

    # These go into the record as they are.
    benchmark: parts.Benchmark | None = None
    cores: parts.Cores | None = None
    debug_modes: list[str] | None = None
    garbage: parts.Garbage | None = None
    limits: parts.Limits | None = None
    machine: MachineUse | None = None
    attempts: list[Attempt] | None = None
    modules: dict[str, parts.Module] | None = None  # shares are of the model's time
    padding: float | None = None
    needless_padding: float | None = None
    untraced_events: int | None = None
    conditions: Conditions | None = None
    sections: dict[str, parts.Section] | None = None
    traces: list[parts.Trace] | None = None
    # The functions in this folder derive the rest from these.
    workload: Workload | None = None
    why_absent: dict[str, str] | None = None  # the note for each phase that the loop may not show
    rank: int | None = None
    others_changes: list[Change] | None = None  # as the other ranks explain them
    first_step: FirstStep | None = None
    traced_steps: list[CountedStep] | None = None
    traced_peak_bytes: int | None = None
    around_trace: list[AroundTrace] | None = None  # for each kind of step
    why_no_trace: str | None = None
    memory_readings: MemoryReadings | None = None
    memory_use: MemoryUse | None = None
    keepers: list[Holder] | None = None
    estimated_remedy: str | None = None  # for a first step that does not fit
    workers_peak_bytes: int | None = None
    worker_course: list[tuple[int, int]] | None = None
    step_lines: dict[str, SampledLines] | None = None  # by phase or hook
    later_lines: dict[str, SampledLines] | None = None  # the same, once steps stalled or slowed
    hook_lines: dict[str, SampledLines] | None = None  # of the hooks between the steps
    worker_lines: SampledLines | None = None
    resamplings: list[Resampling] | None = None  # the earliest first
    notes: list[str] = []  # why the collector's part lacks what it lacks

    def fields_set(self) -> dict[str, object]:
        fields = asdict(self).items()
        return {name: value for name, value in fields if value is not None and name != "notes"}


def with_measured(record: Record, measured: Measurements) -> Record:
    """The record with the fields that need no deriving."""
    fields = measured.fields_set().items()
    return replace(record, **{name: v for name, v in fields if name in Record.__struct_fields__})


def with_notes(record: Record, kind: NoteKind, texts: list[str]) -> Record:
    new = [text for text in dict.fromkeys(texts) if text not in record.notes]
    return replace(
        record, notes=[*record.notes, *new], note_kinds=[*record.note_kinds, *[kind] * len(new)]
    )
