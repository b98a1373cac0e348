"""braindecode/braindecode 89: each sample read DataFrame rows until arrays were made up front."""

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

WORDS = ("iloc", "pandas", "dataframe")

COLUMNS = ["trial", "start", "stop"]


class Windows(Dataset):
    def __init__(self, signals, metadata, fixed):
        self.signals, self.metadata, self.fixed = signals, metadata, fixed
        self.targets, self.bounds = metadata["target"].to_numpy(), metadata[COLUMNS].to_numpy()

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        if self.fixed:
            target, (trial, start, stop) = self.targets[index], self.bounds[index]
        else:
            target = self.metadata.iloc[index]["target"]  # cause
            trial, start, stop = self.metadata.iloc[index][COLUMNS]  # cause
        return self.signals[trial, :, start:stop], target


def train(fixed, watch):
    random, count = np.random.default_rng(0), 6400
    starts = random.integers(0, 800, count)
    metadata = pd.DataFrame(
        {
            "subject": [f"S{number % 9}" for number in range(count)],
            "trial": random.integers(0, 200, count),
            "start": starts,
            "stop": starts + 200,
            "target": random.integers(0, 4, count),
        }
    )
    signals = random.standard_normal((200, 22, 1000), dtype=np.float32)
    loader = DataLoader(Windows(signals, metadata, fixed), batch_size=64, shuffle=True)
    model = nn.Sequential(
        nn.Conv1d(22, 40, 13),
        nn.BatchNorm1d(40),
        nn.ReLU(),
        nn.AvgPool1d(4),
        nn.Conv1d(40, 80, 9),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(80, 4),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    with watch.plain(model, optimizer) as run:
        for windows, targets in run.steps(loader):
            loss = F.cross_entropy(model(windows), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
