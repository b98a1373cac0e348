"""Neural collaborative filtering predicts clicks from users and items in Lightning."""

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

USERS, ITEMS, BATCH = 943, 1682, 2048


class NeuMF(lightning.LightningModule):
    def __init__(self, factors=64, width=256):
        super().__init__()
        self.user_factors = nn.Embedding(USERS, factors)
        self.item_factors = nn.Embedding(ITEMS, factors)
        self.user_features = nn.Embedding(USERS, width)
        self.item_features = nn.Embedding(ITEMS, width)
        self.tower = nn.Sequential(
            nn.Linear(2 * width, 512),
            nn.ReLU(),
            nn.Linear(512, 256),
            nn.ReLU(),
            nn.Linear(256, factors),
            nn.ReLU(),
        )
        self.head = nn.Linear(2 * factors, 1)

    def forward(self, users, items):
        product = self.user_factors(users) * self.item_factors(items)
        deep = self.tower(torch.cat([self.user_features(users), self.item_features(items)], dim=1))
        return self.head(torch.cat([product, deep], dim=1)).squeeze(1)

    def training_step(self, batch, index):
        users, items, clicks = batch
        loss = F.binary_cross_entropy_with_logits(self(users, items), clicks)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3, fused=True)


def train(fixed, watch):
    count = BATCH * 70
    clicks = (torch.rand(count) < 0.2).float()
    data = TensorDataset(torch.randint(USERS, (count,)), torch.randint(ITEMS, (count,)), clicks)
    # Each batch is one lookup in the tensors.
    batches = BatchSampler(RandomSampler(data), BATCH, drop_last=True)
    loader = DataLoader(data, sampler=batches, batch_size=None)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=watch.lightning(),
    )
    trainer.fit(NeuMF(), loader)
