"""pytorch/pytorch 26957: tiny rows were fetched and collated one by one, not a batch at a time."""

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

WORDS = (
    "__getitems__",
    "batchsampler",
    "batch sampler",
    "row by row",
    "one by one",
    "per-sample",
    "per sample",
    "whole batch",
    "collate",
)


BATCH = 4096


class Clicks(Dataset):
    def __init__(self, rows):
        self.user = torch.randint(2000, (rows,))
        self.item = torch.randint(2000, (rows,))
        self.context = torch.randn(rows, 16)
        self.clicked = (torch.rand(rows) < 0.2).float()

    def __len__(self):
        return len(self.user)

    def __getitem__(self, at):
        return self.user[at], self.item[at], self.context[at], self.clicked[at]  # cause


class Ranker(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(2000, 24), nn.Embedding(2000, 24)
        self.net = nn.Sequential(
            nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 1)
        )

    def training_step(self, batch):
        user, item, context, clicked = batch
        logits = self.net(torch.cat([self.users(user), self.items(item), context], 1))
        return F.binary_cross_entropy_with_logits(logits.squeeze(1), clicked)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def train(fixed, watch):
    data = Clicks(60 * BATCH)
    if fixed:
        loader = DataLoader(data, None, sampler=torch.randperm(len(data)).split(BATCH))
    else:
        loader = DataLoader(data, BATCH, shuffle=True)  # cause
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
    trainer.fit(Ranker(), loader)
