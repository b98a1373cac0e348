"""SakanaAI/continuous-thought-machines 19: each step made a new iterator until one was kept."""

import itertools

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

WORDS = (
    "new iterator",
    "next(iter",
    "iter(loader",
    "iterator is",
    "one iterator",
    "the iterator",
    "restart",
    "workers are started",
    "respawn",
)


STEPS = 60


def batches(loader, fixed):
    if fixed:
        yield from itertools.islice(loader, STEPS)
    else:
        for _ in range(STEPS):
            yield next(iter(loader))  # cause


def train(fixed, watch):
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 64, 3, 2, 1),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3, 2, 1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(64 * 49, 10),
    )
    optimizer = torch.optim.AdamW(model.parameters())
    data = TensorDataset(torch.rand(20_000, 1, 28, 28), torch.randint(10, (20_000,)))
    loader = DataLoader(data, 64, shuffle=True, num_workers=1)
    with watch.plain(model, optimizer) as run:
        for images, digits in run.steps(batches(loader, fixed)):
            loss = F.cross_entropy(model(images), digits)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
