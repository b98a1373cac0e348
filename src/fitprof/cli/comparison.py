"""`fitprof compare`."""

import os
from pathlib import Path

from msgspec.structs import asdict

from fitprof.analysis import gate
from fitprof.analysis.differences import Side
from fitprof.cli.output import print_json
from fitprof.record.storage import write_atomically
from fitprof.render import links, pages, terminal
from fitprof.tracking import lookup
from fitprof.tracking.comparing import baseline_first, compare_sides, run_or_trace


def run(
    sources: list[str],
    *,
    experiment: str | None,
    fail_over: str | None,
    limit: tuple[str, ...],
    metric: tuple[str, ...],
    html: str | None,
    markdown: str | None,
    as_json: bool,
    tracking_uri: str | None,
) -> int:
    limits = [] if fail_over is None else [gate.parse_fail_over(fail_over)]
    limits += map(gate.parse_limit, limit)
    found = lookup.experiment_runs(experiment, tracking_uri) if experiment else []
    sides = [_side(source, tracking_uri) for source in sources + found]
    sides = sides if sources else baseline_first(sides)
    result = compare_sides(sides, metric, limits, tracking_uri)
    if experiment and not limits:  # a listing does not fail for an old crash
        result.regression = False
    printed = None
    for target, render in ((html, pages.comparison), (markdown, type(result).to_markdown)):
        if target == "-":
            printed = render(result)
        elif target:
            write_atomically(Path(target).expanduser(), render(result).encode(errors="replace"))
    if as_json:
        print_json({"headline": result.headline} | asdict(result))
    else:
        run = sides[0][0].tracking
        command = links.ui_command(run.uri) if run else None
        terminal.emit(printed or terminal.comparison(result, command))
    return int(result.regression)


def _side(source: str, tracking_uri: str | None) -> Side:
    """A sweep's folders have commas in their names, so the longest existing path wins."""
    parts, runs = source.split(","), []
    while parts:
        ends = range(len(parts), 0, -1)
        end = next((n for n in ends if os.path.exists(os.path.expanduser(",".join(parts[:n])))), 1)
        runs.append(run_or_trace(",".join(parts[:end]), tracking_uri))
        parts = parts[end:]
    return list(runs)
