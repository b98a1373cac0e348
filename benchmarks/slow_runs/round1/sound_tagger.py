"""analogdevicesinc/ai8x-training 233: mAP was computed after each batch, not only when needed."""

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MultilabelAveragePrecision

WORDS = (
    "averageprecision",
    "average_precision",
    "average precision",
    "precision_recall_curve",
    ".compute",
    "compute()",
    "torchmetrics",
)


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class Tagger(lightning.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.features = nn.Sequential(block(1, 32), block(32, 64), block(64, 128))
        self.head = nn.Linear(128, 50)
        self.score = MultilabelAveragePrecision(50, validate_args=False)

    def training_step(self, batch, index):
        spectrograms, tags = batch
        logits = self.head(self.features(spectrograms).mean((2, 3)))
        self.score.update(logits.detach().sigmoid(), tags)
        if not self.fixed:
            self.log("running_map", self.score.compute())  # cause
        return F.binary_cross_entropy_with_logits(logits, tags.float())

    def on_train_epoch_end(self):
        self.log("map", self.score.compute())
        self.score.reset()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


def train(fixed, watch):
    clips = TensorDataset(torch.randn(3840, 1, 40, 64), (torch.rand(3840, 50) < 0.3).long())
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=watch.lightning(),
    )
    trainer.fit(Tagger(fixed), DataLoader(clips, batch_size=32, shuffle=True))
