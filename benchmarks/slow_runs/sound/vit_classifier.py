"""A small timm Vision Transformer classifies images in Lightning with a one-cycle schedule."""

import lightning
import timm
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = timm.create_model(
            "vit_tiny_patch16_224", img_size=32, patch_size=8, depth=4, num_classes=100
        )

    def training_step(self, batch, index):
        images, labels = batch
        loss = F.cross_entropy(self.net(images), labels, label_smoothing=0.1)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.05, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, max_lr=5e-4, total_steps=self.trainer.estimated_stepping_batches
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def train(fixed, watch):
    count = 32 * 60
    data = TensorDataset(torch.randn(count, 3, 32, 32), torch.randint(100, (count,)))
    loader = DataLoader(data, batch_size=32, shuffle=True)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=watch.lightning(),
    )
    trainer.fit(Classifier(), loader)
