"""naoto0804/pytorch-AdaIN 3: the fixed encoder got gradients until requires_grad was turned off."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

WORDS = (
    "requires_grad",
    "freeze",
    "frozen",
    "not in the optimizer",
    "no optimizer",
    "never updated",
    "unused gradients",
)


def moments(features):
    mean = features.mean((2, 3), keepdim=True)
    return mean, ((features - mean).square().mean((2, 3), keepdim=True) + 1e-5).sqrt()


class Stylizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, 2, 1),
            nn.ReLU(),
            nn.Conv2d(64, 64, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(64, 96, 3, 2, 1),
        )
        self.decoder = nn.Sequential(
            nn.Conv2d(96, 64, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(64, 48, 3, padding=1),
            nn.PixelShuffle(4),
        )

    def forward(self, content, style):
        content, style = self.encoder(content), self.encoder(style)  # cause
        (mean, spread), (style_mean, style_spread) = moments(content), moments(style)
        target = (content - mean) / spread * style_spread + style_mean
        result = self.encoder(self.decoder(target))
        mean, spread = moments(result)
        style_loss = F.mse_loss(mean, style_mean) + F.mse_loss(spread, style_spread)
        return F.mse_loss(result, target) + 10 * style_loss


def train(fixed, watch):
    model = Stylizer()
    if fixed:
        model.encoder.requires_grad_(False)
    optimizer = torch.optim.Adam(model.decoder.parameters(), 1e-4)  # cause
    data = TensorDataset(torch.rand(480, 3, 32, 32), torch.rand(480, 3, 32, 32))
    with watch.plain(model, optimizer) as run:
        for content, style in run.steps(DataLoader(data, 8, shuffle=True)):
            loss = model(content, style)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
