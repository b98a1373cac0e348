"""fastai/fastai 2516: a confusion matrix compared all class pairs until it was indexed instead."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WORDS = ("confusion", "bincount", "index_put")
CLASSES = 600


class ConfusionMatrix(lightning.Callback):
    def __init__(self, indexed):
        self.indexed = indexed

    def on_validation_epoch_start(self, trainer, module):
        self.counts = torch.zeros(CLASSES, CLASSES)

    def on_validation_batch_end(self, trainer, module, guesses, batch, index):
        labels = batch[1]
        if self.indexed:
            self.counts.index_put_((labels, guesses), torch.ones(len(labels)), accumulate=True)
        else:
            classes = torch.arange(CLASSES)
            hits = (labels == classes[:, None, None]) & (guesses == classes[:, None])  # cause
            self.counts += hits.sum(2, dtype=torch.float32)  # cause

    def on_validation_epoch_end(self, trainer, module):
        module.log("recall", (self.counts.diag() / self.counts.sum(1).clamp(min=1)).mean())


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(2000, 128)
        self.encoder = nn.Sequential(
            nn.Conv1d(128, 192, 3, padding=1),
            nn.ReLU(),
            nn.Conv1d(192, 192, 3, padding=1),
            nn.ReLU(),
        )
        self.head = nn.Linear(192, CLASSES)

    def forward(self, tokens):
        return self.head(self.encoder(self.words(tokens).transpose(1, 2)).mean(2))

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        return self(batch[0]).argmax(1)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3, fused=True)


def definitions(count):
    return TensorDataset(torch.randint(2000, (count, 16)), torch.randint(CLASSES, (count,)))


def train(fixed, watch):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        num_sanity_val_steps=0,
        callbacks=[ConfusionMatrix(indexed=fixed), *watch.lightning()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    training = DataLoader(definitions(64 * 32), batch_size=64, shuffle=True)
    trainer.fit(Classifier(), training, DataLoader(definitions(64 * 8), batch_size=64))
