"""`fitprof trace` beside its peers, as whole commands. FITPROF_TRACE_CORPUS names the traces."""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import judge, show

PLUGIN = """
import sys, tempfile
from torch_tb_profiler.profiler.data import RunProfileData
RunProfileData.parse("worker", "1", sys.argv[1], tempfile.mkdtemp(dir="."))
"""
HOLISTIC = """
import os, sys
from hta.trace_analysis import TraceAnalysis
TraceAnalysis(trace_dir=os.path.dirname(sys.argv[1])).get_temporal_breakdown(visualize=False)
"""
# A process reports its parent's peak memory if that is higher, so a small one stands between.
MEASURED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
FITPROF = [Path(sys.executable).with_name("fitprof"), "trace", "--json"]


def measure(command, file):
    start = time.perf_counter()
    kilobytes = subprocess.check_output(
        [sys.executable, "-S", "-c", MEASURED, *command, file], cwd=file.parents[1]
    )
    return time.perf_counter() - start, int(kilobytes) / 1000


def enlarge(events, file, size):
    """The same steps again and again, later each time."""
    times = [event["ts"] for event in events]
    span = max(times) - min(times) + 1e6
    with file.open("w") as out:
        out.write('{"traceEvents": [{}')
        while out.tell() < size:
            for event in events:
                event["ts"] += span
            out.write(",\n" + json.dumps(events)[1:-1])
        out.write("]}")


if __name__ == "__main__":
    source = next(Path(os.environ["FITPROF_TRACE_CORPUS"]).glob("v100_resnet50_workers0*"))
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "traces", source.name)
        file.parent.mkdir()
        file.write_bytes(source.read_bytes())
        commands = {"fitprof": FITPROF, "torch-tb-profiler": [sys.executable, "-c", PLUGIN]}
        commands["Holistic Trace Analysis"] = [sys.executable, "-c", HOLISTIC]
        best = {
            name: min(measure(command, file) for _ in range(3))
            for name, command in commands.items()
        }
        ours = best["fitprof"][0]
        rows = [
            [name, f"{s:.2f}", f"{mb:.0f}", f"{s / ours:.1f}"] for name, (s, mb) in best.items()
        ]
        show("The 35 MB ResNet trace, best of 3", ["", "s", "MB", "ratio"], rows)
        judge(
            "at least 6 times as fast as torch-tb-profiler",
            best["torch-tb-profiler"][0] >= 6 * ours,
        )

        events = json.loads(gzip.decompress(source.read_bytes()))["traceEvents"]
        large, results = file.with_name("large.json"), []
        for size in (0.25e9, 1e9):
            enlarge(events, large, size)
            results.append((large.stat().st_size / 1e9, *measure(FITPROF, large)))
        show(
            "Large traces",
            ["GB", "s", "MB"],
            [[f"{gb:.2f}", f"{s:.1f}", f"{mb:.0f}"] for gb, s, mb in results],
        )
        (small_gb, small_s, _), (gb, s, mb) = results
        judge("1 GB is read in under 1 GB of memory", mb < 1000)
        judge("time grows in step with size", s / gb < 1.25 * small_s / small_gb)
