"""ramanathanlab/genslm 10: validation ran too often, and a longer interval fixed it."""

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

WORDS = (
    "val_check_interval",
    "validate less",
    "validation less",
    "validating less",
    "validation runs",
    "validation takes",
    "validation took",
    "in validation",
    "validation loop",
)


class Codons(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(69, 96)
        self.positions = nn.Parameter(torch.zeros(64, 96))
        layer = nn.TransformerEncoderLayer(96, 4, 384, 0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(96, 69)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(64))

    def loss(self, tokens):
        x = self.encoder(self.embed(tokens[:, :-1]) + self.positions, self.mask, is_causal=True)
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())

    def training_step(self, batch, index):
        return self.loss(*batch)

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


def genes(count):
    return DataLoader(TensorDataset(torch.randint(69, (count, 65))), batch_size=16)


def train(fixed, watch):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        max_epochs=1,
        val_check_interval=1.0 if fixed else 5,  # cause
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=watch.lightning(),
    )
    trainer.fit(Codons(), genes(1600), genes(256))
