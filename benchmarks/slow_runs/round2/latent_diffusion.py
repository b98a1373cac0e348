"""huggingface/diffusers 6076: a frozen VAE encoded the same images until latents were cached."""

from itertools import pairwise

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WORDS = ("frozen", "vae", "cache the latents", "cache latents", "precompute", "pre-compute")


def convolutions(*widths, stride=1):
    layers = []
    for before, after in pairwise(widths):
        layers += [nn.Conv2d(before, after, 3, stride, padding=1), nn.SiLU()]
    return nn.Sequential(*layers[:-1])


class LatentDiffusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.vae = nn.Sequential(
            convolutions(3, 24, 24), nn.SiLU(), convolutions(24, 48, 64, 8, stride=2)
        ).requires_grad_(False)
        self.denoiser = convolutions(5, 128, 128, 128, 4)

    def forward(self, moments):
        mean, log_variance = moments.chunk(2, 1)
        latents = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        noise, level = torch.randn_like(latents), torch.rand(len(latents), 1, 1, 1)
        noisy = torch.cat([latents.lerp(noise, level), level.expand(-1, 1, 8, 8)], 1)
        return nn.functional.mse_loss(self.denoiser(noisy), noise - latents)


def train(fixed, watch):
    model = LatentDiffusion()
    optimizer = torch.optim.AdamW(model.denoiser.parameters(), 1e-4)
    examples = torch.randn(160, 3, 64, 64)
    if fixed:
        examples = torch.cat([model.vae(part) for part in examples.split(16)])
    loader = DataLoader(TensorDataset(examples), batch_size=16, shuffle=True)
    with watch.plain(model, optimizer) as run:
        for _ in range(8):
            for (batch,) in run.steps(loader):
                if not fixed:
                    batch = model.vae(batch)  # cause
                loss = model(batch)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
