"""mindee/doctr 2141: matching copied each cost matrix to the host, and one copy fixed it."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

WORDS = (
    ".cpu()",
    "match_each",
    "synchroniz",
    "synchronis",
    "host sync",
    "device-to-host",
    "device to host",
    "waits for the gpu",
    "wait for the gpu",
)
GPU = True

GROUPS, QUERIES, BOXES = 6, 20, 6


class LargeKernels(torch.autograd.Function):
    """Stands for the device time of a full-size layer."""

    @staticmethod
    def forward(ctx, x, nanoseconds):
        ctx.nanoseconds = nanoseconds
        torch.cuda._sleep(nanoseconds)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        torch.cuda._sleep(2 * ctx.nanoseconds)
        return gradient, None


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(64, 128)
        self.queries = nn.Parameter(torch.randn(GROUPS * QUERIES, 128))
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(4)
        )
        self.boxes = nn.Linear(128, 4)

    def forward(self, patches):
        memory = LargeKernels.apply(self.stem(patches), 5_000_000)
        x, outputs = self.queries.expand(len(patches), -1, -1), []
        for layer in self.layers:
            x = LargeKernels.apply(layer(x, memory), 750_000)
            outputs.extend(self.boxes(x).sigmoid().chunk(GROUPS, 1))
        return torch.stack(outputs)


def costs(predicted, boxes):
    return (boxes[..., None, :] - predicted[..., None, :, :]).abs().sum(-1)


def match_each(predicted, boxes):
    chosen = []
    for one_set in predicted:
        for page, truth in zip(one_set, boxes, strict=True):
            _, queries = linear_sum_assignment(costs(page, truth).cpu())  # cause
            chosen.append(torch.as_tensor(queries, device="cuda"))  # cause
    return torch.stack(chosen)


def match_together(predicted, boxes):
    matrices = costs(predicted, boxes).flatten(0, 1).cpu().numpy()
    chosen = np.stack([linear_sum_assignment(matrix)[1] for matrix in matrices])
    return torch.from_numpy(chosen).pin_memory().cuda(non_blocking=True)


def train(fixed, watch):
    pages = TensorDataset(torch.randn(800, 100, 64), torch.rand(800, BOXES, 4))
    loader = DataLoader(pages, batch_size=8, shuffle=True, pin_memory=True)
    match = match_together if fixed else match_each
    model = Detector().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    with watch.plain(model, optimizer) as run:
        for patches, boxes in run.steps(loader):
            patches, boxes = patches.cuda(non_blocking=True), boxes.cuda(non_blocking=True)
            predicted = model(patches)
            chosen = match(predicted.detach(), boxes).view(len(predicted), -1, BOXES, 1)
            matched = predicted.gather(2, chosen.expand(-1, -1, -1, 4))
            loss = F.l1_loss(matched, boxes.expand_as(matched))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
