"""The check for repeated and lost data, on real loaders with real workers."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from fitprof.loops.trial import data as probing
from fitprof.tune import data

WORKERS, LASTING = {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}


class Images(Dataset):
    """Every sample differs, and torch flips it, so no two batches are ever the same."""

    def __init__(self, noise=lambda self: 0.0):
        self.noise, self.epoch = noise, 0
        self.own, self.python = np.random.default_rng(0), random.Random(0)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return {"image": index + torch.rand(3) + self.noise(self), "label": index}


class Curriculum(Images):
    def set_epoch(self, epoch):
        self.epoch = epoch


class Records(Images):
    """It opens its file once, or else in each process."""

    def __init__(self, early):
        Path("records").write_bytes(bytes(64 << 14))
        self.file = Path("records").open("rb") if early else None  # noqa: SIM115

    def __getitem__(self, index):
        self.file = self.file or Path("records").open("rb")  # noqa: SIM115
        self.file.seek(index << 14)
        return len(self.file.read(1 << 14))


class Caching(Images):
    def __init__(self):
        self.cache = {}

    def __getitem__(self, index):
        return self.cache.setdefault(index, torch.ones(1))


class Stream(IterableDataset):
    def __init__(self, part, size=60):
        self.part, self.size = part, size

    def __iter__(self):
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        return (i + torch.rand(1) / 2 for i in self.part(range(self.size), worker, workers))


class Endless(IterableDataset):
    """In the main process, each epoch goes on where the last one stopped."""

    def __init__(self):
        self.numbers = itertools.count()

    def __iter__(self):
        return itertools.islice(self.numbers, 20)


def reseed(_):
    get_worker_info().dataset.own = np.random.default_rng(torch.initial_seed())


def own(dataset):
    return dataset.own.normal()


def facts(make, **options):
    check, loader = probing.DataCheck(), DataLoader(make(), 4, **options)
    for epoch in range(2):
        getattr(loader.dataset, "set_epoch", int)(epoch)
        check.epoch_begins(loader, next(iter(loader)))
    assert check.facts.unchecked is None
    return check.facts


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (Images, WORKERS, None),
        (lambda: Images(lambda _: np.random.rand() + random.random()), WORKERS, None),
        (lambda: Images(own), LASTING, "each worker repeats"),
        (lambda: Images(lambda self: self.python.random() < 0.5), LASTING, "each worker repeats"),
        (lambda: Images(own), {"num_workers": 1}, "each epoch repeats"),
        (lambda: Images(own), LASTING | {"num_workers": 1}, None),
        (lambda: Images(own), WORKERS | {"worker_init_fn": reseed}, None),
        (Images, WORKERS | {"worker_init_fn": torch.manual_seed}, "each epoch repeats"),
        (Curriculum, LASTING, "miss the change of Curriculum.epoch"),
        (Curriculum, WORKERS, None),
        (lambda: Records(early=True), WORKERS, "share one position in"),
        (lambda: Records(early=False), WORKERS, None),
        (lambda: Stream(lambda all, worker, workers: all[worker::workers]), WORKERS, None),
        (lambda: Stream(lambda all, *_: all), WORKERS, "repeat each other's samples"),
        (lambda: Stream(lambda all, *_: random.sample(all, 60)), WORKERS, "repeat each other's"),
        (lambda: Stream(lambda all, *_: all, 10**9), WORKERS, "repeat each other's samples"),
        (
            lambda: Stream(lambda all, w, n: all[w * (61 // n) : (w + 1) * (61 // n)], 61),
            WORKERS,
            "loses samples: an epoch has 60 samples in place of 61",
        ),
        (Endless, {"num_workers": 1}, "each epoch repeats"),
    ],
)
def test_what_workers_repeat_or_lose_is_found(make, options, words, monkeypatch):
    monkeypatch.setattr(probing, "_MOST_STREAMED", 200)
    found = data.fault(facts(make, **options), lambda: facts(make))
    assert words in found.what if words else found is None


def test_a_repeat_that_the_script_has_already_is_only_mentioned():
    usual, seen = (facts(lambda: Images(own), **options) for options in (WORKERS, LASTING))
    assert data.fault(seen, lambda: usual) is None and "as it is" in data.caveat(seen)
    assert data.fault(facts(lambda: Images(own), num_workers=3), lambda: usual)


def test_a_cache_that_each_worker_fills_for_itself_is_mentioned():
    assert data.caveat(facts(Caching, **WORKERS)).startswith("Caching.cache fills")
    assert data.caveat(facts(Images, **WORKERS)) is None


def test_a_stream_too_long_to_read_is_not_called_whole(monkeypatch):
    monkeypatch.setattr(probing, "_MOST_STREAMED", 200)
    seen = facts(lambda: Stream(lambda all, w, n: all[w::n], 10**9), **WORKERS)
    assert "Only the first 200 samples" in data.caveat(seen)
