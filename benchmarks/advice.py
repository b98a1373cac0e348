"""Plants faults, and holds fitprof's first finding against the cause and against its peers.

The saving is measured by a stopwatch on a job that follows the advice. A peer counts as showing the
cause if its sign is among the first few places in that peer's report.
"""

import re
import sys
import tempfile
import time

import pyinstrument
import torch
from lightning.pytorch.profilers import PyTorchProfiler, SimpleProfiler
from torch import nn

import fitprof
from benchmarks.common import judge, show
from benchmarks.empty_step import Stopwatch, trainer
from benchmarks.faults import FAULTS, STEPS, Job, Model, batches

PLACES, SETTLED = 5, 12


def run(job, callbacks=(), around=None, **options):
    """Milliseconds a step by a stopwatch, all pauses included."""
    watch = Stopwatch()
    with tempfile.TemporaryDirectory() as scratch, job.undo:
        fitter = trainer(
            scratch, STEPS, [*callbacks, watch, *job.callbacks], **job.options | options
        )
        if around:
            job.undo.enter_context(around)
        fitter.fit(job.model, job.data, job.validation)
    return 1000 * (time.perf_counter() - watch.starts[SETTLED]) / (STEPS - SETTLED)


def findings(job):
    profiler = fitprof.ProfilingCallback(mlflow=False, verbose=False, strict=True)
    run(job, [profiler])
    return profiler.profile.findings()


def faults(job):
    return [finding.id for finding in findings(job) if finding.kind == "fault"]


def simple_profiler(job):
    """Its longest actions, without those that only enclose the others."""
    run(job, profiler=(profiler := SimpleProfiler()))
    spent = {name: sum(times) for name, times in profiler.recorded_durations.items()}
    return [n for n in sorted(spent, key=spent.get, reverse=True) if not n.startswith("run_train")]


def pytorch_profiler(job):
    """Its rows by their own time."""
    with tempfile.TemporaryDirectory() as folder:
        profiler = PyTorchProfiler(folder, "peer", export_to_chrome=False)
        run(job, profiler=profiler)
    rows = profiler.function_events.key_averages()
    return [row.key for row in sorted(rows, key=lambda row: -row.self_cpu_time_total)]


def sampling_profiler(job):
    """Its frames by their own time, each with its caller."""
    run(job, around=(profiler := pyinstrument.Profiler()))
    own, waiting = {}, [profiler.last_session.root_frame()]
    while waiting:
        waiting += (frame := waiting.pop()).children
        if not frame.children and (parent := frame.parent) and parent.parent:
            name = " < ".join(
                f.function for f in (frame, parent, parent.parent) if f.function[0] != "["
            )
            own[name] = own.get(name, 0) + frame.time
    return sorted(own, key=own.get, reverse=True)


def unplanted(seed):
    """Sound jobs of several sizes and kinds."""
    model = Model(width=128 * (1 + seed % 3), depth=3 + seed % 4)
    if seed % 5 == 4:
        model.net.insert(0, nn.TransformerEncoderLayer(model.width, 4, 2 * model.width))
    return Job(model, batches(24 if seed % 2 else STEPS, batch=256 * (1 + seed % 2)))


def main(*names):
    torch.set_num_threads(1)
    peers = {
        "Simple": simple_profiler,
        "PyTorch": pytorch_profiler,
        "pyinstrument": sampling_profiler,
    }
    rows, right, shown = [], 0, dict.fromkeys(peers, 0)
    for name in names or FAULTS:
        job, wanted, sign = FAULTS[name]
        first = next(iter(findings(job(""))), None)
        found = first and first.id == wanted
        right += bool(found)
        row = [name, first.id if first else "none", "", ""]
        if found:
            row[2:] = [f"{first.saving_ms:.1f}", f"{saving_ms(job, first.advice):.1f}"]
        for peer, places in peers.items():
            seen = any(re.search(sign, place) for place in places(job(""))[:PLACES])
            shown[peer] += seen
            row.append("yes" if seen else "no")
        rows.append(row)
        print(*row, flush=True, file=sys.stderr)
    show("Planted faults", ["fault", "fitprof's first", "at most, ms", "saved, ms", *peers], rows)
    print(f"fitprof: {right} of {len(rows)}; peers: {shown}")
    judge("the true cause comes first in 9 of 10", right >= 0.9 * len(rows))
    false = [] if names else [faults(unplanted(seed)) for seed in range(20)]
    print("faults with nothing planted:", list(filter(None, false)))
    judge("at most one of 20 sound runs has a fault", sum(map(bool, false)) <= 1)


def saving_ms(job, advice):
    """For as many samples as the faulty job has in a step."""
    before_ms, samples = run(faulty := job("")), faulty.samples
    return before_ms - run(mended := job(advice)) * samples / mended.samples


if __name__ == "__main__":
    main(*sys.argv[1:])
