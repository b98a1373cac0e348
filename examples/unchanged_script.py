"""A script that knows nothing of fitprof. Profile it from outside:

FITPROF=1 python unchanged_script.py
FITPROF="wait=1,active=5" python unchanged_script.py
"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(lightning.LightningModule):
    def __init__(self, width: int = 512):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(256, width), nn.GELU(), nn.Linear(width, 1))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def test_step(self, batch):
        self.log("test_loss", self.training_step(batch))

    def train_dataloader(self):
        return batches()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def batches():
    inputs = torch.randn(50 * 128, 256)
    return DataLoader(TensorDataset(inputs, inputs.mean(1, keepdim=True)), batch_size=128)


if __name__ == "__main__":
    lightning.Trainer(max_epochs=1, logger=False).fit(Regressor())
