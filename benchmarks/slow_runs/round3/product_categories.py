"""Lightning-AI/torchmetrics 1413: deterministic=True sent macro F1 down a slow way of counting."""

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassF1Score

WORDS = ("deterministic", "bincount", "f1score", "f1 score", "torchmetrics")


CLASSES = 150


class Categories(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(384, 1024),
            nn.GELU(),
            nn.Linear(1024, 1024),
            nn.GELU(),
            nn.Linear(1024, CLASSES),
        )
        self.f1 = MulticlassF1Score(CLASSES, average="macro")

    def training_step(self, batch):
        features, categories = batch
        logits = self.net(features)
        self.f1.update(logits.detach(), categories)  # cause
        return F.cross_entropy(logits, categories)

    def on_train_epoch_end(self):
        self.log("f1", self.f1.compute())
        self.f1.reset()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


def train(fixed, watch):
    data = TensorDataset(torch.randn(60 * 192, 384), torch.randint(CLASSES, (60 * 192,)))
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        max_steps=60,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=watch.lightning(),
        deterministic=not fixed,
    )
    trainer.fit(Categories(), DataLoader(data, 192, shuffle=True))
