"""kornia/kornia 2383: SSIM blurred with a full 2D window, and two 1D passes were much faster."""

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

WORDS = ("separable", "ssim", "blur")


class SSIMLoss(nn.Module):
    def __init__(self, separable, size=15, sigma=2.0):
        super().__init__()
        self.separable = separable
        line = torch.softmax(-((torch.arange(size) - size // 2) ** 2) / (2 * sigma**2), 0)
        self.register_buffer("row", line.view(1, 1, 1, -1).repeat(15, 1, 1, 1))
        self.register_buffer("column", self.row.transpose(2, 3).contiguous())
        self.register_buffer("window", self.row * self.column)

    def blur(self, x):
        if self.separable:
            x = F.conv2d(x, self.row, padding="same", groups=15)
            return F.conv2d(x, self.column, padding="same", groups=15)
        return F.conv2d(x, self.window, padding="same", groups=15)  # cause

    def forward(self, x, y):
        mx, my, xx, yy, xy = self.blur(torch.cat([x, y, x * x, y * y, x * y], 1)).chunk(5, 1)
        luminance = (2 * mx * my + 1e-4) / (mx**2 + my**2 + 1e-4)
        structure = (2 * (xy - mx * my) + 9e-4) / (xx - mx**2 + yy - my**2 + 9e-4)
        return 1 - (luminance * structure).mean()


class Denoiser(lightning.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 3, 3, padding=1),
        )
        self.criterion = SSIMLoss(separable=fixed)

    def training_step(self, batch, index):
        noisy, clean = batch
        return self.criterion(noisy - self.net(noisy), clean)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


def train(fixed, watch):
    clean = torch.rand(480, 3, 48, 48)
    patches = TensorDataset(clean + 0.1 * torch.randn_like(clean), clean)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=watch.lightning(),
    )
    trainer.fit(Denoiser(fixed), DataLoader(patches, batch_size=8, shuffle=True))
