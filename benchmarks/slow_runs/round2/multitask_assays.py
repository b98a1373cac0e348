"""pytorch/pytorch 91846: gradients were clipped tensor by tensor until foreach kernels did it."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WORDS = ("clip", "foreach")
GPU = True
ASSAYS = 400


class LargeKernels(torch.autograd.Function):
    """Occupies the device as a full-size layer would, and twice as long for its gradient."""

    @staticmethod
    def forward(ctx, x, ms):
        ctx.ms = ms
        torch.cuda._sleep(int(ms * 1e6))
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        torch.cuda._sleep(int(2 * ctx.ms * 1e6))
        return grad, None


class Predictor(lightning.LightningModule):
    def __init__(self, foreach):
        super().__init__()
        self.foreach = foreach
        self.trunk = nn.Sequential(nn.Linear(512, 256), nn.GELU(), nn.Linear(256, 128), nn.GELU())
        self.weights = nn.ParameterList(torch.randn(128) / 128 for _ in range(ASSAYS))
        self.biases = nn.ParameterList(torch.zeros(()) for _ in range(ASSAYS))

    def configure_optimizers(self):
        self.heads = list(self.weights), list(self.biases)
        self.trained = list(self.parameters())
        return torch.optim.SGD(self.trained, 1e-2, momentum=0.9, fused=True)

    def training_step(self, batch, index):
        fingerprints, active = batch
        features = LargeKernels.apply(self.trunk(fingerprints), 6)
        logits = nn.functional.linear(features, *map(torch.stack, self.heads))
        return nn.functional.binary_cross_entropy_with_logits(logits, active)

    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_norm_(self.trained, 1.0, foreach=self.foreach)  # cause


def train(fixed, watch):
    data = TensorDataset(torch.randn(6400, 512), torch.rand(6400, ASSAYS).round())
    trainer = lightning.Trainer(
        accelerator="gpu",
        devices=1,
        max_epochs=1,
        callbacks=watch.lightning(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Predictor(foreach=fixed), DataLoader(data, batch_size=64, pin_memory=True))
