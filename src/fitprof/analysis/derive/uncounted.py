"""Whether the counted FLOPs leave out too much of a step for its MFU to be right."""

from fitprof.analysis.derive.measurements import CountedStep
from fitprof.analysis.derive.work import TRACE_ROUTE
from fitprof.analysis.metrics import main_trace
from fitprof.analysis.units import share
from fitprof.record.graph import COMMUNICATION, Part
from fitprof.record.parts import Record

_TOO_MUCH = 0.2  # of the time that the passes compute
_TEMPLATES = "triton_tem"  # the only kernels of Inductor's own that hold matmuls
_OUTSIDE = "kernels that no operator of torch's launches"


def why_too_much_is_uncounted(record: Record, counted: list[CountedStep]) -> str | None:
    names = {name for _, work in counted for name in work.uncounted}
    by_trace = record.estimate is not None and record.estimate.route == TRACE_ROUTE
    trace = main_trace(record)
    if not (trace and trace.graph):
        listed = ", ".join(sorted(names))
        return f"{listed} is uncounted, and no trace tells how much that is" if names else None

    def name_of(part: Part) -> str | None:
        if (name := part.operator.replace("::", ".")) in names:
            return name
        # On the host, time outside an operator may be plain Python, as under checkpointing.
        if not by_trace or part.counted or "::" in part.operator or not part.device_us:
            return None
        if name.startswith("triton_"):
            return "Triton's matmuls" if name.startswith(_TEMPLATES) else None
        return name or _OUTSIDE  # a custom Function's own kernels

    parts = [p for p in trace.graph.parts if p.phase in ("forward", "backward")]
    parts = [part for part in parts if part.role != COMMUNICATION]
    on_device = any(part.device_us for part in parts)
    times = [part.device_us if on_device else part.host_us * bool(part.operator) for part in parts]
    missing = [(name, us) for part, us in zip(parts, times) if us and (name := name_of(part))]
    if (part := sum(us for _, us in missing) / (sum(times) or 1)) < _TOO_MUCH:
        return None
    listed = ", ".join(sorted({name for name, _ in missing}))
    return f"{share(part)} of the passes' time is in {listed}, whose FLOPs are not counted"
