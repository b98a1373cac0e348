"""The training process's side of the threads in its loader workers."""

import threading
import time
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
from torch.utils.data import DataLoader

from fitprof.collect.lines.sampler import Sample
from fitprof.collect.worker_folder import WorkerFolder
from fitprof.collect.workers import registry
from fitprof.collect.workers.inside import (
    ASKED,
    FIRST_LINES,
    LATER_LINES,
    STACKS,
    Asked,
    WorkerInit,
)
from fitprof.record.storage import write_atomically

_ANSWER_S = 2.0
SILENT = "It does not answer: it is stopped, or native code holds Python's lock."


class WorkerLink:
    """Any thread may ask for stacks. The rest is for the training thread."""

    def __init__(self) -> None:
        self.samples_first = False
        self._folder: WorkerFolder | None = None
        self._loaders: dict[str, list[Any]] = {}
        self._asked, self._asking = Asked(), threading.Lock()
        self._numbers, self._sampling = count(1), 0
        self._kept = Counter[Sample]()

    @property
    def folder(self) -> Path | None:
        return self._folder.path if self._folder else None

    def attach(self, loaders: list[Any], kind: str = registry.TRAINING) -> None:
        """Before they start their workers. It lets go of the earlier ones of that kind."""
        self._detach(kind)
        for loader in loaders:
            if isinstance(loader, DataLoader) and loader.num_workers:
                if isinstance(ours := loader.worker_init_fn, WorkerInit):  # it validates too
                    if kind != registry.TRAINING:
                        continue
                    vars(loader)["worker_init_fn"] = ours.users
                with suppress(OSError):  # no temporary folder; all else needs none
                    folder = self._folder = self._folder or WorkerFolder(".lines")
                    samples = self.samples_first and kind == registry.TRAINING
                    ours = WorkerInit(loader.worker_init_fn, folder.path, kind, samples)
                    # Lightning's and Accelerate's loaders watch their own attributes being set.
                    vars(loader)["worker_init_fn"] = ours
                    self._loaders.setdefault(kind, []).append(loader)

    def _detach(self, kind: str) -> None:
        for loader in self._loaders.pop(kind, ()):
            if isinstance(ours := vars(loader).get("worker_init_fn"), WorkerInit):
                vars(loader)["worker_init_fn"] = ours.users

    def stop_sampling_first(self) -> None:
        """For the workers that start from now on."""
        self.samples_first = False
        for loader in self._loaders.get(registry.TRAINING, ()):
            if isinstance(ours := vars(loader).get("worker_init_fn"), WorkerInit):
                ours.samples_first = False

    def _ask(self, **numbers: float) -> None:
        with self._asking, suppress(OSError):
            self._asked = msgspec.structs.replace(self._asked, **numbers)
            if folder := self.folder:
                write_atomically(folder / ASKED, msgspec.json.encode(self._asked))

    def first_samples(self) -> Counter[Sample]:
        return self._kept + self._samples(FIRST_LINES)

    def sample_again(self, longest_s: float) -> None:
        self._sampling = next(self._numbers)
        self._ask(lines=self._sampling, lines_until=time.time() + longest_s)

    def take_later_samples(self) -> Counter[Sample]:
        """They stop sampling."""
        self._ask(lines=0)
        found = self._samples(f"{self._sampling}.{LATER_LINES}")
        self._remove(LATER_LINES)
        return found

    def _files(self, ending: str) -> list[Path]:
        folder = self.folder
        return list(folder.glob(f"[0-9]*.{ending}")) if folder else []

    def _samples(self, ending: str) -> Counter[Sample]:
        found = Counter[Sample]()
        for file in self._files(ending):
            with suppress(OSError):
                found.update(
                    dict(msgspec.json.decode(file.read_bytes(), type=list[tuple[Sample, int]]))
                )
        return found

    def _remove(self, ending: str) -> None:
        for file in self._files(ending):
            with suppress(OSError):
                file.unlink()

    def stacks(self) -> list[tuple[registry.Worker, str]]:
        """Every thread's of each worker. It waits a moment for them."""
        if (folder := self.folder) is None:
            return []
        self._ask(stacks=(number := next(self._numbers)))
        files = {w: folder / f"{w.pid}.{number}.{STACKS}" for w in registry.living(folder)}
        give_up_at, found = time.monotonic() + _ANSWER_S, dict.fromkeys(files, SILENT)
        while time.monotonic() < give_up_at and not all(map(Path.exists, files.values())):
            time.sleep(0.05)
        for worker, file in files.items():
            with suppress(OSError):
                found[worker] = file.read_text(encoding="utf-8")
        self._ask(stacks=0)  # later workers have nothing to answer
        self._remove(STACKS)
        return list(found.items())

    def close(self) -> None:
        try:
            for kind in list(self._loaders):
                self._detach(kind)
            self._kept = self.first_samples()
        finally:
            folder, self._folder = self._folder, None
            if folder is not None:
                folder.close()
