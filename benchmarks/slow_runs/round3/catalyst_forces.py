"""ulissigroup/amptorch 13: a batch grew by repeated torch.cat until it was allocated once."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

WORDS = ("torch.cat", "aten::cat", "concatenat", "preallocat", "pre-allocat", "quadratic")


ATOMS, FINGERPRINT = 12, 64


def collate(structures, fixed):
    fingerprints, derivatives, forces = zip(*structures, strict=True)
    if fixed:
        joined = torch.empty(len(derivatives), *derivatives[0].shape)
        for index, derivative in enumerate(derivatives):
            joined[index] = derivative
    else:
        joined = torch.empty(0, *derivatives[0].shape)
        for derivative in derivatives:
            joined = torch.cat([joined, derivative[None]])  # cause
    return torch.stack(fingerprints), joined, torch.stack(forces)


def train(fixed, watch):
    model = nn.Sequential(
        nn.Linear(FINGERPRINT, 384), nn.Tanh(), nn.Linear(384, 384), nn.Tanh(), nn.Linear(384, 1)
    )
    optimizer = torch.optim.Adam(model.parameters())
    data = TensorDataset(
        torch.randn(640, ATOMS, FINGERPRINT),
        torch.randn(640, ATOMS * FINGERPRINT, ATOMS * 3),
        torch.randn(640, ATOMS * 3),
    )
    sampler = torch.utils.data.RandomSampler(data, num_samples=60 * 96)
    loader = DataLoader(data, 96, sampler=sampler, collate_fn=lambda rows: collate(rows, fixed))
    with watch.plain(model, optimizer) as run:
        for fingerprints, derivatives, forces in run.steps(loader):
            energy = model(fingerprints.requires_grad_()).sum()
            (slopes,) = torch.autograd.grad(energy, fingerprints, create_graph=True)
            predicted = -(slopes.flatten(1)[:, None] @ derivatives).squeeze(1)
            loss = F.mse_loss(predicted, forces)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
