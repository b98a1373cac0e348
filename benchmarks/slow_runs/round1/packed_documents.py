"""Dao-AILab/quack 150: a changing longest length forced recompiles, which a fixed bound avoids."""

import torch
from torch import nn
from torch.nn import functional as F

WORDS = (
    "recompil",
    "compiled again",
    "compiles again",
    "guard fail",
    "dynamic=true",
    "mark_dynamic",
)

CONTEXT, WIDTH = 512, 128


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        self.register_buffer("frequencies", 1e4 ** -torch.linspace(0, 1, WIDTH // 2))
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 512), nn.GELU(), nn.Linear(512, WIDTH)
            )
            for _ in range(3)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens, positions, longest):
        angles = torch.arange(longest)[:, None] * self.frequencies  # cause
        x = self.embed(tokens) + torch.cat([angles.sin(), angles.cos()], 1)[positions]
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def pack():
    """Documents of varying length, end to end in two rows."""
    lengths = (32 * torch.randint(1, 17, (64,))).tolist()
    positions = torch.cat([torch.arange(length) for length in lengths])[: 2 * CONTEXT]
    return torch.randint(256, (2, CONTEXT + 1)), positions.view(2, CONTEXT)


def train(fixed, watch):
    batches = [pack() for _ in range(100)]
    model = torch.compile(Model(), backend="aot_eager", dynamic=False)  # cause
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    with watch.plain(model, optimizer) as run:
        for tokens, positions in run.steps(batches):
            longest = CONTEXT if fixed else int(positions.max()) + 1  # cause
            logits = model(tokens[:, :-1], positions, longest)
            loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
