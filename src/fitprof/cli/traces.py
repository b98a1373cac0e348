"""`fitprof trace`, and the page of a trace or a job."""

from pathlib import Path

from msgspec.structs import asdict

from fitprof.analysis import roofline
from fitprof.analysis.findings import job_findings, trace_findings
from fitprof.analysis.job.traced import traced_job
from fitprof.cli.output import print_json
from fitprof.cli.trace_files import read_all
from fitprof.estimator.devices import limits
from fitprof.record.job import Job
from fitprof.record.parts import Limits, Trace
from fitprof.record.storage import InputError
from fitprof.render import frames
from fitprof.render import traces as trace_views

_PAGE_BARS = 20_000
# A trace with this many times this machine's FLOP/s is from another CPU, or from an accelerator.
_ANOTHER_CPU, _NO_CPU = 2, 100


def run(path: Path, sort_by: str | None, rows: int, as_json: bool, only_job: bool) -> None:
    traces = read_all(path)
    job = _job(traces, least_ranks=1 if only_job else 2)
    if only_job and job is None:
        raise InputError(f"{path} holds no job: no trace has a collective, or names other ranks")
    singly = [] if only_job else list(map(_with_true_rates, traces))
    if not as_json:
        from fitprof.render import terminal

        parts = [terminal.job(job, job_findings(job, traces))] if job else []
        parts += [terminal.trace(trace, sort_by, rows, _limits(trace)) for trace in singly]
        terminal.emit("\n\n".join(parts))
    elif job and only_job:
        ranks = {"ranks": [each.rank for each in job.ranks], "by_rank": job.ranks}
        print_json({"findings": job_findings(job, traces)} | asdict(job) | ranks)
    else:
        described = [_described(trace, sort_by, rows) for trace in singly]
        print_json(described if path.is_dir() else described[0])


def _described(trace: Trace, sort_by: str | None, rows: int) -> dict[str, object]:
    return {
        "file": trace.file,
        "rank": trace.rank,
        **trace.figures,
        "findings": trace_findings(trace),
        "top_operators": frames.top_operators(trace, sort_by, rows),
        "top_kernels": trace.top_kernels,
        "collectives": trace.collectives,
        "rates": _rates(trace, rows),
        "notes": trace_views.notes(trace),
    }


def page(path: Path) -> str:
    from fitprof.render import pages

    traces = sorted(map(_with_true_rates, read_all(path, _PAGE_BARS)), key=lambda each: each.rank)
    return pages.trace_report([(trace, _limits(trace)) for trace in traces], _job(traces, 2))


def _job(traces: list[Trace], least_ranks: int) -> Job | None:
    if len({trace.rank for trace in traces}) < least_ranks:
        return None
    return traced_job(traces, limits.links_of(traces[0].device))


def _with_true_rates(trace: Trace) -> Trace:
    if trace.rates and not trace.figures["kernels"] and _beyond_this_cpu(trace) > _NO_CPU:
        trace.rates = []  # a device did the work, and the operators only launched it
    return trace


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
