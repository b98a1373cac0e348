"""deepmodeling/deepmd-kit 3421: constants in the loss were made device tensors, which blocked."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

WORDS = (
    "torch.tensor(",
    "constant",
    "register_buffer",
    "python scalar",
    "python number",
    "host-to-device",
    "host to device",
)
GPU = True


class LargeKernels(torch.autograd.Function):
    """Occupies the device as the full-size layers would, twice as long on the way back."""

    @staticmethod
    def forward(context, values, nanoseconds):
        context.nanoseconds = nanoseconds
        torch.cuda._sleep(nanoseconds)
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        torch.cuda._sleep(2 * context.nanoseconds)
        return gradient, None


WEIGHTS = [1 / (1 + index) for index in range(16)]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(64, 512), nn.SiLU(), nn.Linear(512, 512))
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(512, 128), nn.SiLU(), nn.Linear(128, 1)) for _ in WEIGHTS
        )

    def forward(self, atoms):
        return LargeKernels.apply(self.trunk(atoms), 6_000_000).sum(1)


def property_loss(model, features, targets, fixed):
    total = 0
    for head, target, weight in zip(model.heads, targets.unbind(1), WEIGHTS, strict=True):
        if not fixed:
            weight = torch.tensor(weight, device=features.device)  # cause
        total = total + weight * F.smooth_l1_loss(head(features).squeeze(1), target)
    return total


def train(fixed, watch):
    model = Model().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    data = TensorDataset(torch.randn(80 * 32, 24, 64), torch.randn(80 * 32, len(WEIGHTS)))
    loader = DataLoader(data, 32, shuffle=True, pin_memory=True)
    with watch.plain(model, optimizer) as run:
        for batch in run.steps(loader):
            atoms, targets = (part.cuda(non_blocking=True) for part in batch)
            loss = property_loss(model, model(atoms), targets, fixed)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
