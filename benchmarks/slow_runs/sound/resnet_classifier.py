"""A three-stage torchvision ResNet classifies small images in Lightning, validated each epoch."""

import lightning
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy
from torchvision.models.resnet import BasicBlock, ResNet


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=10)
        # Images this small need no fourth stage.
        self.net.layer4 = torch.nn.Identity()
        self.net.fc = torch.nn.Linear(256, 10)
        self.net.to(memory_format=torch.channels_last)
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def training_step(self, batch, index):
        images, labels = batch
        loss = F.cross_entropy(self.net(images), labels)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, index):
        images, labels = batch
        logits = self.net(images)
        self.accuracy.update(logits, labels)
        self.log("val_loss", F.cross_entropy(logits, labels))
        self.log("val_accuracy", self.accuracy)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(
            self.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4, fused=True
        )
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=2)]


def pictures(count):
    return TensorDataset(torch.randn(count, 3, 32, 32), torch.randint(10, (count,)))


def train(fixed, watch):
    loader = DataLoader(pictures(32 * 30), batch_size=32, shuffle=True)
    validation = DataLoader(pictures(128), batch_size=64)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=watch.lightning(),
    )
    trainer.fit(Classifier(), loader, validation)
