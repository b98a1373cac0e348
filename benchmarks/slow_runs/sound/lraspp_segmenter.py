"""The torchvision LR-ASPP on MobileNetV3 learns semantic segmentation in Lightning."""

import lightning
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import mobilenet_v3_small
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.segmentation import LRASPP

CLASSES, SIZE, BATCH, STEPS = 5, 64, 8, 50


class Segmenter(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        features = mobilenet_v3_small(dilated=True).features
        backbone = IntermediateLayerGetter(features, {"3": "low", "12": "high"})
        self.net = LRASPP(backbone, low_channels=24, high_channels=576, num_classes=CLASSES)
        self.net.to(memory_format=torch.channels_last)

    def training_step(self, batch, index):
        images, masks = batch
        loss = F.cross_entropy(self.net(images)["out"], masks, ignore_index=255)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(
            self.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4, fused=True
        )
        schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, STEPS, power=0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def train(fixed, watch):
    images = torch.randn(BATCH * STEPS, 3, SIZE, SIZE)
    masks = torch.randint(CLASSES, (BATCH * STEPS, SIZE, SIZE))
    loader = DataLoader(TensorDataset(images, masks), batch_size=BATCH, shuffle=True)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=watch.lightning(),
    )
    trainer.fit(Segmenter(), loader)
