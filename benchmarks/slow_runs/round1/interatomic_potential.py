"""metatensor/metatrain 1271: workers were forked anew each short epoch until made persistent."""

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

WORDS = (
    "persistent_workers",
    "persistent workers",
    "respawn",
    "workers restart",
    "restarts its workers",
    "starting workers",
    "worker startup",
    "worker start-up",
)


class Potential(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.register_buffer("centres", torch.linspace(0, 5, 32))
        self.pairs = nn.Sequential(nn.Linear(32, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU())
        self.atoms = nn.Sequential(nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 1))

    def training_step(self, batch, index):
        positions, energies = batch
        distances = torch.cdist(positions, positions)
        basis = 1 / (1 + 16 * (distances[..., None] - self.centres) ** 2)
        predicted = self.atoms(self.pairs(basis).mean(2)).sum((1, 2))
        return F.mse_loss(predicted, energies)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


def train(fixed, watch):
    structures = TensorDataset(3 * torch.rand(100, 32, 3), torch.randn(100))
    loader = DataLoader(
        structures,
        batch_size=20,
        shuffle=True,
        num_workers=2,
        persistent_workers=fixed,  # cause
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        max_epochs=20,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=watch.lightning(),
    )
    trainer.fit(Potential(), loader)
