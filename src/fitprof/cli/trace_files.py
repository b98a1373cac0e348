"""Finds the traces that a path names, and reads them, several at a time."""

import os
import sys
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial
from pathlib import Path

from fitprof.analysis.traces.analyse import analyse_with_work, is_trace
from fitprof.cli.output import progress_bar
from fitprof.record.parts import Trace
from fitprof.record.storage import PROFILE_FILE, InputError

_LARGE_BYTES = 8 << 20
_MOST_PROCESSES, _LEAST_BARS = 8, 800
_MOST_BYTES_AT_ONCE = 1 << 30  # unpacked; the analysis takes a third of that in memory
_PACKED = 20  # times smaller


def holds_traces(path: Path) -> bool:
    """By its first bytes or its files' names, and only if it is no run."""
    if not path.is_dir():
        return is_trace(path)
    is_run = (path / PROFILE_FILE).exists() or any(path.glob(f"*/{PROFILE_FILE}"))
    return not is_run and any(map(is_trace, _candidates(path)))


def read_all(path: Path, bars: int = 0) -> list[Trace]:
    """Their timelines share that many bars in a lane."""
    files = _candidates(path) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path} holds no traces")
    return read_files(files, path, bars)


def read_files(files: list[Path], path: Path, bars: int = 0) -> list[Trace]:
    """They lie at `path`, or below it."""
    sizes = [file.stat().st_size if file.is_file() else 0 for file in files]
    # A log gets a bar too, but only for a wait long enough to wonder about.
    packed = files[0].suffix == ".gz"
    large = sum(sizes) > _LARGE_BYTES * (1 if sys.stderr.isatty() or packed else 8)
    read = partial(
        analyse_with_work, by_step=False, bars=bars and max(_LEAST_BARS, bars // len(files))
    )
    if len(files) == 1:
        with progress_bar("reading", large) as update:
            return [read(files[0], lambda done: update(done, sizes[0]))]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    room = _MOST_BYTES_AT_ONCE // (max(sizes) * (_PACKED if packed else 1) + 1)
    pool = ProcessPoolExecutor(max(1, min(cores, len(files), _MOST_PROCESSES, room)))
    try:
        results = pool.map(read, files)  # it forks before the bar's thread runs
        traces: list[Trace] = []
        with progress_bar("reading", large) as update:
            for trace in results:
                traces.append(trace)
                update(sum(sizes[: len(traces)]), sum(sizes))
    except BrokenExecutor:
        raise InputError(
            f"reading the traces in {path} was killed, as for lack of memory"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
    if len({trace.file for trace in traces}) < len(traces):
        for trace, file in zip(traces, files):
            trace.file = str(file.relative_to(path))
    return traces


def _candidates(folder: Path) -> list[Path]:
    """Those under a trace's usual name, at any depth; failing that, the JSON in the folder."""
    for patterns in (("**/*.trace.json", "**/*.trace.json.gz"), ("*.json", "*.gz")):
        found = [file for pattern in patterns for file in folder.glob(pattern)]
        if files := [f for f in found if f.name != PROFILE_FILE and not f.name.startswith(".")]:
            return sorted(files)
    return []
