"""A trace in words and tables."""

from typing import Any

from msgspec.structs import asdict, replace

from fitprof.analysis.traces.names import NO_KERNELS
from fitprof.analysis.units import by_name, plural, share, size, us
from fitprof.record.parts import Operator, Trace
from fitprof.render.views import Table, label, without_empty_columns

_YES_OR_NO = {True: "yes", False: "no", None: "unknown"}
_COUNTS = ("kernels", "copies", "syncs", "short_kernels")


def per_step(trace: Trace) -> Trace:
    """The same trace, with its sums divided by its number of steps."""
    steps = trace.steps or 1

    def divided(row: Any, *kept: str) -> Any:
        figures = asdict(row).items()
        sums = {k: v for k, v in figures if type(v) in (int, float) and k not in kept}
        return replace(row, **{name: value / steps for name, value in sums.items()})

    return replace(
        trace,
        figures={
            name: value / steps if name.endswith("_us") or name in _COUNTS else value
            for name, value in trace.figures.items()
            if name != "steps"
        },
        operators=[divided(row, "mean_us") for row in trace.operators],
        top_kernels=list(map(divided, trace.top_kernels)),
        rates=list(map(divided, trace.rates)),
    )


def _calls(number: float) -> str:
    return f"{number:,.1f}".removesuffix(".0")


def title(trace: Trace) -> str:
    why = {"slowdown": ", started by a slowdown", "request": ", started by trace_next"}
    why["capture"] = ", started by fitprof capture"
    start = "" if trace.first_step is None else f" from step {trace.first_step:,}"
    steps = plural(trace.figures["steps"], "step") if trace.figures else "not analysed"
    return f"{trace.file}: {steps}{start}{why.get(trace.reason, '')}"


def notes(trace: Trace) -> list[str]:
    """For a trace of which nothing else is known."""
    notes = trace.warnings + [NO_KERNELS] * (trace.used_gpu and not trace.figures.get("kernels"))
    for category, part in trace.unread.items():
        notes.append(
            f"Events of the unknown category {category} cover {share(part)} of the trace. They "
            "were not read, and are in no figure."
        )
    if trace.startup_us:
        notes.append(
            f"The first {us(trace.startup_us)} are the GPU's start-up. The figures include them, "
            "and the findings do not."
        )
    if trace.steps < trace.figures.get("steps", 0):
        notes.append("The last step is empty, so figures per step leave it out.")
    if trace.graph and trace.graph.by_function and trace.graph.sites:
        notes.append("This trace shows functions, so a line's number is where its function begins.")
    if not (trace.rates or trace.device_unread):
        notes.append("Achieved rates need record_shapes=True, and on a GPU the kernels' times.")
    if trace.unmarked_us is not None:
        unit = f"each of its {trace.batches} batches" if trace.batches else "the whole trace"
        notes.append(f"The trace has no ProfilerStep markers, so {unit} counts as a step.")
    return notes


def figures(trace: Trace) -> Table:
    rows = [[label(name), by_name(name, value)] for name, value in trace.figures.items()]
    return Table("Figures", ["figure", "value"], rows)


def operators(rows: list[Operator]) -> Table:
    cells = [
        [
            *(op.name, _calls(op.count)),
            *map(us, (op.self_us, op.total_us, op.self_device_us, op.device_us)),
            *map(size, (op.self_cpu_bytes, op.self_device_bytes)),
        ]
        for op in rows
    ]
    headers = ["operator", "calls", "self", "total", "self device", "device"]
    return without_empty_columns(
        "Operators", [*headers, "self memory", "self device memory"], cells
    )


def kernels(trace: Trace) -> Table:
    rows = [
        [k.name[:80], _calls(k.count), us(k.total_us), _YES_OR_NO[k.tensor_cores]]
        for k in trace.top_kernels
    ]
    return Table("Kernels", ["kernel", "calls", "total", "tensor cores"], rows)
