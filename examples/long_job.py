"""A job whose storage becomes slow in mid-run. It resumes from its last checkpoint.

The storage is simulated: reading a sample is slow while a file named `slow_storage` exists.
"""

import os
import time

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset

from fitprof import ProfilingCallback


class Samples(Dataset):
    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        if os.path.exists("slow_storage"):
            time.sleep(0.006)
        return torch.randn(1024), index % 10


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 10)
        )

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


if __name__ == "__main__":
    torch.set_num_threads(1)
    checkpoints = ModelCheckpoint("checkpoints", every_n_train_steps=400, save_last=True)
    trainer = lightning.Trainer(
        max_steps=1000,
        logger=False,
        enable_progress_bar=False,
        callbacks=[ProfilingCallback(), checkpoints],
    )
    trainer.fit(Classifier(), DataLoader(Samples(), 32, num_workers=1), ckpt_path="last")
