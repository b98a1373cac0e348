"""Looks at a trial's loader for samples and random draws that its workers repeat or lose.

Comparing batches is not enough: the same noise on two images gives two different batches. So each
worker makes the same samples several times, and what varies must not vary alike in all of them.
"""

import random
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from fitprof.loops.trial import fingerprints
from fitprof.record.redact import describe
from fitprof.tune.protocol import DataFacts

_MOST_WORKERS = 2  # whose draws are compared
_DRAWS, _LEAST_DRAWS, _DRAWING_S = 24, 5, 0.15
_LEAST_CHANGES = 3  # fewer could be a cache that fills, or chance
_STREAM_S, _MOST_STREAMED, _CHUNK = 5.0, 20_000, 4

Draws = dict[str, list[int]]  # for each field of a batch, its hash each time that it was made


def _seed_alike() -> None:
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


def _draw(collate: Callable[[Any], Any], indices: Any, batched: bool, _: Any) -> Draws:
    """Runs in a worker, as its `collate_fn`.

    Under equal global seeds, only the dataset's own generators vary. That shows their repeats also
    in a sample that other draws make different.
    """
    info, draws = get_worker_info(), Draws()
    assert info is not None
    dataset = info.dataset
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    for kind in ("own", "all"):
        deadline = time.monotonic() + _DRAWING_S
        for number in range(_DRAWS):
            if number >= _LEAST_DRAWS and time.monotonic() > deadline:
                break
            if kind == "own":
                _seed_alike()
            made = collate([dataset[i] for i in indices] if batched else dataset[indices])
            for name, value in fingerprints.fields(made, kind).items():
                draws.setdefault(name, []).append(value)
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
    return draws


def _alike(first: Draws, second: Draws) -> bool:
    for name in first.keys() & second.keys():
        ours, theirs = zip(*zip(first[name], second[name]))
        if ours == theirs and sum(a != b for a, b in pairwise(ours)) >= _LEAST_CHANGES:
            return True
    return False


def _growing(_: Any) -> str | None:
    """Runs in a worker: the attribute in which the dataset keeps samples that it has read."""
    info = get_worker_info()
    assert info is not None
    dataset: Any = info.dataset
    before = fingerprints.stored_arrays(dataset, type(dataset).__name__)
    for index in (len(dataset) - 1, len(dataset) // 2):
        dataset[index]
    now = fingerprints.stored_arrays(dataset, type(dataset).__name__)
    return next((name for name in now if now[name] > before.get(name, 0)), None)


def _read_positions() -> set[tuple[str, int]]:
    """Of the files that this process has open for reading. Only Linux tells, and forks."""
    files: list[Any] = psutil.Process().open_files() if sys.platform == "linux" else []
    return {(file.path, file.position) for file in files if file.mode in ("r", "r+")}


def _hashes(samples: list[Any]) -> list[int]:
    return list(map(fingerprints.whole, samples))


def _start_alike(own: Callable[[int], None] | None, worker: int) -> None:
    """A shuffle or an augmentation would hide that two workers read the same samples."""
    if own is not None:
        own(worker)
    _seed_alike()


class ProbeLoader(DataLoader[Any]):
    """A loader of the check's own, which a trial's changes pass over."""


def _like(loader: DataLoader[Any], **options: Any) -> ProbeLoader:
    options.setdefault("worker_init_fn", loader.worker_init_fn)
    context = loader.multiprocessing_context
    return ProbeLoader(
        loader.dataset, multiprocessing_context=context, generator=loader.generator, **options
    )


class DataCheck:
    """One loader, seen at the first batch of two epochs."""

    def __init__(self) -> None:
        self.facts = DataFacts()
        self._epochs = 0
        self._indices: Any = None
        self._draws: Draws = {}
        self._first_batch: int | None = None
        self._attributes: dict[str, int] = {}

    def epoch_begins(self, loader: Any, batch: Any) -> None:
        self._epochs += 1
        if not isinstance(loader, DataLoader) or self._epochs > 2:
            return
        self.facts.workers = loader.num_workers
        try:
            first = fingerprints.whole(batch) if fingerprints.fields(batch) else None
            self.facts.same_first_batch = first is not None and first == self._first_batch
            self._first_batch = first
            if loader.persistent_workers:
                self._compare_attributes(loader.dataset)
            positions = _read_positions()
            if not isinstance(loader.dataset, IterableDataset):
                self._compare_draws(loader)
            elif self._epochs == 1:
                self._read_stream(loader)
            if loader.num_workers:  # this process has read nothing meanwhile
                moved = (path for path, _ in positions - _read_positions())
                self.facts.shared_file = next(moved, self.facts.shared_file)
            if loader.num_workers and self._epochs == 1:
                self._look_for_a_cache(loader)
        except Exception as error:  # noqa: BLE001  # the user's dataset, used in another way
            self.facts.unchecked = describe(error)

    def _compare_attributes(self, dataset: Any) -> None:
        before, now = self._attributes, fingerprints.attributes(dataset, type(dataset).__name__)
        self.facts.stale = next((name for name in before if now.get(name) != before[name]), None)
        self._attributes = now

    def _look_for_a_cache(self, loader: DataLoader[Any]) -> None:
        if isinstance(self._indices, list) and isinstance(self._indices[0], int):
            probe = _like(
                loader,
                num_workers=1,
                batch_size=None,
                sampler=self._indices[:1],
                collate_fn=_growing,
            )
            [self.facts.cache] = probe

    def _compare_draws(self, loader: DataLoader[Any]) -> None:
        if not loader.num_workers or (self._epochs > 1 and loader.persistent_workers):
            return
        batched = loader.batch_sampler is not None
        indices = next(iter(loader.batch_sampler or loader.sampler))
        if self._epochs == 1:
            self._indices = list(indices)[:2] if batched else indices
        workers = min(loader.num_workers, _MOST_WORKERS if self._epochs == 1 else 1)
        first, *others = _like(
            loader,
            num_workers=workers,
            batch_size=None,
            sampler=[self._indices[0] if batched else self._indices] * workers,
            collate_fn=partial(_draw, loader.collate_fn, self._indices, batched),
        )
        self.facts.same_in_workers |= any(_alike(first, other) for other in others)
        self.facts.same_in_epochs = _alike(first, self._draws)
        self._draws = first

    def _read_stream(self, loader: DataLoader[Any]) -> None:
        """Always in a worker, so that the fit's own stream stays where it is."""
        chunks = _like(
            loader,
            num_workers=max(1, loader.num_workers),
            batch_size=_CHUNK,
            collate_fn=_hashes,
            worker_init_fn=partial(_start_alike, loader.worker_init_fn),
        )
        stream, deadline = list[int](), None
        self.facts.stream = stream
        for chunk in chunks:
            stream += chunk
            deadline = deadline or time.monotonic() + _STREAM_S
            enough = time.monotonic() > deadline and len(stream) >= 2 * _CHUNK * chunks.num_workers
            if enough or len(stream) >= _MOST_STREAMED:
                return
        self.facts.stream_ended = True
