"""Results as plain text. It has no colours, so that it reads the same in a job's log."""

import shutil
import sys
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping
from typing import TextIO

from fitprof.analysis import roofline
from fitprof.analysis.findings import Finding, changes, findings, trace_findings
from fitprof.analysis.findings.tunable import tune_command
from fitprof.analysis.ranking import ComparisonResult
from fitprof.analysis.units import ms, plural, seconds, size
from fitprof.record.job import Job
from fitprof.record.memory import MemoryUse
from fitprof.record.parts import Benchmark, Limits, PredictedStep, Record, StepCost, Trace, Tracking
from fitprof.record.plan import PlanTable
from fitprof.record.tuning import Tuning
from fitprof.render import comparison as comparisons
from fitprof.render import (
    compute,
    frames,
    grid,
    jobs,
    links,
    memory,
    plans,
    restarts,
    traces,
    verdict,
    views,
)
from fitprof.render import tuning as tunings
from fitprof.render.views import Table

NO_BREAK = "\N{NO-BREAK SPACE}"
_CONTROLS = ("C", "Zl", "Zp")  # Unicode's categories, with its line and paragraph separators
_BAR, _MAX_BATCH = 12, 64  # characters
_MAX_UNCOUNTED = 2  # operators that the estimate's line names
_MOST_CHANGES = 10
_ENDS = ((-1, min), (1, max))


def emit(text: str, stream: TextIO | None = None) -> None:
    """Prints in whatever encoding the stream has."""
    stream = stream or sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        text.encode(encoding)
    except UnicodeError:
        text = text.replace("µ", "u").encode(encoding, "replace").decode(encoding)
    print(text, file=stream, flush=True)


def inert(text: str) -> str:
    """Control characters in a user's name would drive the terminal."""
    if text.isprintable():
        return text
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c).startswith(_CONTROLS) else c for c in text
    )


def _width() -> int:
    return max(60, shutil.get_terminal_size((120, 24)).columns)


def wrapped(text: str, indent: str = "", hanging: str = "  ") -> str:
    return textwrap.fill(
        inert(text),
        min(_width(), 100),
        initial_indent=indent,
        subsequent_indent=indent + hanging,
        break_long_words=False,
        break_on_hyphens=False,
    ).replace(NO_BREAK, " ")


def blocks(*parts: str | Iterable[str]) -> str:
    texts = (block if isinstance(block, str) else "\n".join(block) for block in parts)
    return "\n\n".join(filter(None, texts))


def table(content: Table, whole_rows: bool = False) -> str:
    """A table as text. With `whole_rows`, it is never split to fit the terminal's width."""
    if not content.rows:
        return ""
    cells = [list(map(inert, row)) for row in (content.headers, *content.rows)]
    lines = grid.lines(cells, content.text_columns, sys.maxsize if whole_rows else _width() - 2)
    return "\n".join([wrapped(content.title), *(f"  {line}".rstrip() for line in lines)])


def listed(found: list[Finding], record: Record | None = None) -> Iterable[str]:
    for number, finding in enumerate(found, 1):
        title = verdict.title(finding)
        yield f"  {number}. {title[0].upper()}{title[1:]}"
        if saving := verdict.saving(finding, record):
            yield f"     {saving}"
        yield wrapped(finding.evidence, indent="     ", hanging="")
        yield wrapped(finding.advice, indent="     ", hanging="")
        if finding.where:
            yield f"     {inert(finding.where)}"


def _pairs(figures: Mapping[str, str]) -> str:
    """No line breaks within a pair."""
    return ", ".join(f"{label} {value}".replace(" ", NO_BREAK) for label, value in figures.items())


def notes(texts: list[str]) -> str:
    return "\n".join(["Notes", *(wrapped(f"- {text}", "  ") for text in texts)]) if texts else ""


def _offer(record: Record, found: list[Finding]) -> str:
    command = tune_command(record, found, None)
    return f"To try the fixes and measure their speed-up:\n  {command}" if command else ""


def summary(record: Record, state: str | None = None) -> str:
    """Everything about a run, as `fitprof show` prints it. `state` is for one that goes on."""
    found, setup, totals = findings(record), record.setup, record.totals
    ending = "" if record.status == "finished" else f", {record.status}"
    run = (
        f"{record.stage} of {setup.model} on {setup.device}: "
        f"{plural(totals.steps, 'step')} in {seconds(totals.wall_s)}{ending}"
    )
    figures = [wrapped(run)]
    hang = [
        wrapped(text, "  ", "")
        for text in (state or record.hang or verdict.ending(record),)
        if text
    ]
    if shown := views.key_figures(record):
        figures.append(wrapped(_pairs(shown)))
    split = views.run_split(record)
    whole = [wrapped(f"The run's {seconds(totals.wall_s)}: {_pairs(split)}", "  ")] * bool(split)
    if record.estimate:
        source = "counted in a trace" if record.estimate.route == "trace" else "estimated"
        figures.append(wrapped(f"{source}: {views.estimate_line(record.estimate)}"))
    return blocks(
        [wrapped(f"fitprof verdict: {verdict.headline(record, found)}"), *hang, *whole],
        listed(found, record),
        _offer(record, found),
        figures,
        _changes(record),
        _job(record),
        table(views.phases(record.steps)) if record.steps else "",
        table(memory.holders(use, 8)) if (use := record.memory.use) and use.shortage else "",
        table(views.between_steps(record)),
        table(views.lines(record.lines, 6, 0.03 * record.steps.total_ms if record.steps else 0)),
        table(compute.by_line(record, 6)),
        table(views.ranks(record.ranks, limit=16)),
        *(job_tables(record.traced_job) if record.traced_job else ()),
        table(views.modules(record.modules, limit=12, least_share=0.03)),
        table(compute.layer_types(record, 5)),
        table(views.sections(record.sections, limit=15)),
        table(views.benchmark(record.benchmark)) if record.benchmark else "",
        [inert(f"trace {traces.title(trace)}") for trace in record.traces[:20]],
        notes(record.notes),
    )


def _changes(record: Record) -> list[str]:
    told = changes.sentences(record.stretches, record.setup.world_size)[-_MOST_CHANGES:]
    return ["Changes", *(wrapped(f"- {text}", "  ") for text in told)] if told else []


def _job(record: Record) -> list[str]:
    if (job := restarts.summary(record)) is None:
        return []
    return [wrapped(f"The job: {job}. {restarts.advice(record)}"), table(restarts.table(record))]


def location(run: Tracking, page: str = "report.html") -> str:
    link = links.run_link(run, page)
    lines = [f"MLflow run {run.run_id}{f': {link}' if link else ''}"]
    if command := links.ui_command(run.uri):
        lines.append(f"  serve it with: {command}")
    return "\n".join(map(inert, lines))


def estimate_line(cost: StepCost, predicted: PredictedStep | None = None) -> str:
    time = ""
    if predicted:
        time = f"; predicted step {ms(predicted.step_ms)} ± {predicted.expected_error:.0%}"
    route = "" if cost.route == "shapes" else f" (from a {cost.route})"
    named, more = cost.uncounted[:_MAX_UNCOUNTED], len(cost.uncounted[_MAX_UNCOUNTED:])
    uncounted = f"; not counted: {', '.join(named)}" if named else ""
    uncounted += f" and {more} more" if more else ""
    batch = textwrap.shorten(cost.batch_in_words, _MAX_BATCH, placeholder=" ...")
    lead = f"fitprof estimate for {batch}{route}"
    return wrapped(f"{lead}: {views.estimate_line(cost)}{time}{uncounted}")


def no_estimate(obstacle: str | None, traced: bool) -> str:
    later = " FLOPs will be counted from a trace of real steps." if traced else ""
    return wrapped(f"fitprof has no estimate before the first step: {obstacle}.{later}")


def estimate(cost: StepCost) -> str:
    return blocks(
        table(views.estimate(cost)), *map(table, views.costs(cost, limit=25)), notes(cost.notes)
    )


def plan(content: PlanTable) -> str:
    lead = wrapped(f"fitprof plan: {plans.recommendation(content)}")
    setup = [
        [wrapped(title), "", *map(inert, code.split("\n"))]  # not indented, to be pasted
        for title, code in plans.setups(content)[: bool(content.recommended)]
    ]
    return blocks(
        lead,
        wrapped(f"{plans.why(content)} {plans.job(content)}".strip(), hanging=""),
        *map(table, plans.tables(content)),
        *setup,
        notes(content.notes),
    )


def tuning(content: Tuning) -> str:
    command = [inert(f"  Run: {content.tuned_command}")] * bool(content.tuned_command)
    steps = command + [wrapped(step, "  ") for step in tunings.steps_to_take(content)]
    return blocks(
        [wrapped(f"fitprof tune: {tunings.headline(content)}")],
        wrapped(f"{tunings.basis(content)} {tunings.spent(content)}".strip(), hanging=""),
        ["To get it" if content.changes else "To try it", *steps] if steps else "",
        [wrapped(f"Warning: {warning}") for warning in content.warnings],
        table(tunings.parts(content)),
        table(tunings.losers(content)),
        notes(tunings.notes(content)),
    )


def benchmark(result: Benchmark) -> str:
    return blocks(table(views.benchmark(result)), notes(result.notes))


def trace(content: Trace, sort_by: str | None, rows: int, limits: Limits | None) -> str:
    found = trace_findings(content)
    peak = roofline.peak_for(content.rates[0].kind, limits) if content.rates else None
    return blocks(
        [
            inert(traces.title(content)),
            f"verdict: {verdict.of_trace(found, content)}",
            *listed(found),
        ],
        table(traces.figures(content)),
        table(traces.operators(frames.top_operators(content, sort_by, rows))),
        table(compute.operators(content, limits, rows)),
        wrapped(compute.limits_line(limits, peak, "this machine's CPU")) if content.rates else "",
        table(traces.kernels(content)),
        table(jobs.collectives(content.collectives, content.steps)),
        notes(traces.notes(content)),
    )


def memory_use(use: MemoryUse, found: list[Finding]) -> str:
    kinds = _pairs({kind: size(count) for kind, count in memory.parts(use).items()})
    return blocks(
        [wrapped(f"{memory.headline(use)}."), *listed(found)],
        wrapped(f"{memory.title(use)}: {kinds}"),
        table(memory.holders(use, 15)),
        memory.chart(use),
        notes(use.notes),
    )


def job_tables(content: Job) -> list[str]:
    return [
        wrapped(jobs.replay(content), hanging=""),
        table(jobs.collectives(content.collectives, content.steps)),
        table(jobs.ranks(content, limit=16)),
    ]


def job(content: Job, found: list[Finding]) -> str:
    head = [f"The job: {jobs.title(content)}", f"verdict: {verdict.of_job(found, content)}"]
    return blocks([*head, *listed(found)], *job_tables(content), notes(content.notes))


def _with_bars(chart: comparisons.BarTable, signed: bool) -> Table:
    """Bars of `-` and `+` on either side of a rule, or of `#`."""

    def bar(length: float) -> str:
        marks = round(_BAR * abs(length))
        if not signed:
            return ("#" * marks).ljust(_BAR)
        return f"{'-' * marks * (length < 0):>{left}}|{'+' * marks * (length > 0):<{right}}"

    left, right = (round(_BAR * max(0.0, sign * end(chart.bars))) for sign, end in _ENDS)
    rows = [[*row, bar(length)] for row, length in zip(chart.table.rows, chart.bars)]
    return chart.table._replace(headers=[*chart.table.headers, ""], rows=rows)


def _narrowed(ranking: Table) -> Table:
    """A narrow terminal loses the columns that matter least, which the page still has."""
    for header in comparisons.OPTIONAL_COLUMNS:
        if header in ranking.headers and "\n\n" in table(ranking):
            n = ranking.headers.index(header)
            headers, *rows = (row[:n] + row[n + 1 :] for row in (ranking.headers, *ranking.rows))
            ranking = ranking._replace(headers=headers, rows=rows)
    return ranking


def comparison(result: ComparisonResult, ui_command: str | None = None) -> str:
    if comparisons.is_ranking(result):
        tables = [_narrowed(_with_bars(comparisons.ranking(result), signed=False))]
    else:
        charts = comparisons.changes(result.comparisons[0])
        tables = [_with_bars(chart, signed=True) for chart in charts]
        tables = [comparisons.settings(result), *tables, comparisons.figures(result)]
    link = [f"In MLflow: {result.mlflow_link}"] * bool(result.mlflow_link)
    link += [f"  serve it with: {ui_command}"] * bool(link and ui_command)
    return blocks(
        [inert(comparisons.headline(result)), wrapped(comparisons.basis(result))],
        [wrapped(f"WARNING: {alert}") for alert in comparisons.alerts(result)],
        [
            wrapped(text, "  " * bool(n), "")
            for n, text in enumerate(comparisons.slower_verdict(result))
        ],
        *map(table, tables),
        notes(comparisons.warnings(result)),
        map(inert, link),
        map(wrapped, comparisons.gate(result)),
    )
