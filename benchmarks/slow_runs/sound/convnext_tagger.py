"""The smallest timm ConvNeXt, made shallow, learns multi-label tagging in Lightning."""

import lightning
import timm
import torch
from timm.optim import param_groups_weight_decay
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

TAGS = 20


class Tagger(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = timm.create_model(
            "convnext_atto", depths=(1, 1, 2, 1), drop_path_rate=0.1, num_classes=TAGS
        )
        self.net.to(memory_format=torch.channels_last)

    def training_step(self, batch, index):
        images, tags = batch
        loss = F.binary_cross_entropy_with_logits(self.net(images), tags)
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(param_groups_weight_decay(self.net, 0.05), lr=1e-3, fused=True)


def train(fixed, watch):
    count = 16 * 50
    data = TensorDataset(torch.randn(count, 3, 64, 64), (torch.rand(count, TAGS) < 0.2).float())
    loader = DataLoader(data, batch_size=16, shuffle=True)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=watch.lightning(),
    )
    trainer.fit(Tagger(), loader)
