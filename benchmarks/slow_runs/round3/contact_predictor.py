"""SeonghwanSeo/kfold 195: logged norms were taken tensor by tensor until they were batched."""

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

WORDS = (
    "_foreach_norm",
    "foreach",
    "get_total_norm",
    "gradient norm",
    "grad norm",
    "grad_norm",
    "per-parameter",
    "per parameter",
    "tensor by tensor",
)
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


def norm_of(tensors, fixed):
    if fixed:
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)))
    total = 0
    for tensor in tensors:  # cause
        total = total + tensor.float().pow(2).sum()  # cause
    return total.sqrt()


class Contacts(lightning.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.embedding = nn.Embedding(21, 128)
        self.trunk = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128))
            for _ in range(20)
        )

    def training_step(self, batch):
        residues, contacts = batch
        hidden = self.embedding(residues)
        for block in self.trunk:
            hidden = hidden + block(hidden)
        hidden = LargeKernels.apply(hidden, 6_000_000)
        return F.binary_cross_entropy_with_logits(hidden @ hidden.mT, contacts.float())

    @torch.no_grad()
    def on_before_optimizer_step(self, optimizer):
        for name, part in (("model", self), ("trunk", self.trunk)):
            weights = list(part.parameters())
            gradients = [weight.grad for weight in weights]
            self.log(f"{name}/weights", norm_of(weights, self.fixed))  # cause
            self.log(f"{name}/gradients", norm_of(gradients, self.fixed))  # cause

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)


def train(fixed, watch):
    data = TensorDataset(torch.randint(21, (960, 96)), torch.rand(960, 96, 96) < 0.05)
    trainer = lightning.Trainer(
        accelerator="gpu",
        devices=1,
        max_steps=60,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=watch.lightning(),
    )
    trainer.fit(Contacts(fixed), DataLoader(data, 16, shuffle=True, pin_memory=True))
