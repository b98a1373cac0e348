"""Roofline tables: the FLOP/s and bandwidth that modules and operators achieve."""

from fitprof.analysis import blocks, roofline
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
