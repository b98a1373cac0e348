"""TianhongDai/hindsight-experience-replay 1: sampling copied the whole buffer, and a view did."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

WORDS = (".copy()", "ndarray.copy", "copies the", "copy of the", "whole buffer", "replay buffer")


EPISODES, LENGTH, BATCH = 10_000, 50, 512


class Replay:
    def __init__(self, fixed):
        self.fixed = fixed
        self.random = np.random.default_rng(0)
        self.filled = EPISODES
        widths = {"state": 25, "reached": 3, "action": 4}
        self.store = {
            name: self.random.random((EPISODES, LENGTH, width), np.float32)
            for name, width in widths.items()
        }

    def sample(self):
        known = {}
        for name, values in self.store.items():
            if self.fixed:
                known[name] = values[: self.filled]
            else:
                known[name] = values[: self.filled].copy()  # cause
        episode = self.random.integers(self.filled, size=BATCH)
        now = self.random.integers(LENGTH - 1, size=BATCH)
        later = self.random.integers(now + 1, LENGTH)
        inputs = np.concatenate([known["state"][episode, now], known["reached"][episode, later]], 1)
        return torch.from_numpy(inputs), torch.from_numpy(known["action"][episode, now])


def train(fixed, watch):
    model = nn.Sequential(
        nn.Linear(28, 512),
        nn.ReLU(),
        nn.Linear(512, 512),
        nn.ReLU(),
        nn.Linear(512, 512),
        nn.ReLU(),
        nn.Linear(512, 4),
        nn.Tanh(),
    )
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    replay = Replay(fixed)
    with watch.plain(model, optimizer) as run:
        for inputs, actions in run.steps(replay.sample() for _ in range(80)):
            loss = F.mse_loss(model(inputs), actions)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
