"""What runs in a loader worker. Its parent asks by writing a file, and it answers in the same way.

Whether the loader is the bottleneck shows only once its workers run. So the first worker also
samples itself unasked for its first seconds, and its lines are used if they turn out to matter.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import msgspec

from fitprof.collect.lines.sampler import Sample, Sampler
from fitprof.collect.stacks import Stacks
from fitprof.collect.steps.slots import Sighting
from fitprof.collect.workers import registry
from fitprof.record.storage import write_atomically

ASKED = "asked.json"
FIRST_LINES, LATER_LINES, STACKS = "first", "later", "stacks"  # the answers' endings
_FIRST_INTERVAL_S, _FIRST_REPORT_S, _FIRST_S, _MOST_FIRST_STACKS = 0.003, 0.1, 4.0, 500
_LATER_INTERVAL_S, _MOST_LATER_STACKS = 0.01, 50
_TURN_S = 0.25


class Asked(msgspec.Struct):
    """The numbers of the open requests, or 0."""

    stacks: int = 0
    lines: int = 0
    lines_until: float = 0.0


class _Answerer:
    """Runs on the worker's second thread. It is made on the first."""

    def __init__(self, folder: Path, trains: bool, samples_first: bool) -> None:
        self._folder, self._trains, self._loading_thread = folder, trains, threading.get_ident()
        self.first = Sampler(Sighting, _FIRST_INTERVAL_S) if samples_first else None
        self._later, self._found = Sampler(Sighting, _LATER_INTERVAL_S), Counter[Sample]()
        self._answered = Asked()

    def run(self) -> None:
        with suppress(Exception):  # nothing may disturb the worker; the folder goes with the run
            try:
                if self.first is not None:
                    self._sample_first(self.first)
            finally:
                if self.first is not None:
                    self.first.tracer.stop()
            while self._folder.is_dir():
                if not self._answer():
                    time.sleep(_TURN_S)

    def _sample_first(self, sampler: Sampler) -> None:
        found, began, length_s = Counter[Sample](), time.monotonic(), _FIRST_REPORT_S
        while time.monotonic() - began < _FIRST_S:
            sampler.run(length_s)
            found.update(sampler.take())
            self._write(FIRST_LINES, msgspec.json.encode(found.most_common(_MOST_FIRST_STACKS)))
            length_s *= 1.3
            self._answer()

    def _answer(self) -> bool:
        """Returns whether it has spent its turn on sampling."""
        try:
            asked = msgspec.json.decode((self._folder / ASKED).read_bytes(), type=Asked)
        except FileNotFoundError:
            return False
        earlier, self._answered = self._answered, asked
        if asked.stacks > earlier.stacks:
            text = Stacks(self._loading_thread).text("loads")
            self._write(f"{asked.stacks}.{STACKS}", text.encode(errors="replace"))
        if not (self._trains and asked.lines and time.time() < asked.lines_until):
            return False
        if asked.lines != earlier.lines:
            self._found.clear()
        self._later.run(_TURN_S)
        self._found.update(self._later.take())
        found = self._found.most_common(_MOST_LATER_STACKS)
        self._write(f"{asked.lines}.{LATER_LINES}", msgspec.json.encode(found))
        return True

    def _write(self, ending: str, content: bytes) -> None:
        write_atomically(self._folder / f"{os.getpid()}.{ending}", content)


class WorkerInit:
    """A `worker_init_fn` around the user's. Any copy but a new worker's is the user's again."""

    def __init__(
        self, users: Callable[[int], None] | None, folder: Path, loader: str, samples_first: bool
    ) -> None:
        self.users, self._folder, self._loader = users, folder, loader
        self.samples_first = samples_first

    def __call__(self, worker: int) -> None:
        if self.users is not None:
            self.users(worker)
        with suppress(OSError, RuntimeError):  # the run has ended, or there are no more threads
            registry.register(self._folder, registry.Worker(self._loader, worker, os.getpid()))
            trains = self._loader == registry.TRAINING
            answerer = _Answerer(self._folder, trains, self.samples_first and not worker)
            threading.Thread(target=answerer.run, name="fitprof-worker", daemon=True).start()
            if answerer.first is not None:
                answerer.first.tracer.start()  # its budget lasts only where native calls take time

    def __reduce__(self) -> Any:
        if get_spawning_popen() is not None:
            return WorkerInit, (self.users, self._folder, self._loader, self.samples_first)
        return next, (iter([self.users]),)
