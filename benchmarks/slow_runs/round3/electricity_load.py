"""unit8co/darts 572: the series made the model train in float64 until it was cast to float32."""

import lightning
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

WORDS = ("float64", "double precision", "fp64", "float32")


PAST, FUTURE = 168, 24


class Windows(Dataset):
    def __init__(self, series):
        self.series = torch.from_numpy(series)

    def __len__(self):
        return len(self.series) - PAST - FUTURE

    def __getitem__(self, start):
        window = self.series[start : start + PAST + FUTURE]
        return window[:PAST], window[PAST:]


class Forecaster(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layers = [nn.Conv1d(2, 64, 5, 2), nn.ReLU()]
        for _ in range(4):
            layers += [nn.Conv1d(64, 64, 5, padding=2), nn.ReLU()]
        self.net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 82, FUTURE))

    def training_step(self, batch):
        past, future = batch
        return F.l1_loss(self.net(past.mT), future[..., 0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def train(fixed, watch):
    hours = np.arange(8000)
    load = np.sin(hours * np.pi / 12) + np.random.default_rng(0).normal(0, 0.1, len(hours))
    series = np.stack([load, hours // 24 % 7 > 4], 1)
    if fixed:
        series = series.astype(np.float32)
    data = Windows(series)
    model = Forecaster().to(data.series.dtype)  # cause
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        max_steps=60,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=watch.lightning(),
    )
    trainer.fit(model, DataLoader(data, 40, shuffle=True))
