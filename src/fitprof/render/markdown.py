"""Markdown: a run's description in MLflow, and a comparison for a pull request."""

import re

from fitprof.analysis.findings import findings
from fitprof.analysis.ranking import ComparisonResult
from fitprof.record.parts import Record
from fitprof.render import comparison as words
from fitprof.render import verdict
from fitprof.render.views import Table

VERDICT = "**fitprof verdict: "
_MOST_DESCRIPTION = 5000


def text(plain: str) -> str:
    """Words that stay words: no markup, no link, and no mention of a person."""
    return _escaped(" ".join(plain.split()))


def _escaped(plain: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]<>&!|~#$])", r"\\\1", plain)
    return escaped.replace("@", "@\N{ZERO WIDTH SPACE}")


def prose(sentences: str) -> str:
    """The same, for text whose code stands between backticks."""
    parts = re.split("`([^`]+)`", " ".join(sentences.split()))
    return "".join(f"`{part}`" if n % 2 else _escaped(part) for n, part in enumerate(parts))


def description(record: Record, folder: str) -> str:
    found = findings(record)
    lines = [f"{VERDICT}{text(verdict.headline(record, found))}**", ""]
    lines += [prose(record.hang), ""] if record.hang else []
    lines += [f"- {prose(finding.evidence)} **{prose(finding.advice)}**" for finding in found[:3]]
    lines += ["", f"The report is the artifact `{folder}/report.html`."]
    return "\n".join(lines)[:_MOST_DESCRIPTION]


def _table(content: Table) -> str:
    rule = [":--" if n < content.text_columns else "--:" for n in range(len(content.headers))]
    headers, *rows = ([text(cell) for cell in row] for row in (content.headers, *content.rows))
    grid = "\n".join(f"| {' | '.join(row)} |" for row in (headers, rule, *rows))
    return f"**{text(content.title)}**\n\n{grid}"


def comparison(result: ComparisonResult) -> str:
    if words.is_ranking(result):
        tables = [words.ranking(result).table]
    else:
        tables = [chart.table for chart in words.changes(result.comparisons[0])]
        tables = [words.settings(result), *tables, words.figures(result)]
    blocks = [
        f"### {text(words.headline(result))}",
        text(words.basis(result)),
        *(f"> **Warning:** {text(alert)}" for alert in words.alerts(result)),
        *(f"**{text(line)}**" for line in words.gate(result)),
        *map(prose, words.slower_verdict(result)),
        *(_table(table) for table in tables if table.rows),
        *map(text, words.warnings(result)),
    ]
    link = [f"[These runs in MLflow](<{result.mlflow_link}>)"] * bool(result.mlflow_link)
    return "\n\n".join(blocks + link) + "\n"
