"""pytorch/pytorch 85609: the causal mask was built on the CPU each step, not on the device."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

WORDS = (
    "subsequent_mask",
    "triu",
    "causal mask",
    "built on the cpu",
    "created on the cpu",
    "on the device directly",
    "directly on the device",
    "directly on the gpu",
    "pageable",
)
GPU = True

LENGTH = 2048


class LargeKernels(torch.autograd.Function):
    """Stands for the device time of a full-size layer."""

    @staticmethod
    def forward(ctx, x, nanoseconds):
        ctx.nanoseconds = nanoseconds
        torch.cuda._sleep(nanoseconds)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        torch.cuda._sleep(2 * ctx.nanoseconds)
        return gradient, None


class Composer(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.embed = nn.Embedding(388, 256)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(6)
        )
        self.head = nn.Linear(256, 388)

    def forward(self, events):
        length, device = events.shape[1], events.device
        if self.fixed:
            mask = nn.Transformer.generate_square_subsequent_mask(length, device=device)
        else:
            mask = nn.Transformer.generate_square_subsequent_mask(length).to(device)  # cause
        x = self.embed(events)
        for layer in self.layers:
            x = LargeKernels.apply(layer(x, mask, is_causal=True), 1_000_000)
        return self.head(x)


def train(fixed, watch):
    pieces = TensorDataset(torch.randint(388, (800, LENGTH + 1)))
    loader = DataLoader(pieces, batch_size=8, shuffle=True, pin_memory=True)
    model = Composer(fixed).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    with watch.plain(model, optimizer) as run:
        for (events,) in run.steps(loader):
            events = events.cuda(non_blocking=True)
            with torch.autocast("cuda", torch.bfloat16):
                loss = F.cross_entropy(model(events[:, :-1]).flatten(0, 1), events[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
