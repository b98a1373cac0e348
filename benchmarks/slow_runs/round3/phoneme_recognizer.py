"""rwth-i6/returnn 1479: a memory watcher parsed every mapping of the process, far too often."""

import lightning
import psutil
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

WORDS = ("psutil", "memory_maps", "smaps", "memorywatch", "memory watcher", "memory monitor")


class Recognizer(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layers = [nn.Conv1d(80, 192, 5, 2, 2), nn.GELU()]
        for _ in range(3):
            layers += [nn.Conv1d(192, 192, 5, padding=2), nn.GELU()]
        self.net = nn.Sequential(*layers, nn.Conv1d(192, 48, 1))

    def training_step(self, batch):
        frames, phonemes = batch
        return F.cross_entropy(self.net(frames), phonemes)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


class MemoryWatch(lightning.Callback):
    def __init__(self, fixed):
        self.fixed = fixed
        self.process = psutil.Process()
        self.peak = 0

    def on_train_batch_end(self, *_):
        if self.fixed:
            resident = self.process.memory_info().rss
        else:
            resident = sum(region.rss for region in self.process.memory_maps())  # cause
        self.peak = max(self.peak, resident)


def train(fixed, watch):
    data = TensorDataset(torch.randn(720, 80, 120), torch.randint(48, (720, 60)))
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        max_steps=60,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[MemoryWatch(fixed), *watch.lightning()],
    )
    trainer.fit(Recognizer(), DataLoader(data, 8, shuffle=True))
