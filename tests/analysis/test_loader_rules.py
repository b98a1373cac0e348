"""Which remedy a slow loader gets, from real loaders."""

import random
import sys
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from tests.causes import finding, profile_of


class Resample:
    def __call__(self, x):
        time.sleep(0.004)
        return x


class Deform:
    def __call__(self, x):
        angle = random.random()
        time.sleep(0.004)
        return x * angle


class Volumes(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return self.transform(torch.ones(8))


def loader_bound(data, epochs=1):
    model = nn.Linear(8, 1)
    profile = profile_of(lambda x: model(x[0]).sum(), model, None, data, epochs, trace=False)
    return finding(profile, "loader_bound")


@pytest.mark.parametrize(
    ("transform", "epochs", "cache"),
    [(Resample, 3, True), (Resample, 1, False), (Deform, 3, False)],
)
def test_a_cache_is_advised_for_deterministic_work_that_epochs_repeat(transform, epochs, cache):
    found = loader_bound(DataLoader(Volumes(transform()), 2), epochs)
    assert ("cache its results" in found.advice) == cache
    assert (f"{transform.__name__} is" in found.evidence) == (sys.version_info >= (3, 11))


def test_rows_that_are_fetched_one_by_one():
    found = loader_bound(DataLoader(TensorDataset(torch.ones(40_000, 8)), 2000))
    assert "2,000 rows of the TensorDataset one by one" in found.evidence
    assert found.advice.startswith("Keep the data in tensors and index a whole batch")
