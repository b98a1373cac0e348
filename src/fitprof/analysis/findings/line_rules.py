"""Rules that read the sampled lines, and the naming of a line in other rules' findings."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePath

from msgspec.structs import replace

from fitprof.analysis.findings.device_rules import TracedSteps
from fitprof.analysis.findings.finding import Finding, matters
from fitprof.analysis.metrics import main_trace
from fitprof.analysis.units import ms, share
from fitprof.record.parts import LOGS, PYTHON, SYNC, Line, Record, Steps

_LEAST_PART = 0.15  # of a phase or a hook, for a line to be named as its cause
_MOST_NAMED = 2
_STEPS_OWN = ("forward", "backward", "optimizer", "other")


def where(line: Line) -> str:
    return f"{line.file}:{line.line}"


def described(line: Line) -> str:
    source = f" (`{line.source}`)" if line.source else ""
    return f"{PurePath(line.file).name}:{line.line} in {line.function}{source}"


def _function(line: Line) -> tuple[str, str]:
    return line.file, line.function


def _by_function(lines: list[Line], figure: str) -> dict[tuple[str, str], float]:
    sums: defaultdict[tuple[str, str], float] = defaultdict(float)
    for line in lines:
        sums[_function(line)] += getattr(line, figure)
    return sums


def with_lines(finding: Finding, lines: Iterable[Line], of: str = "that") -> Finding:
    """Adds the slowest of the lines that make up a finding's cost to its evidence."""
    ordered = sorted(lines, key=lambda line: -line.ms)
    total_ms = sum(line.ms for line in ordered)
    named = [line for line in ordered[:_MOST_NAMED] if line.ms >= _LEAST_PART * total_ms]
    if not total_ms:
        return finding
    parts = ", and ".join(f"{share(line.ms / total_ms)} is at {described(line)}" for line in named)
    if sum(line.ms for line in named) < total_ms / 2:  # no line stands out, but a function may
        functions = _by_function(ordered, "ms")
        slowest = max(functions, key=functions.__getitem__)
        ordered = [line for line in ordered if _function(line) == slowest]
        part = share(functions[slowest] / total_ms)
        parts = f"{part} is in {slowest[1]}, mostly at {described(ordered[0])}"
    evidence = f"{finding.evidence} Of {of}, {parts}."
    return replace(finding, evidence=evidence, where=where(ordered[0]))


def slow_line(record: Record, steps: Steps) -> Finding | None:
    """A line whose self time is 10% of a step, or a function whose self time is 20%.

    Self time leaves out the model's operators, and includes `self.log` and metrics.
    """
    activities = (PYTHON, LOGS) if record.setup.clock == "device" else (PYTHON, LOGS, SYNC)
    own = (line for line in record.lines if line.phase in _STEPS_OWN and not line.hook)
    lines = [line for line in own if line.activity in activities]
    if not lines:
        return None
    line = max(lines, key=lambda line: line.own_ms)
    cost_ms, what = line.own_ms, described(line)
    if not matters(cost_ms, steps.total_ms):
        function, cost_ms = max(_by_function(lines, "own_ms").items(), key=lambda item: item[1])
        line = max((x for x in lines if _function(x) == function), key=lambda x: x.own_ms)
        what = f"{line.function}, mostly at {described(line)},"
        if not matters(cost_ms, steps.total_ms, least_share=0.2):
            return None
    cost_ms = min(cost_ms, _most_saved_ms(record, steps, line))
    if not matters(cost_ms, steps.total_ms):
        return None
    calls = f", in {line.called}" if line.called else ", in its own Python code"
    evidence = f"{what} takes {share(cost_ms / steps.total_ms)} of a step ({ms(cost_ms)}){calls}."
    return Finding("slow_line", evidence, _advice(line), cost_ms, where(line))


def _most_saved_ms(record: Record, steps: Steps, line: Line) -> float:
    """Sampled steps may be slower than clean ones, and a busy device hides the host's time."""
    most_ms = (steps.host_phases_ms or steps.phases_ms).get(line.phase, 0.0)
    trace = main_trace(record)
    if trace is not None and "device_busy_us" in trace.figures:
        most_ms = min(
            most_ms, TracedSteps(trace, record.setup, steps).idle_ms("host_bound_idle_us")
        )
    pauses_ms = record.garbage.ms - record.garbage.called_ms if record.garbage else 0.0
    return most_ms - pauses_ms


def _advice(line: Line) -> str:
    if line.activity == LOGS:
        return (
            "Log fewer values with self.log, or only every N steps. Update metrics in the step, "
            "and compute all but the loss once per epoch."
        )
    if line.activity == SYNC:
        return "Keep the values in tensors: read many at once, or only every N steps."
    if line.called is None:
        return "Replace its Python loop with operations on whole tensors, or do the work once."
    return "Do that work once or less often, move it to the data loader's workers, or speed it up."
