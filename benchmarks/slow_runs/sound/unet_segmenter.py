"""A U-Net learns binary masks in Lightning with a Dice term, validated each epoch."""

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


def double_conv(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
        nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def dice(logits, masks):
    predicted = logits.sigmoid()
    return (2 * (predicted * masks).sum() + 1) / (predicted.sum() + masks.sum() + 1)


class UNet(lightning.LightningModule):
    def __init__(self, width=16):
        super().__init__()
        self.down1 = double_conv(3, width)
        self.down2 = double_conv(width, 2 * width)
        self.middle = double_conv(2 * width, 4 * width)
        self.grow2 = nn.ConvTranspose2d(4 * width, 2 * width, 2, stride=2)
        self.up2 = double_conv(4 * width, 2 * width)
        self.grow1 = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.up1 = double_conv(2 * width, width)
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, images):
        skip1 = self.down1(images)
        skip2 = self.down2(F.max_pool2d(skip1, 2))
        x = self.middle(F.max_pool2d(skip2, 2))
        x = self.up2(torch.cat([self.grow2(x), skip2], dim=1))
        return self.head(self.up1(torch.cat([self.grow1(x), skip1], dim=1)))

    def training_step(self, batch, index):
        images, masks = batch
        logits = self(images)
        loss = F.binary_cross_entropy_with_logits(logits, masks) + 1 - dice(logits, masks)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, index):
        images, masks = batch
        self.log("val_dice", dice(self(images), masks))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def scans(count):
    images = torch.randn(count, 3, 32, 32)
    return TensorDataset(images, (F.avg_pool2d(images[:, :1], 5, 1, 2) > 0).float())


def train(fixed, watch):
    model = UNet().to(memory_format=torch.channels_last)
    loader = DataLoader(scans(16 * 24), batch_size=16, shuffle=True)
    validation = DataLoader(scans(48), batch_size=16)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=watch.lightning(),
    )
    trainer.fit(model, loader, validation)
