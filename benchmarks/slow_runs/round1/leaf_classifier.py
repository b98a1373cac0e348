"""wandb/wandb 2268: histograms of every weight were logged too often, so the interval went up."""

import lightning
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

WORDS = ("histogram", "watchweights")


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(block(3, 32), block(32, 64), block(64, 128), block(128, 256))
        self.head = nn.Linear(256, 12)

    def training_step(self, batch, index):
        images, labels = batch
        loss = F.cross_entropy(self.head(self.features(images).mean((2, 3))), labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


class WatchWeights(lightning.Callback):
    def __init__(self, every):
        self.every = every

    def on_before_optimizer_step(self, trainer, module, optimizer):
        step = trainer.global_step
        if step % self.every:
            return
        writer = trainer.logger.experiment
        for name, parameter in module.named_parameters():
            writer.add_histogram(f"weights/{name}", parameter, step)  # cause
            writer.add_histogram(f"gradients/{name}", parameter.grad, step)  # cause


def train(fixed, watch):
    leaves = TensorDataset(torch.randn(1600, 3, 48, 48), torch.randint(12, (1600,)))
    weights = WatchWeights(every=1000 if fixed else 1)  # cause
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        max_epochs=2,
        logger=TensorBoardLogger("logs"),
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[weights, *watch.lightning()],
    )
    trainer.fit(Classifier(), DataLoader(leaves, batch_size=32, shuffle=True))
