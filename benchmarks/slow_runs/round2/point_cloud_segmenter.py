"""HuguesTHOMAS/KPConv-PyTorch 22: a synchronize left in for timing slowed every step."""

import time

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import nn
from torch.utils.data import DataLoader, Dataset

WORDS = ("cuda.synchronize", "cudadevicesynchronize", "synchronize()", "explicit sync")
GPU = True


class LargeKernels(torch.autograd.Function):
    """Occupies the device as a full-size layer would, and twice as long for its gradient."""

    @staticmethod
    def forward(ctx, x, ms):
        ctx.ms = ms
        torch.cuda._sleep(int(ms * 1e6))
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        torch.cuda._sleep(int(2 * ctx.ms * 1e6))
        return grad, None


class Rooms(Dataset):
    def __init__(self):
        self.points = np.random.default_rng(0).random((800, 512, 3), dtype=np.float32)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        points = self.points[index]
        neighbours = KDTree(points).query(points, 8)[1]
        offsets = (points[neighbours] - points[:, None]).reshape(len(points), -1)
        return offsets, (points[:, 2] * 13).astype(np.int64)


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(24, 64)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.LeakyReLU()) for _ in range(8)
        )
        self.head = nn.Linear(64, 13)

    def forward(self, offsets):
        x = self.embed(offsets)
        for block in self.blocks:
            x = x + LargeKernels.apply(block(x), 0.8)
        return self.head(x)


def train(fixed, watch):
    model = Segmenter().cuda()
    optimizer = torch.optim.SGD(model.parameters(), 1e-2, momentum=0.98)
    loader = DataLoader(Rooms(), batch_size=8, shuffle=True, pin_memory=True)
    stamps = []
    with watch.plain(model, optimizer) as run:
        for batch in run.steps(loader):
            offsets, labels = (part.cuda(non_blocking=True) for part in batch)
            loss = nn.functional.cross_entropy(model(offsets).flatten(0, 1), labels.flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if not fixed:
                torch.cuda.synchronize()  # cause
            stamps.append(time.perf_counter())
    print(f"{np.diff(stamps).mean():.3f} s a step")
