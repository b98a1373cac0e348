"""`fitprof compare`."""

import math
import os
from pathlib import Path

from fitprof.analysis.compare import Side, compare
from fitprof.cli.output import print_json
from fitprof.record.storage import InputError, write_atomically
from fitprof.render import links, pages, terminal
from fitprof.tracking import lookup


def run(
    sources: list[str],
    *,
    experiment: str | None,
    fail_over: str | None,
    html: str | None,
    as_json: bool,
    tracking_uri: str | None,
) -> int:
    limit = None if fail_over is None else _fraction(fail_over)
    if experiment:
        sources += lookup.experiment_runs(experiment, tracking_uri)
    if len(sources) < 2:
        raise InputError(f"a comparison needs two profiled runs, and there are {len(sources)}")
    baseline, *others = sides = [_side(source, tracking_uri) for source in sources]
    comparisons = [compare(baseline, side) for side in others]
    runs = [record.tracking for side in sides for record in side]
    link = links.compare_link(runs)
    regressed = limit is not None and any(each.regressed(limit) for each in comparisons)
    if html and html != "-":
        page = pages.comparison(comparisons, link).encode(errors="replace")
        write_atomically(Path(html).expanduser(), page)
    if as_json:
        print_json({"comparisons": comparisons, "regression": regressed, "mlflow_link": link})
    elif html == "-":
        terminal.emit(pages.comparison(comparisons, link))
    else:
        blocks = list(map(terminal.comparison, comparisons))
        if link and runs[0]:
            command = links.ui_command(runs[0].uri)
            blocks.append(
                f"In MLflow: {link}" + (f"\n  serve it with: {command}" if command else "")
            )
        if limit is not None:
            blocks.append(f"{'A' if regressed else 'No'} clear regression past {100 * limit:g}%.")
        terminal.emit("\n\n".join(blocks))
    return int(regressed)


def _side(source: str, tracking_uri: str | None) -> Side:
    """A sweep's folders have commas in their names, so the longest existing path wins."""
    parts, runs = source.split(","), []
    while parts:
        ends = range(len(parts), 0, -1)
        end = next((n for n in ends if os.path.exists(os.path.expanduser(",".join(parts[:n])))), 1)
        runs.append(lookup.load(",".join(parts[:end]), tracking_uri))
        parts = parts[end:]
    return list(runs)


def _fraction(text: str) -> float:
    """A bare number could be either a percentage or a fraction."""
    try:
        value = float(text.removesuffix("%")) / 100
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf or (value and not text.endswith("%")):
        raise InputError(f"--fail-over {text} is not allowed: give a percentage, such as 5%")
    return value
