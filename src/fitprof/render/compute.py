"""Roofline tables: the FLOP/s and bandwidth that modules and operators achieve."""

from pathlib import PurePath

from fitprof.analysis import blocks, roofline
from fitprof.analysis.findings.traced_step import TracedStep
from fitprof.analysis.roofline import Roofline
from fitprof.analysis.units import ABSENT, count, ms, share, us
from fitprof.record.parts import Limits, Record, Trace
from fitprof.render.views import Table, without_empty_columns

HEADERS = ["FLOP/s", "bytes/s", "bound by", "of that limit"]


def cells(achieved: Roofline | None) -> list[str]:
    if achieved is None:
        return [ABSENT] * len(HEADERS)
    rates = (count(achieved.flops_per_s), count(achieved.bytes_per_s, "B"))
    return [*rates, achieved.bound or ABSENT, share(achieved.of_limit)]


def limits_line(limits: Limits | None, peak: float | None, whose: str = "this CPU") -> str:
    if limits is None or peak is None:
        return "The device's limits, its peak FLOP/s and memory bandwidth, are unknown."
    source = f"measured on {whose}" if limits.measured else "from the datasheet"
    return (
        f"The limits, {source}, are {count(peak, 'FLOP/s')} and {count(limits.bytes_per_s, 'B/s')}."
        " Data that stays in a cache can exceed that bandwidth."
    )


def by_line(record: Record, rows: int) -> Table:
    """The step graph's slowest parts, on the device if there is one."""
    step = TracedStep.of(record)
    # The graph has no lines in the loader, and cannot tell what is needed there. The samples do.
    costs = [cost for cost in step.costs if cost.part.phase != "loader"] if step else []
    costs.sort(key=lambda cost: -cost.ms)
    cells = [
        [
            PurePath(part.where).name if part.where else ABSENT,
            part.module or ABSENT,
            part.phase,
            part.operator or ("its own kernels" if part.launches else "Python"),
            part.role,
            ms(spent_ms),
            ms(floor_ms) if part.operator else ABSENT,
        ]
        for part, spent_ms, _, floor_ms, _ in costs[:rows]
        if step and spent_ms >= 0.02 * step.step_ms
    ]
    headers = ["line", "module", "phase", "operator", "role", "time", "floor"]
    return without_empty_columns("Slowest operators by line, per step", headers, cells, 5)


def operators(trace: Trace, limits: Limits | None, rows: int) -> Table:
    found = [
        [
            rate.name,
            rate.kind.partition(" ")[2],
            us(rate.us),
            *cells(roofline.of_operator(rate, limits)),
        ]
        for rate in trace.rates[:rows]
    ]
    headers = ["operator", "type", "time", *HEADERS]
    return without_empty_columns("Operators against the device's limits", headers, found, 2)


def layer_types(record: Record, rows: int) -> Table:
    found = [
        [
            *(kind.name, f"{kind.modules:,}", ms(kind.ms), share(kind.share)),
            *(count(kind.parameters), count(kind.trainable_parameters)),
            *cells(roofline.of_work(kind.flops, kind.moved_bytes, kind.ms, record)),
        ]
        for kind in blocks.by_type(record.modules)[:rows]
    ]
    headers = ["type", "modules", "self time", "share", "params", "trainable", *HEADERS]
    return without_empty_columns("By layer type, per step", headers, found)
