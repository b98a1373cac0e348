"""lucidrains/x-transformers 355: an `if mask.any()` stalled each layer until it was dropped."""

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

WORDS = (
    ".any()",
    "__bool__",
    "is_nonzero",
    "synchroniz",
    "synchronis",
    "host sync",
    "waits for the gpu",
    "wait for the gpu",
)
GPU = True


class LargeKernels(torch.autograd.Function):
    """Stands for the device time of a full-size layer."""

    @staticmethod
    def forward(ctx, x, nanoseconds):
        ctx.nanoseconds = nanoseconds
        torch.cuda._sleep(nanoseconds)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        torch.cuda._sleep(2 * ctx.nanoseconds)
        return gradient, None


class Layer(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.first, self.second = nn.LayerNorm(256), nn.LayerNorm(256)
        self.qkv, self.out = nn.Linear(256, 768), nn.Linear(256, 256)
        self.mlp = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))

    def forward(self, x, mask):
        q, k, v = self.qkv(self.first(x)).unflatten(2, (3, 4, 64)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, mask)
        attended = LargeKernels.apply(attended, 350_000)
        empty = ~mask.any(-1, keepdim=True)
        if self.fixed or empty.any():  # cause
            attended = attended.masked_fill(empty, 0.0)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.second(x))


class Probe(lightning.LightningModule):
    """Trains the last two layers of a deep encoder."""

    def __init__(self, fixed):
        super().__init__()
        self.embed = nn.Embedding(25, 256).requires_grad_(False)
        self.layers = nn.ModuleList(Layer(fixed) for _ in range(48))
        self.layers[:-2].requires_grad_(False)
        self.head = nn.Linear(256, 8)

    def training_step(self, batch, index):
        residues, labels = batch
        mask = (residues > 0)[:, None, None]
        x = self.embed(residues)
        for layer in self.layers:
            x = layer(x, mask)
        return F.cross_entropy(self.head(x[:, 0]), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], fused=True)


def train(fixed, watch):
    proteins = TensorDataset(torch.randint(25, (3200, 128)), torch.randint(8, (3200,)))
    trainer = lightning.Trainer(
        accelerator="cuda",
        devices=1,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=watch.lightning(),
    )
    trainer.fit(Probe(fixed), DataLoader(proteins, batch_size=32, shuffle=True, pin_memory=True))
