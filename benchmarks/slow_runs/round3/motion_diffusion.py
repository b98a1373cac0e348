"""lucidrains/ema-pytorch 5: the averaged weights were updated on the CPU, not on the device."""

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

WORDS = (
    "moving average",
    "ema update",
    "ema weights",
    "ema model",
    "averaged weights",
    "weightaverage",
    "device-to-host",
    "device to host",
    "keep it on the gpu",
)
GPU = True


class LargeKernels(torch.autograd.Function):
    """Occupies the device as the full-size layers would, twice as long on the way back."""

    @staticmethod
    def forward(context, values, nanoseconds):
        context.nanoseconds = nanoseconds
        torch.cuda._sleep(nanoseconds)
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        torch.cuda._sleep(2 * context.nanoseconds)
        return gradient, None


class Denoiser(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(66, 1024)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(1024), nn.Linear(1024, 1024), nn.SiLU(), nn.Linear(1024, 1024)
            )
            for _ in range(8)
        )
        self.head = nn.Linear(1024, 66)

    def training_step(self, batch):
        (poses,) = batch
        noise = torch.randn_like(poses)
        level = torch.rand(len(poses), 1, 1, device=self.device)
        hidden = self.stem(torch.lerp(poses, noise, level))
        for block in self.blocks:
            hidden = hidden + LargeKernels.apply(block(hidden), 1_000_000)
        return F.mse_loss(self.head(hidden), noise - poses)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)


class WeightAverage(lightning.Callback):
    def __init__(self, device):
        self.device = device

    def on_train_start(self, trainer, module):
        self.average = [
            torch.zeros_like(weight, device=self.device) for weight in module.parameters()
        ]

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        current = [weight.to(self.device) for weight in module.parameters()]  # cause
        torch._foreach_lerp_(self.average, current, 0.001)  # cause


def train(fixed, watch):
    average = WeightAverage("cuda" if fixed else "cpu")
    trainer = lightning.Trainer(
        accelerator="gpu",
        devices=1,
        max_steps=60,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[average, *watch.lightning()],
    )
    data = TensorDataset(torch.randn(60 * 32, 40, 66))
    trainer.fit(Denoiser(), DataLoader(data, 32, shuffle=True, pin_memory=True))
