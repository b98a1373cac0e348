"""Who holds the memory, in words, tables and a chart of text."""

from pathlib import PurePath

from fitprof.analysis.findings.memory_rules import held, moment
from fitprof.analysis.units import share, size
from fitprof.record.memory import OLDER, Holder, MemoryUse
from fitprof.render.views import Table

_ROWS, _COLUMNS = 8, 60


def headline(use: MemoryUse) -> str:
    words = held(use) | {name: f"{name} {size(count)}" for name, count in use.wasted().items()}
    cause = use.shortage.cause if use.shortage else None
    sizes = use.by_kind() | use.wasted()
    lead = f"; the cause is {words[cause]}" if cause in words else ""
    asked = (use.shortage and use.shortage.requested_bytes) or 0
    if use.shortage and not lead and asked > max(sizes.values(), default=0):
        at = f" at {PurePath(use.shortage.where).name}" if use.shortage.where else ""
        lead = f"; one tensor{at} needs {size(asked)}"
    if sizes and not lead:
        lead = f"; the largest part is {words[max(sizes, key=sizes.__getitem__)]}"
    if use.shortage:
        return f"Out of memory {moment(use.shortage)}".strip() + lead
    return f"Tensors peak at {size(use.peak_bytes)}{lead}"


def title(use: MemoryUse) -> str:
    reserved = f", of {size(use.reserved_bytes)} reserved" if use.reserved_bytes else ""
    when = "When memory ran out" if use.shortage else "At the peak"
    return f"{when}: {size(use.peak_bytes)} in use{reserved}"


def parts(use: MemoryUse) -> dict[str, int]:
    """After a failure, they are all of the device's memory."""
    found = use.by_kind() | use.wasted() | {"free": (use.shortage and use.shortage.free_bytes) or 0}
    return {name: count for name, count in found.items() if count}


def _line(holder: Holder) -> str:
    if holder.where:
        return PurePath(holder.where).name
    return "before the recording" if holder.kind == OLDER else "no line"


def _described(holder: Holder) -> str:
    inside = holder.name or (holder.library and PurePath(holder.library).name)
    return " ".join(filter(None, (_line(holder), holder.function, inside and f"({inside})")))


def holders(use: MemoryUse, limit: int) -> Table:
    rows = [
        [
            _described(each),
            each.kind,
            size(each.bytes),
            share(each.bytes / sum(parts(use).values())),
        ]
        for each in use.holders[:limit]
        if each.bytes >= use.peak_bytes / 1000
    ]
    return Table("Holders", ["line", "kind", "memory", "share"], rows, text_columns=2)


def by_line(use: MemoryUse) -> list[dict[str, object]]:
    """One row for each line, with the kind of its largest part."""
    lines: dict[tuple[str, str | None], list[Holder]] = {}
    for each in use.holders:
        lines.setdefault((_line(each), each.where), []).append(each)
    return [
        {
            "where": where,
            "bytes": sum(each.bytes for each in own),
            "kind": own[0].kind,
            "file": path and path.rpartition(":")[0],
            "function": own[0].function,
        }
        for (where, path), own in sorted(lines.items(), key=lambda p: -sum(h.bytes for h in p[1]))
    ]


def chart(use: MemoryUse) -> list[str]:
    """The most that is in use in each stretch of the recorded events."""
    if len(use.course) < 2:
        return []
    last, top = use.course[-1][0] or 1, max(used for _, used, _ in use.course) or 1
    highest: dict[int, int] = {}
    for event, used, _ in use.course:
        column = event * (_COLUMNS - 1) // last
        highest[column] = max(used, highest.get(column, 0))
    columns = [
        highest[max(k for k in highest if k <= n)] if n >= min(highest) else 0
        for n in range(_COLUMNS)
    ]
    rows = [
        f"{size(top * row / _ROWS) * (row % 4 == 0):>11} |"
        + "".join("#" if _ROWS * used / top > row - 0.5 else " " for used in columns).rstrip()
        for row in range(_ROWS, 0, -1)
    ]
    return ["Memory in use, as recorded", *rows, f"{'0':>11} +{'-' * _COLUMNS} {last:,} events"]
