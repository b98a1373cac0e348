"""kozistr/pytorch_optimizer 100: Shampoo's iterated matrix roots gave way to a decomposition."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WORDS = ("shampoo", "precondition", "newton", "inverse root", "iterated_root", "matrix_power")


def iterated_root(matrix):
    """The inverse fourth root by coupled Newton steps."""
    eye = torch.eye(len(matrix), dtype=matrix.dtype)
    scale = 1 / matrix.norm()
    rest, root = matrix * scale, eye * scale**0.25
    for _ in range(100):  # cause
        factor = 1.25 * eye - 0.25 * rest  # cause
        root = root @ factor  # cause
        rest = torch.linalg.matrix_power(factor, 4) @ rest  # cause
        if (rest - eye).abs().max() < 1e-6:
            break
    return root


def decomposed_root(matrix):
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.clamp(min=1e-12) ** -0.25 @ vectors.T


class Shampoo(torch.optim.Optimizer):
    def __init__(self, parameters, lr, root, every=4):
        super().__init__(parameters, {"lr": lr})
        self.root, self.every = root, every

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            loss = closure()
        for group in self.param_groups:
            for weight in group["params"]:
                grad = weight.grad
                if grad.ndim == 2:
                    grad = self.direction(grad, self.state[weight])
                weight.add_(grad, alpha=-group["lr"])
        return loss

    def direction(self, grad, state):
        if not state:
            state.update(step=0, sums=[1e-9 * torch.eye(n).double() for n in grad.shape])
        for total, side in zip(state["sums"], (grad.double(), grad.double().T), strict=True):
            total.addmm_(side, side.T)
        if state["step"] % self.every == 0:
            state["roots"] = [self.root(total).float() for total in state["sums"]]  # cause
        state["step"] += 1
        return state["roots"][0] @ grad @ state["roots"][1]


class Mixer(lightning.LightningModule):
    def __init__(self, root):
        super().__init__()
        self.root = root
        self.embed = nn.Linear(16, 128)
        self.across_time = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))
        self.across_channels = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 128), nn.GELU()) for _ in range(3)
        )
        self.head = nn.Linear(128, 12)

    def training_step(self, batch, index):
        x = self.embed(batch[0])
        for in_time, in_channels in zip(self.across_time, self.across_channels, strict=True):
            x = x + in_time(x.mT).mT
            x = x + in_channels(x)
        return nn.functional.cross_entropy(self.head(x.mean(1)), batch[1])

    def configure_optimizers(self):
        return Shampoo(self.parameters(), 1e-2, self.root)


def train(fixed, watch):
    data = TensorDataset(torch.randn(64 * 80, 64, 16), torch.randint(12, (64 * 80,)))
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=watch.lightning(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Mixer(decomposed_root if fixed else iterated_root)
    trainer.fit(model, DataLoader(data, batch_size=64, shuffle=True))
