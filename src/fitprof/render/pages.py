"""HTML: the report, the comparison page, and fragments for notebooks."""

import re
from collections.abc import Mapping
from datetime import datetime, timezone
from functools import cache
from posixpath import normpath
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from fitprof.analysis import blocks, roofline, run_time, units
from fitprof.analysis.findings import Finding, findings, job_findings, trace_findings, verdict
from fitprof.analysis.findings.changes import sentences
from fitprof.analysis.metrics import main_trace
from fitprof.analysis.params import params
from fitprof.analysis.ranking import ComparisonResult
from fitprof.record.job import Job
from fitprof.record.memory import MemoryUse
from fitprof.record.notes import NoteKind
from fitprof.record.parts import Limits, Record, StepCost, Trace
from fitprof.record.plan import PlanTable
from fitprof.record.tuning import Tuning
from fitprof.render import (
    charts,
    compute,
    frames,
    jobs,
    lanes,
    links,
    memory,
    plans,
    restarts,
    views,
)
from fitprof.render import comparison as comparisons
from fitprof.render import traces as trace_views
from fitprof.render import tuning as tunings
from fitprof.render import verdict as verdicts
from fitprof.render.tree import walk
from fitprof.render.views import Table

# These keep the report small. The profile and the CSV tables hold everything.
_MAX_MODULES = 1000
_MAX_SECTIONS = 200
_MAX_TRACES = 8


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fitprof.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(views=views, charts=charts, units=units, frames=frames)
    environment.globals.update(
        compute=compute, lane_charts=lanes, roofline=roofline, run_time=run_time
    )
    environment.globals.update(verdicts=verdicts, trace_views=trace_views, comparisons=comparisons)
    environment.globals.update(jobs=jobs, memory_views=memory, restarts=restarts)
    environment.filters["prose"] = _prose
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def _prose(text: str) -> Markup:
    """Text whose code stands between backticks."""
    parts = re.split("`([^`]+)`", text)
    return Markup().join(
        Markup("<code>{}</code>").format(t) if n % 2 else t for n, t in enumerate(parts)
    )


def report(
    record: Record, stages: Mapping[str, str] | None = None, folder: str | None = "."
) -> str:
    """`folder` leads from the page to the run's files, and `stages` from there to other stages'.

    Without a folder, links lead into MLflow.
    """

    def href(file: str) -> str | None:
        return in_mlflow(file) if folder is None else f"{folder}/{quote(file, errors='replace')}"

    def in_mlflow(file: str | None = None) -> str | None:
        link = links.run_link(record.tracking, file)
        head, _, rest = (link or "").partition("/artifacts/")
        return f"{head}/artifacts/{normpath(rest)}" if rest else link

    def why(kind: NoteKind, otherwise: str) -> str:
        notes = zip(record.note_kinds, record.notes)
        return " ".join(text for own, text in notes if own == kind) or otherwise

    modules = blocks.folded(record.modules)
    weights = {name: roofline.module_ms(row) for name, row in modules.items()}
    main = main_trace(record)
    traces = sorted(record.traces, key=lambda t: (t is not main, t.reason == "schedule", t.rank))
    started = datetime.fromtimestamp(min(max(record.started_at, 0), 1e10), timezone.utc)
    return (
        _templates()
        .get_template("report.html")
        .render(
            record=record,
            found=findings(record),
            started=f"{started:%Y-%m-%d %H:%M} UTC",
            why=why,
            changes=sentences(record.stretches, record.setup.world_size),
            stages=stages or {},
            in_mlflow=in_mlflow,
            href=href,
            verdict=verdict(record),
            modules=modules,
            tree=walk(weights, _MAX_MODULES),
            sections=views.sections(record.sections, _MAX_SECTIONS),
            traces=traces[:_MAX_TRACES],
            machine=_params(record, "profile.", "Run and machine"),
            settings=_params(record, "profiler.", "fitprof's settings"),
        )
    )


def _params(record: Record, prefix: str, title: str) -> Table:
    rows = [[k.removeprefix(prefix), v] for k, v in params(record).items() if k.startswith(prefix)]
    return Table(title, ["name", "value"], rows, text_columns=2)


def trace_report(traces: list[tuple[Trace, Limits | None]], job: Job | None) -> str:
    """For traces of which nothing else is known."""
    judged = [(trace, limits, trace_findings(trace)) for trace, limits in traces]
    found = job_findings(job, [trace for trace, _ in traces]) if job else []
    return (
        _templates().get_template("trace.html").render(traces=judged, job=job, job_findings=found)
    )


def memory_use(use: MemoryUse, found: list[Finding], name: str) -> str:
    return _templates().get_template("memory.html").render(use=use, found=found, name=name)


def comparison(result: ComparisonResult) -> str:
    return _templates().get_template("comparison.html").render(result=result)


def comparison_fragment(result: ComparisonResult) -> str:
    return _templates().get_template("comparison_fragment.html").render(result=result)


def fragment(tables: list[Table], notes: list[str], lead: list[str] | None = None) -> str:
    template = _templates().get_template("fragment.html")
    return template.render(lead=lead or [], tables=tables, code=[], notes=notes)


def estimate_fragment(cost: StepCost) -> str:
    return fragment([views.estimate(cost), *views.costs(cost, limit=25)], cost.notes)


def plan(content: PlanTable) -> str:
    return _templates().get_template("plan.html").render(plan=content, words=plans)


def tuning(content: Tuning) -> str:
    return _templates().get_template("tuning.html").render(tuning=content, words=tunings)


def plan_fragment(content: PlanTable) -> str:
    lead = [*filter(None, (say(content) for say in (plans.recommendation, plans.why, plans.job)))]
    setups = plans.setups(content)[: bool(content.recommended)]
    template = _templates().get_template("fragment.html")
    return template.render(
        lead=lead, tables=plans.tables(content), code=setups, notes=content.notes
    )


def profile_fragment(record: Record) -> str:
    tables = [
        views.lines(record.lines, limit=10),
        views.modules(record.modules, limit=25, least_share=0.01),
        views.sections(record.sections, limit=25),
    ]
    template = _templates().get_template("profile_fragment.html")
    return template.render(
        record=record, found=findings(record), verdict=verdict(record), tables=tables
    )
