"""Lightning-AI/pytorch-lightning 15900: a logger sent one request per metric until batched."""

import json
import time

import lightning
import torch
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WORDS = ("log_metrics", "log_batch", "trackinglogger", "per metric", "each metric", "round trip")
HORIZON = 24


class TrackingClient:
    def post(self, records):
        body = json.dumps(records)
        time.sleep(0.008)  # the network
        return len(body)


class TrackingLogger(Logger):
    name = "demand"
    version = 0

    def __init__(self, together):
        super().__init__()
        self.together = together
        self.client = TrackingClient()

    def log_hyperparams(self, params):
        self.client.post([dict(params)])

    def log_metrics(self, metrics, step=None):
        records = [{"key": key, "value": value, "step": step} for key, value in metrics.items()]
        if self.together:
            self.client.post(records)
        else:
            for record in records:  # cause
                self.client.post([record])  # cause


class Forecaster(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 128, num_layers=2, batch_first=True)
        self.head = nn.Linear(128, HORIZON)

    def training_step(self, batch, index):
        past, future = batch
        errors = (self.head(self.lstm(past)[0][:, -1]) - future).abs().mean(0)
        if (index + 1) % self.trainer.log_every_n_steps == 0:
            self.log_dict({f"error/hour_{h}": e for h, e in enumerate(errors.detach())})
        return errors.mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


def train(fixed, watch):
    data = TensorDataset(torch.randn(3200, 24, 8), torch.randn(3200, HORIZON))
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=watch.lightning(),
        logger=TrackingLogger(together=fixed),
        log_every_n_steps=10,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Forecaster(), DataLoader(data, batch_size=32, shuffle=True))
