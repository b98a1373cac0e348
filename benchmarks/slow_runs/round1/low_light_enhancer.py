"""fengzhang427/LRD 6: files were read in the training process, and workers made it much faster."""

import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

WORDS = ("num_workers", "add workers", "more workers", "no workers", "worker processes")

FILES = 64


def read(name):
    time.sleep(0.002)  # the latency of a network share
    return np.load(name)


class Exposures(Dataset):
    def __len__(self):
        return 800

    def __getitem__(self, index):
        bright = torch.from_numpy(read(f"raw{index % FILES}.npy").astype(np.float32) / 16383)
        return 0.1 * bright + 0.01 * torch.randn_like(bright), bright


def train(fixed, watch):
    random = np.random.default_rng(0)
    for number in range(FILES):
        np.save(f"raw{number}.npy", random.integers(0, 16384, (4, 48, 48), dtype=np.uint16))
    loader = DataLoader(
        Exposures(),
        batch_size=8,
        shuffle=True,
        num_workers=2 if fixed else 0,  # cause
    )
    model = nn.Sequential(
        nn.Conv2d(4, 32, 3, padding=1),
        nn.LeakyReLU(),
        nn.Conv2d(32, 32, 3, padding=1),
        nn.LeakyReLU(),
        nn.Conv2d(32, 4, 3, padding=1),
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    with watch.plain(model, optimizer) as run:
        for dark, bright in run.steps(loader):
            loss = F.l1_loss(model(dark), bright)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
