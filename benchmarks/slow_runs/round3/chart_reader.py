"""ByteDance-Seed/VeOmni 169: each layer read the longest length back, not once for all of them."""

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.varlen import varlen_attn
from torch.utils.data import DataLoader

WORDS = (".item()", "aten::item", "_local_scalar_dense", "longest", "max_seqlen")
GPU = True


class LargeKernels(torch.autograd.Function):
    """Occupies the device as the full-size layers would, twice as long on the way back."""

    @staticmethod
    def forward(context, values, nanoseconds):
        context.nanoseconds = nanoseconds
        torch.cuda._sleep(nanoseconds)
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        torch.cuda._sleep(2 * context.nanoseconds)
        return gradient, None


WIDTH, HEADS, IMAGES = 256, 4, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, hidden, bounds, longest):
        if longest is None:
            longest = max(bounds.diff().max().item(), 1)  # cause
        query, key, value = self.project(hidden).unflatten(1, (3, HEADS, -1)).unbind(1)
        attended = varlen_attn(query, key, value, bounds, bounds, longest, longest)
        hidden = hidden + self.mix(attended.flatten(1))
        return hidden + LargeKernels.apply(self.feed(hidden), 600_000)


class Reader(lightning.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.tower = nn.ModuleList(Block() for _ in range(27)).bfloat16().requires_grad_(False)
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 40))

    def training_step(self, batch):
        hidden, bounds, longest, labels = batch
        for block in self.tower:
            hidden = block(hidden, bounds, longest if self.fixed else None)
        return F.cross_entropy(self.head(hidden.float()), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.head.parameters(), fused=True)


def packed():
    lengths = torch.randint(32, 96, (IMAGES,))
    bounds = F.pad(lengths.cumsum(0), (1, 0)).int()
    patches = torch.randn(int(bounds[-1]), WIDTH).bfloat16()
    return patches, bounds, int(lengths.max()), torch.randint(40, (len(patches),))


def train(fixed, watch):
    loader = DataLoader([packed() for _ in range(80)], None, shuffle=True, pin_memory=True)
    trainer = lightning.Trainer(
        accelerator="gpu",
        devices=1,
        max_steps=80,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=watch.lightning(),
    )
    trainer.fit(Reader(fixed), loader)
