"""Gives each stretch the cause of the change that began it, and two of them their own lines."""

from itertools import pairwise

from msgspec.structs import replace

from fitprof.analysis.derive.lines import fitted, resampling_in
from fitprof.analysis.derive.measurements import Measurements
from fitprof.analysis.findings import changes
from fitprof.analysis.lately import steps_of
from fitprof.record.parts import Record, StretchLines
from fitprof.record.stretches import Stretch
from fitprof.settings import Settings

_MOST_ROWS = 30


def with_changes(record: Record, measured: Measurements, settings: Settings) -> Record:
    stretches = [replace(stretch) for stretch in record.stretches]
    sampled = {each.step: _lines(record, each, measured) for each in stretches}
    for before, after in pairwise(stretches):
        earlier, later = sampled[before.step], sampled[after.step]
        lines = (earlier.lines if earlier else None, later.lines if later else [])
        change = after.change = changes.explain(before, after, lines, measured.rank or 0)
        if not record.setup.splits_time and change.part != "loader":
            change.part, change.where, change.line = None, None, None
            change.added_ms = after.total_ms - before.total_ms
    changes.among_ranks(stretches, measured.others_changes or [])
    shown = {changes.usual(stretches).step, stretches[-1].step} if stretches else set()
    if len(stretches) == 1 and not measured.resamplings:  # the record's own lines are those
        shown.clear()
    kept = [found for step in sorted(shown) if (found := sampled[step])]
    return replace(record, stretches=stretches, stretch_lines=kept)


def _lines(record: Record, stretch: Stretch, measured: Measurements) -> StretchLines | None:
    steps = steps_of(record, stretch)
    if found := resampling_in(stretch, measured):
        count = sum(table.ms for table in found.tables.values()) / stretch.total_ms
        tables = {slot: table._replace(steps=count) for slot, table in found.tables.items()}
        lines, stacks = fitted(record, steps, tables, found.workers)
    elif measured.step_lines and not stretch.step:
        lines, stacks = fitted(record, steps, measured.step_lines, measured.worker_lines)
    else:
        return None
    sampled_at = found.step if found else 0
    return StretchLines(stretch.step, sampled_at, lines[:_MOST_ROWS], stacks[:_MOST_ROWS])
