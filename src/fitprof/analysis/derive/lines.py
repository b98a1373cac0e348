"""Brings the sampled lines to milliseconds a step, so that they fit the clean steps' phases."""

from collections.abc import Iterator

from msgspec.structs import replace

from fitprof.analysis.derive.measurements import Measurements, Resampling, SampledLines, with_notes
from fitprof.analysis.findings.finding import matters
from fitprof.record.parts import BETWEEN_STEPS, PHASES, REST, Line, Record, Stack, Steps
from fitprof.record.stretches import Stretch
from fitprof.settings import Settings

_MOST_LINES, _MOST_STACKS = 100, 200
_ENOUGH_MS = 500  # of the later samples, which are 10 ms apart
_NONE = "No lines were sampled: the run was too short, or its steps were too quick."


def with_lines(record: Record, measured: Measurements, settings: Settings) -> Record:
    if measured.step_lines is None:
        return record
    lines, stacks = _slowest([*_in_steps(record, measured), *_between_steps(record, measured)])
    record = replace(record, lines=lines, stacks=stacks)
    return with_notes(record, "lines", [] if measured.step_lines else [_NONE])


def fitted(
    record: Record, steps: Steps, tables: dict[str, SampledLines], workers: SampledLines | None
) -> tuple[list[Line], list[Stack]]:
    """For some of the run's steps."""
    return _slowest(list(_scales(record, steps, dict(tables), workers)))


def resampling_in(stretch: Stretch, measured: Measurements) -> Resampling | None:
    """The latest that lies in a stretch, but for a few steps, and has enough samples."""
    within = (
        each
        for each in reversed(measured.resamplings or [])
        if stretch.step <= each.step and each.end - stretch.end <= 0.2 * (each.end - each.step)
    )
    return next((e for e in within if sum(t.ms for t in e.tables.values()) >= _ENOUGH_MS), None)


def _slowest(tables: list[tuple[SampledLines, float]]) -> tuple[list[Line], list[Stack]]:
    lines = [_scaled(line, scale) for table, scale in tables for line in table.lines]
    stacks = [replace(s, ms=scale * s.ms) for table, scale in tables for s in table.stacks]
    return (
        sorted(lines, key=lambda line: -line.ms)[:_MOST_LINES],
        sorted(stacks, key=lambda stack: -stack.ms)[:_MOST_STACKS],
    )


def _scaled(line: Line, scale: float) -> Line:
    return replace(
        line,
        ms=scale * line.ms,
        own_ms=scale * min(line.own_ms, line.ms),
        added_ms=scale * max(0.0, line.added_ms),
        repeatable_ms=scale * line.repeatable_ms,
        transforms_ms={name: scale * ms for name, ms in line.transforms_ms.items()},
    )


def _in_steps(record: Record, measured: Measurements) -> Iterator[tuple[SampledLines, float]]:
    tables, steps = dict(measured.step_lines or {}), record.steps
    if steps is None:
        yield from ((table, 1 / table.steps) for table in tables.values())
        return
    tables = _with_later(tables, measured.later_lines or {}, steps)
    yield from _scales(record, steps, tables, _of_workers(record, measured))


def _of_workers(record: Record, measured: Measurements) -> SampledLines | None:
    """Those of the stretch in which the run has waited longest for them."""
    waits = ((each.phases_ms.get("loader", 0.0) * each.steps, each) for each in record.stretches)
    _, longest = max(waits, key=lambda pair: pair[0], default=(0.0, None))
    later = resampling_in(longest, measured) if longest and longest.step else None
    return later.workers if later and later.workers.ms else measured.worker_lines


def _scales(
    record: Record, steps: Steps, tables: dict[str, SampledLines], workers: SampledLines | None
) -> Iterator[tuple[SampledLines, float]]:
    """Sampled steps may be slower than clean ones. If they were faster, the rest has no line."""
    wait_ms = _host_ms(steps, "loader")
    if workers and workers.ms and wait_ms and matters(wait_ms, steps.total_ms):
        tables.pop("loader", None)
        yield workers, wait_ms / workers.ms
    else:
        wait_ms = 0.0
    by_slot = {
        slot: min(table.ms / table.steps, _host_ms(steps, slot, record.setup.clock == "device"))
        for slot, table in tables.items()
    }
    fits = min(1.0, max(0.0, steps.total_ms - wait_ms) / (sum(by_slot.values()) or 1.0))
    for slot, table in tables.items():
        if table.ms and by_slot[slot]:
            yield table, fits * by_slot[slot] / table.ms


def _with_later(
    first: dict[str, SampledLines], later: dict[str, SampledLines], steps: Steps
) -> dict[str, SampledLines]:
    """The later samples stand for each phase that took clearly longer in them than at first."""
    if (later_ms := sum(table.ms for table in later.values())) < _ENOUGH_MS:
        return first
    scale, found = steps.total_ms / later_ms, dict(first)
    for slot, table in later.items():
        early = first.get(slot, SampledLines([], [], 0.0))
        if scale * table.ms < 1.15 * early.ms / early.steps + 0.03 * steps.total_ms:
            continue
        usual = {(x.file, x.line): (x.ms - max(0.0, x.added_ms)) / early.steps for x in early.lines}
        lines = [_scaled(line, scale) for line in table.lines]
        lines = [replace(x, added_ms=x.ms - usual.get((x.file, x.line), 0.0)) for x in lines]
        stacks = [replace(stack, ms=scale * stack.ms) for stack in table.stacks]
        found[slot] = SampledLines(lines, stacks, scale * table.ms)
    return found


def _host_ms(steps: Steps, slot: str, on_device: bool = False) -> float:
    """The most that the host can have spent there. A device's clock tells only the loader's."""
    phases = steps.host_phases_ms or steps.phases_ms
    if slot == "loader":
        return phases.get(slot, 0.0) if steps.host_loader_ms is None else steps.host_loader_ms
    if on_device or (steps.host_phases_ms and slot not in PHASES):
        return steps.total_ms
    if slot == "other":
        return max(0.0, phases.get(slot, 0.0) - sum(steps.hooks_ms.values()))
    return (phases | steps.hooks_ms).get(slot, 0.0)


def _between_steps(record: Record, measured: Measurements) -> Iterator[tuple[SampledLines, float]]:
    totals = record.totals
    spent_s = {REST: totals.validation_s} | totals.epoch_hooks | totals.validation_parts
    spent_s[BETWEEN_STEPS] = totals.validation_s + (totals.epoch_hooks_s or 0.0)
    for name, table in (measured.hook_lines or {}).items():
        if spent_s.get(name) and totals.steps and table.ms:
            yield table, 1000 * spent_s[name] / totals.steps / table.ms
