"""baidu-baige/LoongForge 163: no_sync missed the forward pass, so each micro-batch was reduced."""

import contextlib

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

WORDS = ("no_sync", "micro-batch", "microbatch", "micro-step", "accumulat")
RANKS = 2


ACCUMULATED = 8


def train(fixed, watch):
    layers = [nn.Linear(128, 1024), nn.GELU()]
    for _ in range(3):
        layers += [nn.Linear(1024, 1024), nn.GELU()]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers, nn.Linear(1024, 14)))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    torch.manual_seed(torch.distributed.get_rank())
    data = TensorDataset(torch.randn(80 * 8, 8, 128), torch.randn(80 * 8, 8, 14))
    with watch.plain(model, optimizer) as run:
        for index, (states, actions) in enumerate(run.steps(DataLoader(data, 8, shuffle=True))):
            last = (index + 1) % ACCUMULATED == 0
            local = contextlib.nullcontext if last else model.no_sync
            if fixed:
                with local():
                    loss = F.l1_loss(model(states), actions) / ACCUMULATED
                    loss.backward()
            else:
                loss = F.l1_loss(model(states), actions) / ACCUMULATED  # cause
                with local():  # cause
                    loss.backward()  # cause
            if last:
                optimizer.step()
                optimizer.zero_grad()
