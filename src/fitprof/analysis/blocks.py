"""Shorter views of a module table: by layer type, and with identical blocks folded."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import median
from typing import Any, NamedTuple

from msgspec.structs import asdict

from fitprof.analysis.roofline import module_ms
from fitprof.record.parts import Module

_LEAST_BLOCKS = 3
_ALIKE = 1.5  # a block that is this much slower than its siblings keeps a row of its own
_NOT_SUMMED = ("type", "input_shape", "input_bytes")


class LayerType(NamedTuple):
    """The modules of one class, without their children."""

    name: str
    modules: int
    ms: float
    share: float | None
    parameters: int
    trainable_parameters: int | None
    flops: int
    moved_bytes: int


def _children(rows: Mapping[str, Module]) -> defaultdict[str, list[str]]:
    children = defaultdict(list)
    for name in filter(None, rows):
        parent = name.rpartition(".")[0]
        while parent and parent not in rows:
            parent = parent.rpartition(".")[0]
        children[parent].append(name)
    return children


def by_type(rows: Mapping[str, Module]) -> list[LayerType]:
    children, groups = _children(rows), defaultdict(list)
    for name, row in rows.items():
        groups[row.type].append(name)

    def own(names: list[str], field: str) -> int:
        values = {
            n: getattr(rows[n], field) or 0 for name in names for n in (name, *children[name])
        }
        return sum(max(0, values[n] - sum(values[c] for c in children[n])) for n in names)

    found = []
    for kind, names in groups.items():
        shares = [share for name in names if (share := rows[name].self_share) is not None]
        known = all(rows[name].trainable_parameters is not None for name in names)
        found.append(
            LayerType(
                kind,
                len(names),
                sum(own_ms(rows[name]) for name in names),
                sum(shares) if shares else None,
                own(names, "parameters"),
                own(names, "trainable_parameters") if known else None,
                own(names, "forward_flops") + own(names, "backward_flops"),
                own(names, "moved_bytes"),
            )
        )
    return sorted(found, key=lambda row: -row.ms)


def own_ms(row: Module) -> float:
    """Without the children, and on the device if there is one."""
    if row.device_forward_ms is not None and row.share and row.self_share is not None:
        return module_ms(row) * row.self_share / row.share
    return row.self_forward_ms + (row.self_backward_ms or 0.0)


def folded(rows: Mapping[str, Module]) -> dict[str, Module]:
    """Sums numbered sibling modules into shared rows, if their structure and time are alike."""
    children, found = _children(rows), {}

    def build(name: str) -> Any:
        row, below = rows[name], ((c.removeprefix(name), build(c)) for c in children[name])
        return row.type, row.parameters, row.trainable_parameters, row.input_shape, tuple(below)

    def add(label: str, names: list[str]) -> None:
        found[label] = rows[names[0]] if len(names) == 1 else _summed([rows[n] for n in names])
        groups = defaultdict(list)
        for child in children[names[0]]:
            parent, _, last = child.rpartition(".")
            numbered = last.isdecimal() and children[child]
            groups[(parent, build(child)) if numbered else child].append(child)
        for group in groups.values():
            usual_ms = median(module_ms(rows[child]) for child in group)
            alike = [child for child in group if module_ms(rows[child]) <= _ALIKE * usual_ms]
            alike = alike if len(alike) >= _LEAST_BLOCKS else []
            for block in filter(None, [alike, *([c] for c in group if c not in alike)]):
                tails = [child.removeprefix(names[0]) for child in block]
                more = f"–{tails[-1].rpartition('.')[2]} (×{len(block)})" * (len(block) > 1)
                add(label + tails[0] + more, [name + tail for name in names for tail in tails])

    if "" not in rows:
        return dict(rows)
    add("", [""])
    return found


def _summed(rows: list[Module]) -> Module:
    fields = asdict(rows[0])
    for field in fields.keys() - _NOT_SUMMED:
        values = [value for row in rows if (value := getattr(row, field)) is not None]
        fields[field] = sum(values) if values else None
    return Module(**fields)
