"""unslothai/unsloth-zoo 1248: bincount stalled each expert layer, and scatter_add_ did not."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WORDS = ("bincount", "scatter_add", "tokens_per_expert")
GPU = True
WIDTH, EXPERTS = 64, 8


class LargeKernels(torch.autograd.Function):
    """Occupies the device as a full-size layer would, and twice as long for its gradient."""

    @staticmethod
    def forward(ctx, x, ms):
        ctx.ms = ms
        torch.cuda._sleep(int(ms * 1e6))
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        torch.cuda._sleep(int(2 * ctx.ms * 1e6))
        return grad, None


class ExpertLayer(nn.Module):
    def __init__(self, scatter):
        super().__init__()
        self.scatter = scatter
        self.norm = nn.LayerNorm(WIDTH)
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / WIDTH)

    def tokens_per_expert(self, chosen):
        if self.scatter:
            return chosen.new_zeros(EXPERTS).scatter_add_(0, chosen, torch.ones_like(chosen))
        return torch.bincount(chosen, minlength=EXPERTS)  # cause

    def forward(self, x):
        normed = self.norm(x)
        odds = self.router(normed).softmax(1)
        weight, chosen = odds.max(1)
        balance = (self.tokens_per_expert(chosen) / len(x) * odds.mean(0)).sum()
        outputs = nn.functional.gelu(normed @ self.experts)
        picked = outputs.gather(0, chosen[None, :, None].expand(1, -1, WIDTH))[0]
        return x + weight[:, None] * LargeKernels.apply(picked, 0.1), balance


class Recognizer(lightning.LightningModule):
    def __init__(self, scatter):
        super().__init__()
        self.front_end = nn.Linear(80, WIDTH)
        self.layers = nn.ModuleList(ExpertLayer(scatter) for _ in range(16))
        self.head = nn.Linear(WIDTH, 40)

    def training_step(self, batch, index):
        frames, phones = batch
        x = LargeKernels.apply(self.front_end(frames.flatten(0, 1)), 8)
        balances = []
        for layer in self.layers:
            x, balance = layer(x)
            balances.append(balance)
        loss = nn.functional.cross_entropy(self.head(x), phones.flatten())
        return loss + 0.01 * torch.stack(balances).sum()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3, fused=True)


def train(fixed, watch):
    data = TensorDataset(torch.randn(1600, 50, 80), torch.randint(40, (1600, 50)))
    trainer = lightning.Trainer(
        accelerator="gpu",
        devices=1,
        max_epochs=1,
        callbacks=watch.lightning(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Recognizer(scatter=fixed), DataLoader(data, batch_size=16, pin_memory=True))
