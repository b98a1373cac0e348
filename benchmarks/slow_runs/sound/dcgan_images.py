"""A DCGAN trains its discriminator and generator in turn in a plain loop."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

LATENT, WIDTH = 100, 16


def up(inputs, outputs, stride=2, padding=1):
    return nn.Sequential(
        nn.ConvTranspose2d(inputs, outputs, 4, stride, padding, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def down(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.LeakyReLU(0.2, inplace=True),
    )


def judged(logits, target):
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, target))


def train(fixed, watch):
    generator = nn.Sequential(
        up(LATENT, 4 * WIDTH, stride=1, padding=0),
        up(4 * WIDTH, 2 * WIDTH),
        up(2 * WIDTH, WIDTH),
        nn.ConvTranspose2d(WIDTH, 3, 4, 2, 1),
        nn.Tanh(),
    )
    discriminator = nn.Sequential(
        nn.Conv2d(3, WIDTH, 4, 2, 1),
        nn.LeakyReLU(0.2, inplace=True),
        down(WIDTH, 2 * WIDTH),
        down(2 * WIDTH, 4 * WIDTH),
        nn.Conv2d(4 * WIDTH, 1, 4),
        nn.Flatten(0),
    )
    model = nn.ModuleDict({"generator": generator, "discriminator": discriminator})
    g_optimizer = torch.optim.Adam(generator.parameters(), lr=2e-4, betas=(0.5, 0.999))
    d_optimizer = torch.optim.Adam(discriminator.parameters(), lr=2e-4, betas=(0.5, 0.999))
    data = TensorDataset(torch.rand(64 * 50, 3, 32, 32) * 2 - 1)
    loader = DataLoader(data, batch_size=64, shuffle=True)

    with watch.plain(model, g_optimizer) as run:
        for step, (real,) in enumerate(run.steps(loader)):
            fake = generator(torch.randn(len(real), LATENT, 1, 1))

            d_optimizer.zero_grad()
            d_loss = judged(discriminator(real), 1) + judged(discriminator(fake.detach()), 0)
            d_loss.backward()
            d_optimizer.step()

            g_optimizer.zero_grad()
            g_loss = judged(discriminator(fake), 1)
            g_loss.backward(inputs=list(generator.parameters()))
            g_optimizer.step()

            if step % 20 == 0:
                print(f"step {step}: D {d_loss.item():.3f}, G {g_loss.item():.3f}")
