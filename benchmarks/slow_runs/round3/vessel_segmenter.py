"""MIC-DKFZ/batchgenerators 56: elastic noise was smoothed at full size, not on a coarse grid."""

import numpy as np
import torch
from scipy import ndimage
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

WORDS = ("gaussian_filter", "correlate1d", "elastic", "coarse", "displacement")


SIZE, SIGMA, COARSE = 128, 16, 8


class Scans(Dataset):
    def __init__(self, fixed):
        self.fixed = fixed
        self.random = np.random.default_rng(0)
        images = torch.rand(100, 1, SIZE, SIZE)
        self.pairs = torch.cat([images, (images > 0.8).float()], 1)
        self.grid = F.affine_grid(torch.eye(2, 3)[None], (1, 1, SIZE, SIZE), align_corners=False)

    def __len__(self):
        return 480

    def displacement(self):
        if self.fixed:
            noise = self.random.standard_normal((1, 2, SIZE // COARSE, SIZE // COARSE), np.float32)
            field = ndimage.gaussian_filter(noise, SIGMA / COARSE, axes=(2, 3)) / COARSE
            return F.interpolate(torch.from_numpy(field), SIZE, mode="bilinear")
        noise = self.random.standard_normal((1, 2, SIZE, SIZE), np.float32)
        return torch.from_numpy(ndimage.gaussian_filter(noise, SIGMA, axes=(2, 3)))  # cause

    def __getitem__(self, index):
        grid = self.grid + 3 * self.displacement().permute(0, 2, 3, 1)
        pair = F.grid_sample(self.pairs[index % 100][None], grid, align_corners=False)[0]
        return pair[:1], pair[1:]


def train(fixed, watch):
    model = nn.Sequential(
        nn.Conv2d(1, 32, 4, 4),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(64, 16, 3, padding=1),
        nn.PixelShuffle(4),
    )
    optimizer = torch.optim.Adam(model.parameters())
    with watch.plain(model, optimizer) as run:
        for images, masks in run.steps(DataLoader(Scans(fixed), 8, shuffle=True)):
            loss = F.binary_cross_entropy_with_logits(model(images), masks)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
