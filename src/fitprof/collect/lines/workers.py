"""Has a loader's first worker sample itself for its first seconds, and reads what it found.

Whether the loader is the bottleneck shows only once its workers run, and then nothing can reach
them. So one always samples, slowly, and its lines are used if they turn out to matter.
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
from torch.utils.data import DataLoader

from fitprof.collect.lines.sampler import Sample, Sampler
from fitprof.collect.worker_folder import WorkerFolder
from fitprof.record.storage import write_atomically

_INTERVAL_S, _FIRST_REPORT_S, _LONGEST_S = 0.003, 0.1, 4.0
_MOST_STACKS = 500


def _sample(sampler: Sampler, file: Path) -> None:
    found, began, length_s = Counter[Sample](), time.monotonic(), _FIRST_REPORT_S
    with suppress(Exception):  # nothing may disturb the worker; the folder goes when the run ends
        while time.monotonic() - began < _LONGEST_S:
            sampler.run(length_s)
            found.update(sampler.take())
            write_atomically(file, msgspec.json.encode(found.most_common(_MOST_STACKS)))
            length_s *= 1.3
    sampler.tracer.stop()


class _SamplingInit:
    """A `worker_init_fn` around the user's. Any copy but a new worker's is the user's again."""

    def __init__(self, users: Callable[[int], None] | None, folder: Path) -> None:
        self.users, self._folder = users, folder

    def __call__(self, worker: int) -> None:
        if self.users is not None:
            self.users(worker)
        if not worker and os.path.isdir(self._folder):
            sampler = Sampler(str, _INTERVAL_S)
            file = self._folder / f"{os.getpid()}.json"
            with suppress(RuntimeError):  # no more threads
                threading.Thread(target=_sample, args=(sampler, file), daemon=True).start()
                sampler.tracer.start()  # its budget lasts only where native calls take the time

    def __reduce__(self) -> Any:
        if get_spawning_popen() is not None:
            return _SamplingInit, (self.users, self._folder)
        return next, (iter([self.users]),)


class WorkerSamples:
    """The training process's side."""

    def __init__(self) -> None:
        self._folder: WorkerFolder | None = None
        self._loaders: list[Any] = []
        self._kept = Counter[Sample]()

    def attach(self, loaders: list[Any]) -> None:
        self.detach()
        for loader in loaders:
            if isinstance(loader, DataLoader) and loader.num_workers:
                folder = self._folder = self._folder or WorkerFolder(".lines")
                # Lightning's and Accelerate's loaders watch their own attributes being set.
                vars(loader)["worker_init_fn"] = _SamplingInit(loader.worker_init_fn, folder.path)
                self._loaders.append(loader)

    def detach(self) -> None:
        while self._loaders:
            attributes = vars(self._loaders.pop())
            if isinstance(ours := attributes.get("worker_init_fn"), _SamplingInit):
                attributes["worker_init_fn"] = ours.users

    def read(self) -> Counter[Sample]:
        found = self._kept.copy()
        for file in self._folder.path.glob("*.json") if self._folder else ():
            with suppress(OSError):
                found.update(
                    dict(msgspec.json.decode(file.read_bytes(), type=list[tuple[Sample, int]]))
                )
        return found

    def close(self) -> None:
        try:
            self.detach()
            self._kept = self.read()
        finally:
            folder, self._folder = self._folder, None
            if folder is not None:
                folder.close()
