"""lyuwenyu/RT-DETR 680: attention built weights nobody used until need_weights=False."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WORDS = ("need_weights", "scaled_dot_product", "sdpa", "fused attention", "attention weights")
WIDTH = 64


class Layer(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.options = options
        self.attention = nn.MultiheadAttention(WIDTH, 4, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 256), nn.ReLU(), nn.Linear(256, WIDTH))
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        mixed, _ = self.attention(x, x, x, **self.options)  # cause
        x = self.first(x + mixed)
        return self.second(x + self.mlp(x))


class Locator(lightning.LightningModule):
    def __init__(self, options):
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, 4, stride=4)
        self.positions = nn.Parameter(torch.randn(400, WIDTH) * 0.02)
        self.encoder = nn.Sequential(Layer(options))
        self.head = nn.Linear(WIDTH, 10)

    def training_step(self, batch, index):
        images, points = batch
        x = self.encoder(self.patches(images).flatten(2).mT + self.positions)
        return nn.functional.l1_loss(self.head(x.mean(1)).sigmoid(), points)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


def train(fixed, watch):
    data = TensorDataset(torch.randn(440, 3, 80, 80), torch.rand(440, 10))
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=watch.lightning(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Locator({"need_weights": False} if fixed else {})
    trainer.fit(model, DataLoader(data, batch_size=8, shuffle=True))
