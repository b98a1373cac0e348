"""A loop of your own, in plain PyTorch. Wrap the loader, and hooks find the rest."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fitprof

if __name__ == "__main__":
    inputs = torch.randn(25 * 128, 256)
    loader = DataLoader(TensorDataset(inputs, inputs.mean(1, keepdim=True)), batch_size=128)
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 1))
    optimizer = torch.optim.AdamW(model.parameters())

    with fitprof.Profiler(model, optimizer) as profiler:
        for _ in range(2):
            for x, y in profiler.steps(loader):
                nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()

    print("A step takes", profiler.profile.metrics()["profile/step/total_ms"], "ms")
