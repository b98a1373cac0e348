"""facebookresearch/detectron2 939: each record was deep-copied until a custom mapper did not."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

WORDS = ("deepcopy", "deep copy", "deep-cop", "shallow copy", "copy.py")
SIZE = 64


def record(random):
    parcels = []
    for _ in range(12):
        left, top = random.integers(SIZE - 16, size=2).tolist()
        outline = (random.random((60, 2)) * 16 + (left, top)).tolist()
        parcels.append({"box": [left, top, left + 16, top + 16], "outline": outline})
    return {"pixels": torch.rand(3, SIZE, SIZE), "parcels": parcels}


class Tiles(Dataset):
    def __init__(self, fixed):
        self.fixed = fixed
        random = np.random.default_rng(0)
        self.records = [record(random) for _ in range(120)]

    def __len__(self):
        return 720

    def __getitem__(self, index):
        tile = self.records[index % len(self.records)]
        tile = dict(tile) if self.fixed else copy.deepcopy(tile)  # cause
        covered = np.zeros((1, SIZE, SIZE), np.float32)
        for parcel in tile.pop("parcels"):
            left, top, right, bottom = parcel["box"]
            covered[:, top:bottom, left:right] = 1
        tile["covered"] = torch.from_numpy(covered)
        return tile


def train(fixed, watch):
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, 2, 1),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, 2, 1),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(64, 16, 3, padding=1),
        nn.PixelShuffle(4),
    )
    optimizer = torch.optim.Adam(model.parameters())
    with watch.plain(model, optimizer) as run:
        for batch in run.steps(DataLoader(Tiles(fixed), 12, shuffle=True)):
            loss = F.binary_cross_entropy_with_logits(model(batch["pixels"]), batch["covered"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
