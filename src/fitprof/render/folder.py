"""The files of a run's folder that derive from its record."""

import os
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from fitprof.record.parts import Operator, Record
from fitprof.record.storage import PROFILE_FILE, STAGES, write_atomically
from fitprof.render import frames, pages

REPORT_FILE = "report.html"


def write_report(record: Record, path: Path, folder: Path | Literal[False] | None = None) -> None:
    """It leads to the traces and the other stages' reports in the run's `folder`.

    That is the page's own unless it is given, and False for a run that has none here.
    """
    path = path.absolute()
    own = Path(os.path.realpath(folder or path.parent))
    later = sorted(file.parent.name for file in own.glob(f"*/{REPORT_FILE}") if folder is not False)
    stages = {name: name for name in later if name.partition("-")[0] in STAGES}
    if own.name.partition("-")[0] in STAGES and (own.parent / PROFILE_FILE).exists():
        stages["fit"] = ".."
    way = None if folder is False else _way(own, Path(os.path.realpath(path.parent)))
    write_atomically(path, pages.report(record, stages, way).encode(errors="replace"))


def _way(folder: Path, start: Path) -> str:
    """As an address. Windows has no relative path to another drive."""
    if folder.anchor != start.anchor:
        return folder.as_uri()
    return quote(os.fsencode(Path(os.path.relpath(folder, start)).as_posix()))


def write_derived(record: Record, folder: Path) -> None:
    names = ("steps", "modules", "lines", "sections", "estimate", "ranks")
    tables = {name: frames.table(record, name) for name in names}
    sort_by, rows = record.settings.get("table_sort_by"), record.settings.get("table_rows", "")
    for trace in record.traces:
        top = frames.top_operators(trace, sort_by, int(rows) if rows.isdecimal() else 25)
        stem = Path(trace.file).name.removesuffix(".pt.trace.json.gz")
        tables[f"operators.{stem}"] = frames.listed(Operator, top)
    for name, table in tables.items():
        if table.rows:
            (folder / "tables").mkdir(exist_ok=True)
            write_atomically(folder / "tables" / f"{name}.csv", frames.csv_bytes(table))
    write_report(record, folder / REPORT_FILE)
