"""`fitprof trace`."""

import sys
from pathlib import Path

from msgspec.structs import asdict

from fitprof.analysis import roofline
from fitprof.analysis.findings import trace_findings
from fitprof.cli.output import print_json, progress_bar
from fitprof.collect.traces.trace_file import analyse_with_work
from fitprof.estimator.devices import limits
from fitprof.record.parts import Limits, Trace
from fitprof.record.storage import PROFILE_FILE, InputError
from fitprof.render import frames
from fitprof.render import traces as trace_views

_LARGE_BYTES = 8 << 20
# A trace with this many times this machine's FLOP/s is from another CPU, or from an accelerator.
_ANOTHER_CPU, _NO_CPU = 2, 100


def run(path: Path, sort_by: str | None, rows: int, as_json: bool) -> None:
    traces = _read_all(path)
    if not as_json:
        from fitprof.render import terminal

        terminal.emit(
            "\n\n".join(terminal.trace(trace, sort_by, rows, _limits(trace)) for trace in traces)
        )
        return
    described = [
        {
            "file": trace.file,
            "rank": trace.rank,
            **trace.figures,
            "findings": trace_findings(trace),
            "top_operators": frames.top_operators(trace, sort_by, rows),
            "top_kernels": trace.top_kernels,
            "rates": _rates(trace, rows),
            "notes": trace_views.notes(trace),
        }
        for trace in traces
    ]
    print_json(described if path.is_dir() else described[0])


def page(path: Path) -> str:
    from fitprof.render import pages

    return pages.trace_report([(trace, _limits(trace)) for trace in _read_all(path)])


def holds_traces(path: Path) -> bool:
    """By its first bytes or its files' names, and only if it is no run."""
    if path.is_dir():
        is_run = (path / PROFILE_FILE).exists() or any(path.glob(f"*/{PROFILE_FILE}"))
        return not is_run and any(path.glob("**/*.trace.json*"))
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(1 << 18).lstrip()
    return head.startswith((b"\x1f\x8b", b"[")) or b'"traceEvents"' in head


def _read_all(path: Path) -> list[Trace]:
    return [_read(file) for file in (_files(path) if path.is_dir() else [path])]


def _limits(trace: Trace) -> Limits | None:
    """A trace names its GPU, and not its CPU. Nor does it tell which work ran in TF32."""
    if not trace.rates:
        return None
    if not trace.figures["kernels"]:
        return limits.of_this_cpu() if _beyond_this_cpu(trace) < _ANOTHER_CPU else None
    return limits.of_gpu(trace.device, lambda _: trace.figures.get("tensor_core_share", 0) > 0.1)


def _beyond_this_cpu(trace: Trace) -> float:
    fastest = max(rate.flops / rate.us * 1e6 if rate.us else 0.0 for rate in trace.rates)
    return fastest / max(limits.of_this_cpu().flops_per_s.values())


def _rates(trace: Trace, rows: int) -> list[dict[str, object]]:
    known = _limits(trace)
    achieved = ((rate, roofline.of_operator(rate, known)) for rate in trace.rates[:rows])
    return [asdict(rate) | found._asdict() for rate, found in achieved if found]


def _files(folder: Path) -> list[Path]:
    """Those under a trace's usual name, at any depth; failing that, the JSON in the folder."""
    for patterns in (("**/*.trace.json", "**/*.trace.json.gz"), ("*.json", "*.gz")):
        found = [file for pattern in patterns for file in folder.glob(pattern)]
        if files := [f for f in found if f.name != PROFILE_FILE and not f.name.startswith(".")]:
            return sorted(files)
    raise InputError(f"{folder} holds no traces")


def _read(file: Path) -> Trace:
    total = file.stat().st_size if file.is_file() else 0
    # A log gets a bar too, but only for a wait long enough to wonder about.
    large = total > _LARGE_BYTES * (1 if sys.stderr.isatty() or file.suffix == ".gz" else 8)
    with progress_bar("reading", large) as update:
        trace = analyse_with_work(file, lambda done: update(done, total), by_step=False)
    if trace.rates and not trace.figures["kernels"] and _beyond_this_cpu(trace) > _NO_CPU:
        trace.rates = []  # a device did the work, and the operators only launched it
    return trace
