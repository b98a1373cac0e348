"""Rules that read the sampled lines, and the naming of a line in other rules' findings."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import PurePath

from msgspec.structs import replace

from fitprof.analysis.findings.device_rules import TracedSteps
from fitprof.analysis.findings.finding import FAULT, LEAST_SHARE, TIP, Finding, matters
from fitprof.analysis.findings.place_rules import LESS_WORK, VECTORISE
from fitprof.analysis.findings.traced_step import TracedStep
from fitprof.analysis.graph import keys
from fitprof.analysis.metrics import main_trace
from fitprof.analysis.units import ms, plural, share
from fitprof.record.graph import is_installed
from fitprof.record.parts import (
    COMMUNICATES,
    LOGS,
    OPERATORS,
    PHASES,
    PYTHON,
    SYNC,
    Line,
    Record,
    StackFrame,
    Steps,
)

_LEAST_PART = 0.15  # of a phase or a hook, for a line to be named as its cause
_MOST_NAMED = 2
_MANY_EVENTS = 50_000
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


def with_lines(
    finding: Finding, lines: Iterable[Line], of: str = "that", more: str = ""
) -> Finding:
    """Adds the slowest of the lines that make up a finding's cost to its evidence, and `more`."""
    ordered = sorted(lines, key=lambda line: -line.ms)
    total_ms = sum(line.ms for line in ordered)
    top = [line for line in ordered[:_MOST_NAMED] if line.ms >= _LEAST_PART * total_ms]
    if not total_ms:
        return replace(finding, evidence=finding.evidence + more)
    parts = ", and ".join(f"{share(line.ms / total_ms)} is at {described(line)}" for line in top)
    if sum(line.ms for line in top) < total_ms / 2:  # no line stands out, but a function may
        functions = _by_function(ordered, "ms")
        slowest = max(functions, key=functions.__getitem__)
        ordered = [line for line in ordered if _function(line) == slowest]
        part = share(functions[slowest] / total_ms)
        parts = f"{part} is in {slowest[1]}, mostly at {described(ordered[0])}"
    evidence = f"{finding.evidence} Of {of}, {parts}.{more}"
    return replace(finding, evidence=evidence, where=where(ordered[0]))


def with_added_line(finding: Finding, record: Record, cost_ms: float) -> Finding:
    """Adds the line that takes most beyond its usual time, if that is much of `cost_ms` a step."""
    in_steps = (line for line in record.lines if line.phase in PHASES)
    line = max(in_steps, key=lambda line: line.added_ms, default=None)
    if line is None or line.added_ms < 0.3 * cost_ms:
        return finding
    evidence = f"{finding.evidence} The time goes to {described(line)}."
    return replace(finding, evidence=evidence, where=where(line))


def with_caller(finding: Finding | None, record: Record) -> Finding | None:
    """For a sampled line in a library, adds the user's own line that led there."""
    if not (finding and finding.where and is_installed(finding.where)):
        return finding
    for stack in record.stacks:  # the slowest first
        places = [frame.where for frame in stack.frames]
        outer = stack.frames[: places.index(finding.where)] if finding.where in places else []
        for frame in [each for each in outer if each.where and not is_installed(each.where)][-1:]:
            return replace(
                finding, evidence=f"{finding.evidence} It is called from {called_at(frame)}."
            )
    return finding


def called_at(frame: StackFrame) -> str:
    source = f" (`{frame.source}`)" if frame.source else ""
    return f"{PurePath(frame.where or '').name} in {frame.name}{source}"


def at_longest_wait(finding: Finding | None, record: Record) -> Finding | None:
    line = next((line for line in record.lines if line.activity == SYNC), None)
    if finding is None or line is None:
        return finding
    evidence = f"{finding.evidence} The longest wait is at {described(line)}."
    return replace(finding, evidence=evidence, where=where(line))


def slow_line(record: Record, steps: Steps, step: TracedStep | None) -> Finding | None:
    """By self time, which leaves out the model's operators, and includes `self.log` and metrics."""
    activities = (PYTHON, LOGS, COMMUNICATES, *[SYNC] * (record.setup.clock != "device"))
    own = (line for line in record.lines if line.phase in _STEPS_OWN and not line.hook)
    group = slowest_group([line for line in own if line.activity in activities], steps.total_ms)
    if not group:
        return None
    line, cost_ms = group[0], sum(each.own_ms for each in group)
    cost_ms = min(cost_ms, _most_saved_ms(record, steps, group))
    gain_ms: float | None = cost_ms if record.setup.clock != "device" else None
    if step and step.on_device and (site := step.graph.sites.get(where(line))):
        replayed = (keys.line(where(line)), keys.function(where(line), site))
        gain_ms = max(step.price(key, cost_ms) for key in replayed[: 1 + (len(group) > 1)])
    if not matters(cost_ms if gain_ms is None else gain_ms, steps.total_ms):
        return None
    evidence = f"{named(group)} takes {share(cost_ms / steps.total_ms)} of a step ({ms(cost_ms)})"
    evidence += f", in {line.called}." if line.called else ", in its own Python code."
    return Finding("slow_line", evidence, advice_for(line), cost_ms, where(line), FAULT, gain_ms)


def sampled_operators(record: Record, steps: Steps) -> Finding | None:
    """Without a step graph that has lines: the function whose own operators take the longest.

    Samples cannot give it its backward pass, which would about triple its time.
    """
    lines = [
        replace(line, own_ms=line.ms)
        for line in record.lines
        if line.phase in ("forward", "other") and line.activity == OPERATORS and not line.hook
        if not re.search("forward|backward|step|call", line.called or "")
    ]
    if not (group := slowest_group(lines, 1.5 * steps.total_ms)):
        return None
    cost_ms, many = sum(line.ms for line in group), record.untraced_events
    evidence = f"{named(group)} takes {share(cost_ms / steps.total_ms)} of a step ({ms(cost_ms)})"
    if many and many >= _MANY_EVENTS:
        evidence += (
            f" to call operators, and a step has too many of those to trace: {many:,} events."
        )
        return Finding(
            "operator_loop", evidence, VECTORISE, min(3 * cost_ms, steps.total_ms), where(group[0])
        )
    if record.setup.clock == "device" or record.setup.compiled:  # the host only waits there
        return None
    evidence += " in its operators, without their backward pass."
    return Finding("slow_operator", evidence, LESS_WORK, cost_ms, where(group[0]), TIP)


def slowest_group(lines: list[Line], of_ms: float) -> list[Line]:
    """The slowest first: one line, the lines that call one thing, or those of one function."""
    ordered, found = sorted(lines, key=lambda line: -line.own_ms), list[tuple[float, list[Line]]]()
    ways: tuple[tuple[Callable[[Line], object], float], ...] = (
        (where, LEAST_SHARE),
        (lambda line: line.called or where(line), 1.5 * LEAST_SHARE),
        (_function, 2 * LEAST_SHARE),
    )
    for key, least_share in ways:
        groups: defaultdict[object, list[Line]] = defaultdict(list)
        for line in ordered:
            groups[key(line)].append(line)
        sums = ((sum(line.own_ms for line in group), group) for group in groups.values())
        cost_ms, group = max(sums, key=lambda pair: pair[0], default=(0.0, []))
        found += [(cost_ms, group)] * matters(cost_ms, of_ms, least_share)
    most_ms = max((cost_ms for cost_ms, _ in found), default=0.0)
    return next((group for cost_ms, group in found if cost_ms >= 0.8 * most_ms), [])


def named(group: list[Line]) -> str:
    others = len({where(line) for line in group}) - 1
    if others and len(set(map(_function, group))) == 1:
        return f"{group[0].function}, mostly at {described(group[0])},"
    return described(group[0]) + f", with {plural(others, 'other line')}," * bool(others)


def _most_saved_ms(record: Record, steps: Steps, group: list[Line]) -> float:
    """Sampled steps may be slower than clean ones, and a busy device hides the host's time."""
    phases = steps.host_phases_ms or steps.phases_ms
    most_ms = sum(phases.get(phase, 0.0) for phase in {line.phase for line in group})
    trace = main_trace(record)
    if trace is not None and "device_busy_us" in trace.figures:
        most_ms = min(
            most_ms, TracedSteps(trace, record.setup, steps).idle_ms("host_bound_idle_us")
        )
    pauses_ms = record.garbage.ms - record.garbage.called_ms if record.garbage else 0.0
    return most_ms - pauses_ms


def advice_for(line: Line) -> str:
    if line.activity == COMMUNICATES:
        return "Call that collective less often, such as once per epoch, or on one packed tensor."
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
