"""roboflow/rf-detr 1409: one optimizer group per tensor undid batching until they were merged."""

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

WORDS = ("param_group", "param group", "parameter group", "group per", "groups of parameters")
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


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before_patches = nn.LayerNorm(256)
        self.patches = nn.Conv1d(16, 16, 1)
        self.before_channels = nn.LayerNorm(256)
        self.channels = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))

    def forward(self, x):
        x = x + self.patches(self.before_patches(x))
        return LargeKernels.apply(x + self.channels(self.before_channels(x)), 400_000)


class Mixer(lightning.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.stem = nn.Linear(192, 256)
        self.stages = nn.Sequential(
            *(nn.Sequential(*(Block() for _ in range(8))) for _ in range(4))
        )
        self.head = nn.Linear(256, 100)

    def training_step(self, batch, index):
        patches, labels = batch
        return F.cross_entropy(self.head(self.stages(self.stem(patches)).mean(1)), labels)

    def configure_optimizers(self):
        groups = {}
        for depth, part in enumerate([self.head, *reversed(self.stages), self.stem]):
            for name, parameter in part.named_parameters():
                decay = 0.05 if parameter.ndim > 1 else 0.0
                key = (depth, decay) if self.fixed else (depth, name)  # cause
                group = {"params": [], "lr": 1e-3 * 0.8**depth, "weight_decay": decay}
                groups.setdefault(key, group)["params"].append(parameter)
        return torch.optim.AdamW(list(groups.values()), foreach=True)


def train(fixed, watch):
    images = TensorDataset(torch.randn(3200, 16, 192), torch.randint(100, (3200,)))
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
    trainer.fit(Mixer(fixed), DataLoader(images, batch_size=32, shuffle=True, pin_memory=True))
