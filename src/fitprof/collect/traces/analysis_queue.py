"""The queue of exported traces, which a helper process compresses and analyses one at a time.

That process takes a core from the training, so the steps beside it are not clean. It starts after
a delay: a short run then keeps its clean steps, and waits for this work at its end. Other
ranks cannot know when it runs, so among ranks it gets only idle cores, and the steps stay clean.
"""

import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import msgspec

from fitprof import processes
from fitprof.costs import table, users
from fitprof.costs.traced import TracedCalls
from fitprof.helpers import Helper
from fitprof.private import profiler_api
from fitprof.record.parts import Trace

_DELAY_S = 5.0
_NICENESS, _NICEST = 10, 19
_LEAST_WAIT_S = 60
_SLOWEST_BYTES_PER_S = 1e6
_Answer = tuple[Trace, TracedCalls] | str  # or why there is none


class Exported(NamedTuple):
    """A window's files as torch wrote them, and where they will be stored."""

    raws: list[Path]
    target: Path
    no_steps: list[str]
    exported_at: float  # 0 if someone waits for it


class _Running(NamedTuple):
    """The process that works on the first job."""

    process: Helper
    output: IO[bytes]  # a file without a name, which no kill can leave behind
    timeout_s: float


class AnalysisQueue:
    """The exported windows that wait to be compressed and analysed."""

    def __init__(self, only_idle_cores: bool) -> None:
        self.only_idle_cores = only_idle_cores
        self.jobs: deque[Exported] = deque()
        self._running: _Running | None = None

    @property
    def busy(self) -> bool:
        return self._running is not None

    def poll(self) -> Iterator[Trace]:
        """Starts the next job, and gives the one that has ended. Never waits."""
        if self._running is not None:
            # The user's cost rules run operators on meta tensors, which no trace should record.
            waits = table.USERS_RULES and profiler_api.profiler_recording()
            if not (waits or self._running.process.running()):
                yield self._collect(self._running)
        elif self.jobs and time.monotonic() > min(j.exported_at for j in self.jobs) + _DELAY_S:
            niceness = _NICEST if self.only_idle_cores else _NICENESS
            processes.give_way(self._start().process.pid, niceness)

    def drain(self) -> Iterator[Trace]:
        while self.jobs:
            running = self._running or self._start()
            if not running.process.wait(running.timeout_s):
                raise TimeoutError(f"analysing a trace took over {running.timeout_s:.0f} s")
            yield self._collect(running)

    def abandon(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.process.kill()
            running.output.close()
        while self.jobs:
            job = self.jobs.popleft()
            remove([*job.raws, *job.target.parent.glob(f".{job.target.name}.*")])

    def _start(self) -> _Running:
        job = self.jobs[0]
        size = sum(raw.stat().st_size for raw in job.raws if raw.exists())
        output = tempfile.TemporaryFile(dir=job.target.parent, prefix=".")  # noqa: SIM115
        arguments = (
            job.target,
            " ".join(job.no_steps),
            " ".join(users.deferred_operators()),
            *job.raws,
        )
        process = Helper("fitprof.collect.traces.trace_file", *arguments, stdout=output)
        self._running = _Running(process, output, _LEAST_WAIT_S + size / _SLOWEST_BYTES_PER_S)
        return self._running

    def _collect(self, running: _Running) -> Trace:
        self._running = None
        with running.output as output:
            output.seek(0)
            answer = msgspec.json.decode(output.read() or b'"it was ended"', type=_Answer)
        if isinstance(answer, str):
            raise OSError(f"the trace could not be stored: {answer}")
        self.jobs.popleft()
        trace, calls = answer
        users.add_counts(trace, calls)
        return trace


def remove(files: list[Path]) -> None:
    for file in files:
        with suppress(OSError):
            file.unlink()
