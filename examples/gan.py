"""A GAN: manual optimization with two optimizers, in a `pytorch_lightning` Trainer."""

import pytorch_lightning
import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

from fitprof import ProfilingCallback


class Gan(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 784))
        self.critic = nn.Sequential(nn.Linear(784, 512), nn.LeakyReLU(), nn.Linear(512, 1))

    def improve(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def training_step(self, real):
        for_generator, for_critic = self.optimizers()
        fake = self.generator(torch.randn(len(real), 64, device=self.device))
        wrong = softplus(self.critic(fake.detach())) + softplus(-self.critic(real))
        self.improve(for_critic, wrong.mean())
        self.improve(for_generator, softplus(-self.critic(fake)).mean())

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 2e-4) for part in (self.generator, self.critic)]


if __name__ == "__main__":
    trainer = pytorch_lightning.Trainer(max_epochs=1, logger=False, callbacks=[ProfilingCallback()])
    trainer.fit(Gan(), DataLoader(torch.rand(40 * 128, 784), batch_size=128))
