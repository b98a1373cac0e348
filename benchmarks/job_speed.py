"""`fitprof trace --job` on many ranks, beside a peer. FITPROF_TRACE_CORPUS names the traces."""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.common import judge, show

HOLISTIC = """
import sys
from hta.trace_analysis import TraceAnalysis
TraceAnalysis(trace_dir=sys.argv[1]).get_comm_comp_overlap(visualize=False)
"""
FITPROF = [Path(sys.executable).with_name("fitprof"), "trace", "--job", "--json"]


def measure(command, folder):
    """Seconds, and the most megabytes of all its processes together."""
    start, most = time.perf_counter(), 0
    process = psutil.Popen([*command, folder], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while True:
        with suppress(psutil.Error):
            tree = [process, *process.children(recursive=True)]
            most = max(most, sum(each.memory_info().rss for each in tree))
        with suppress(psutil.TimeoutExpired):
            assert process.wait(0.1) == 0
            return time.perf_counter() - start, most / 1e6


def write_ranks(source, folder, ranks):
    """One real rank's trace for each, by a clock of its own. Returns the megabytes of one."""
    trace = json.loads(gzip.decompress(source.read_bytes()))
    folder.mkdir()
    for rank in range(ranks):
        trace["distributedInfo"] |= {"rank": rank, "world_size": ranks}
        for event in trace["traceEvents"]:
            event["ts"] += 54_321
        content = json.dumps(trace).encode()
        (folder / f"rank{rank}.json.gz").write_bytes(gzip.compress(content, 1))
    return len(content) / 1e6


if __name__ == "__main__":
    source = Path(os.environ["FITPROF_TRACE_CORPUS"], "a100_ddp.json.gz")
    with tempfile.TemporaryDirectory() as scratch:
        few, many = Path(scratch, "few"), Path(scratch, "many")
        write_ranks(source, few, 8)
        mb = write_ranks(source, many, 64)
        ours, theirs = (
            min(measure(command, few) for _ in range(2))
            for command in (FITPROF, [sys.executable, "-c", HOLISTIC])
        )
        large = measure(FITPROF, many)
    rows = [("fitprof", 8, *ours), ("Holistic Trace Analysis", 8, *theirs), ("fitprof", 64, *large)]
    cells = [[name, ranks, f"{s:.1f}", f"{used:.0f}"] for name, ranks, s, used in rows]
    show(f"Ranks of {mb:.0f} MB each", ["", "ranks", "s", "MB"], cells)
    judge(f"5 times as fast as the peer: {theirs[0] / ours[0]:.1f}", theirs[0] >= 5 * ours[0])
    judge("64 ranks in under 40 s and 500 MB", large[0] < 40 and large[1] < 500)
