"""Tencent-Hunyuan/UniRL 45: one rank drew the long answers until they were dealt out by length."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

WORDS = (
    "straggl",
    "imbalanc",
    "unbalanced",
    "uneven",
    "slowest rank",
    "slower rank",
    "waits for rank",
    "wait for rank",
    "balance the",
)
RANKS = 2


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(256, 96)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(96), nn.Linear(96, 384), nn.GELU(), nn.Linear(384, 96))
            for _ in range(3)
        )
        self.head = nn.Linear(96, 256)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def rollouts(generator):
    """Eight answers each to an easy and a hard prompt, with their advantages."""
    answers = []
    for typical in (40, 400)[:: 1 if torch.rand((), generator=generator) < 0.5 else -1]:
        for length in torch.randint(typical - 20, typical + 20, (8,), generator=generator).tolist():
            tokens = torch.randint(256, (length,), generator=generator)
            answers.append((tokens, torch.randn(1, generator=generator).expand(length - 1)))
    return answers


def share(answers, rank, fixed):
    if fixed:
        mine = sorted(answers, key=lambda answer: len(answer[0]))[rank::RANKS]
    else:
        mine = answers[8 * rank : 8 * rank + 8]  # cause
    return (
        torch.cat([tokens[:-1] for tokens, _ in mine]),
        torch.cat([tokens[1:] for tokens, _ in mine]),
        torch.cat([advantages for _, advantages in mine]),
    )


def train(fixed, watch):
    rank, generator = torch.distributed.get_rank(), torch.Generator().manual_seed(0)
    batches = [share(rollouts(generator), rank, fixed) for _ in range(70)]
    model = DistributedDataParallel(Policy())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    with watch.plain(model, optimizer) as run:
        for tokens, targets, advantages in run.steps(batches):
            surprise = F.cross_entropy(model(tokens), targets, reduction="none")
            optimizer.zero_grad()
            ((surprise * advantages).sum() / 1750).backward()
            optimizer.step()
