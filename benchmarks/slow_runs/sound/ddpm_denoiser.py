"""A time-conditioned residual U-Net learns to predict diffusion noise in a plain loop."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

TIMESTEPS, EMBEDDING = 1000, 64


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first = nn.Sequential(
            nn.GroupNorm(8, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)
        )
        self.time = nn.Linear(EMBEDDING, outputs)
        self.second = nn.Sequential(
            nn.GroupNorm(8, outputs), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, padding=1)
        )
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, time):
        return self.second(self.first(x) + self.time(time)[:, :, None, None]) + self.skip(x)


class Denoiser(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        half = EMBEDDING // 2
        self.register_buffer("frequencies", (-math.log(10000) * torch.arange(half) / half).exp())
        self.time = nn.Sequential(nn.Linear(EMBEDDING, EMBEDDING), nn.SiLU())
        self.stem = nn.Conv2d(1, width, 3, padding=1)
        self.down = Block(width, width)
        self.shrink = nn.Conv2d(width, 2 * width, 3, 2, 1)
        self.middle = Block(2 * width, 2 * width)
        self.grow = nn.ConvTranspose2d(2 * width, width, 2, 2)
        self.up = Block(2 * width, width)
        self.head = nn.Sequential(
            nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, 1, 3, padding=1)
        )

    def forward(self, images, timesteps):
        angles = timesteps[:, None] * self.frequencies
        time = self.time(torch.cat([angles.sin(), angles.cos()], dim=1))
        skip = self.down(self.stem(images), time)
        x = self.grow(self.middle(self.shrink(skip), time))
        return self.head(self.up(torch.cat([x, skip], dim=1), time))


def train(fixed, watch):
    model = Denoiser()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
    kept = (1 - torch.linspace(1e-4, 0.02, TIMESTEPS)).cumprod(0).view(-1, 1, 1, 1)
    signal, spread = kept.sqrt(), (1 - kept).sqrt()
    data = TensorDataset(torch.rand(32 * 60, 1, 16, 16) * 2 - 1)
    loader = DataLoader(data, batch_size=32, shuffle=True)

    with watch.plain(model, optimizer) as run:
        for step, (images,) in enumerate(run.steps(loader)):
            timesteps = torch.randint(TIMESTEPS, (len(images),))
            noise = torch.randn_like(images)
            noisy = signal[timesteps] * images + spread[timesteps] * noise
            loss = F.mse_loss(model(noisy, timesteps), noise)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if step % 20 == 0:
                print(f"step {step}: loss {loss.item():.4f}")
