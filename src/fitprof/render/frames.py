"""A record's tables as plain values, for pandas and CSV."""

import csv
import io
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from fitprof.analysis.findings import Finding, findings
from fitprof.analysis.metrics import main_trace, metrics
from fitprof.record.parts import PHASES, Cost, Line, Module, Operator, Record, Section, Trace
from fitprof.settings import SORT_COLUMNS

if TYPE_CHECKING:
    import pandas

_PHASE_COLUMNS = [f"{phase}_ms" for phase in PHASES]


class Frame(NamedTuple):
    """A table of plain values."""

    columns: list[str]
    rows: list[tuple[Any, ...]]


def named(kind: type[Struct], rows: Mapping[str, Struct]) -> Frame:
    columns = ["name", *kind.__struct_fields__]
    return Frame(columns, [(name, *astuple(row)) for name, row in rows.items()])


def listed(kind: type[Struct], rows: Iterable[Struct]) -> Frame:
    return Frame(list(kind.__struct_fields__), [astuple(row) for row in rows])


def top_operators(trace: Trace, sort_by: str | None, rows: int) -> list[Operator]:
    """By self time unless told otherwise: the device's, where there is one."""
    on_device = any(operator.self_device_us for operator in trace.operators)
    column = SORT_COLUMNS.get(sort_by or "", "self_device_us" if on_device else "self_us")
    return sorted(trace.operators, key=lambda operator: -(getattr(operator, column) or 0))[:rows]


def _lines(record: Record) -> Frame:
    """Without the evidence that only the rules read."""
    fields = Line.__struct_fields__[: Line.__struct_fields__.index("transforms_ms")]
    return Frame(list(fields), [astuple(line)[: len(fields)] for line in record.lines])


def _steps(record: Record) -> Frame:
    fields = ["step", "steps", "global_step", "clean", "traced", "process_bytes", "device_bytes"]
    seen = record.steps.phases_ms if record.steps else {}
    rows = []
    for point in record.series:
        phases = {name: ms for name, ms in zip(PHASES, point.phases_ms) if name in seen}
        values = (getattr(point, field) for field in fields)
        slowest = (point.max_ms, point.max_step)
        rows.append((*values, point.total_ms, *map(phases.get, PHASES), *slowest))
    return Frame([*fields, "total_ms", *_PHASE_COLUMNS, "max_ms", "max_step"], rows)


def _ranks(record: Record) -> Frame:
    rows = []
    for rank in record.ranks:
        total_ms, phases = (rank.steps.total_ms, rank.steps.phases_ms) if rank.steps else (None, {})
        rows.append((rank.rank, rank.samples, rank.peak_bytes, total_ms, *map(phases.get, PHASES)))
    return Frame(["rank", "samples", "peak_bytes", "total_ms", *_PHASE_COLUMNS], rows)


def _operators(record: Record) -> Frame:
    trace = main_trace(record)
    return listed(Operator, trace.operators if trace else [])


_TABLES: dict[str, Callable[[Record], Frame]] = {
    "metrics": lambda record: Frame(["name", "value"], list(metrics(record).items())),
    "steps": _steps,
    "modules": lambda record: named(Module, record.modules),
    "lines": _lines,
    "sections": lambda record: named(Section, record.sections),
    "operators": _operators,
    "estimate": lambda record: named(Cost, record.estimate.modules if record.estimate else {}),
    "ranks": _ranks,
    "findings": lambda record: listed(Finding, findings(record)),
}


def table(record: Record, name: str) -> Frame:
    if name not in _TABLES:
        raise ValueError(f"there is no table {name!r}; the tables are: {', '.join(_TABLES)}")
    return _TABLES[name](record)


def dataframe(frame: Frame) -> "pandas.DataFrame":
    import pandas

    return pandas.DataFrame(frame.rows, columns=frame.columns)


def csv_bytes(frame: Frame) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([frame.columns, *(map(_inert, row) for row in frame.rows)])
    return text.getvalue().encode(errors="replace")


def _inert(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, str) and (
        value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    ):
        return "'" + value
    return value
