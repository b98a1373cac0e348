"""What `fitprof watch` and `fitprof capture` print."""

from fitprof.analysis.findings import Finding
from fitprof.analysis.findings.line_rules import described
from fitprof.analysis.units import ms, plural, seconds
from fitprof.record.live import RankState
from fitprof.record.parts import PHASES, Record
from fitprof.render import compute, terminal, verdict, views
from fitprof.render import status as statuses
from fitprof.render.status import Status
from fitprof.render.terminal import blocks, wrapped
from fitprof.render.views import Table

_STATES = {
    statuses.RUNNING: "is running",
    statuses.HANGS: "hangs",
    statuses.DIED: "has died",
    statuses.SILENT: "is silent",
    statuses.UNKNOWN: "may be running or dead",
}
_CLEAN = "The steps of the last minute, which tracing has not slowed"
_QUIET_S, _MOST_RANKS, _MOST_FINDINGS = 5.0, 8, 3


def state(status: Status) -> str:
    """Whether the job runs, where it is, and how old that news is."""
    words = _STATES.get(status.status, f"has ended ({status.status})")
    text = f"The job {words}, at step {status.step:,}"
    if status.global_step is not None and abs(status.global_step - status.step) > 1:
        text += f" (global step {status.global_step:,})"
    if status.status in (statuses.RUNNING, statuses.HANGS) and (status.quiet_s or 0.0) >= _QUIET_S:
        text += f", and has been in {status.doing} for {seconds(status.quiet_s)}"
    text += f". This was {_age(status.age_s)} ago."
    return f"{text} {status.message}" if status.message else text


def _age(age_s: float) -> str:
    return f"{age_s:.1f} s" if age_s < 10 else seconds(age_s)


def _time_left(status: Status) -> str:
    if status.time_left_s is not None:
        steps = plural(status.steps_left or 0, "step")
        return f"Time left: about {seconds(status.time_left_s)}, for {steps}."
    if status.status != statuses.RUNNING:
        return ""
    why = (
        "the loop does not say how many steps it will run"
        if status.steps_left is None
        else "no step has been timed yet"
    )
    return f"Time left: unknown, since {why}."


def _period(status: Status) -> str:
    if status.steps_s is None:
        return "the whole run"
    return "the last minute" if status.steps_s >= 55 else f"the last {seconds(status.steps_s)}"


def lately(status: Status) -> str:
    """In one sentence, for `fitprof show`."""
    if status.steps_s is None:
        return ""
    return f"In {_period(status)}, a step took {ms(status.step_ms)}; verdict: {status.verdict}."


def _steps(status: Status) -> Table:
    now, usual = status.phases_ms, status.usual.phases_ms if status.usual else {}
    rows = [["step", ms(status.step_ms), ms(status.usual.step_ms if status.usual else None)]]
    rows += [[f"  {p}", ms(now.get(p)), ms(usual.get(p))] for p in PHASES if p in now or p in usual]
    rows.append(["verdict", status.verdict, status.usual.verdict if status.usual else "unknown"])
    return Table("Per step", ["", _period(status), "usual"], rows if status.step_ms else [])


def _ranks(status: Status) -> Table:
    shown = status.ranks[:_MOST_RANKS]
    rows = [
        [
            str(each.rank),
            each.doing,
            f"{each.step:,}",
            *map(ms, (each.step_ms, each.loader_ms, each.waits_ms)),
            _age(status.age_s + each.age_s),
        ]
        for each in sorted(shown, key=lambda each: each.rank)
    ]
    title = (
        "Ranks"
        if len(shown) == status.world_size
        else f"{len(shown)} of {status.world_size:,} ranks, those that wait least"
    )
    return Table(title, ["rank", "is in", "at step", "step", "loader", "waits", "age"], rows, 2)


def fitted_view(status: Status, height: int) -> str:
    """For a screen of that many lines, from which the job's state must not scroll away."""
    for most in range(_MOST_FINDINGS, 0, -1):
        if len(lines := view(status, most).splitlines()) <= height:
            return "\n".join(lines)
    return "\n".join([*lines[: max(0, height - 1)], "... --once prints all of it."])


def view(status: Status, most_findings: int = _MOST_FINDINGS) -> str:
    found = status.findings[:most_findings]
    shown = " ".join(each.evidence for each in found)
    others = [wrapped(f"- {text}", "  ") for text in status.changes if text not in shown]
    return blocks(
        [
            wrapped(f"fitprof watch: {status.name}"),
            *(wrapped(t, hanging="") for t in (state(status), _time_left(status)) if t),
        ],
        [wrapped(f"Verdict for {_period(status)}: {status.headline}"), *terminal.listed(found)],
        terminal.table(_steps(status)),
        terminal.table(_ranks(status)),
        ["Changes", *others] if others else "",
        wrapped(f"Job: {status.job}") if status.job else "",
    )


def capture(
    title: str, record: Record, found: list[Finding], others: list[RankState], more: list[str]
) -> str:
    """`record` is that of the last minute, and `more` has the blocks that follow its tables."""
    least_ms = 0.03 * record.steps.total_ms if record.steps else 0.0
    rows = [
        [str(each.rank), described(line), line.phase, ms(line.ms)]
        for each in others[:_MOST_RANKS]
        for line in each.lines
        if line.ms >= least_ms
    ]
    return blocks(
        [
            wrapped(f"fitprof capture: {title}"),
            wrapped(f"Verdict: {verdict.headline(record, found)}"),
            *terminal.listed(found),
        ],
        terminal.table(views.phases(record.steps)._replace(title=_CLEAN)) if record.steps else "",
        terminal.table(views.lines(record.lines, 6, least_ms)),
        terminal.table(
            Table("The other ranks' slowest lines", ["rank", "line", "phase", "time"], rows, 3)
        ),
        terminal.table(compute.by_line(record, 6)),
        *more,
    )
