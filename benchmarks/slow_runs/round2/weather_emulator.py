"""ecmwf/anemoi-core 1278: DDP sent constant buffers at every step until that was turned off."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

WORDS = ("broadcast", "_sync_buffers", "_sync_module_buffers", "buffer sync")
RANKS = 2
CELLS, PATCH = 600_000, 256


class Emulator(nn.Module):
    def __init__(self):
        super().__init__()
        # Terrain and neighbours of every cell on the globe. They never change.
        self.register_buffer("terrain", torch.randn(CELLS, 16))
        self.register_buffer("neighbours", torch.randint(CELLS, (CELLS, 6)))
        self.net = nn.Sequential(
            nn.Linear(40, 192),
            nn.SiLU(),
            nn.Linear(192, 192),
            nn.SiLU(),
            nn.Linear(192, 192),
            nn.SiLU(),
            nn.Linear(192, 8),
        )

    def forward(self, state, cells):
        around = self.terrain[self.neighbours[cells]].mean(-2)
        return state + self.net(torch.cat([state, self.terrain[cells], around], -1))


def train(fixed, watch):
    model = DistributedDataParallel(Emulator(), broadcast_buffers=not fixed)  # cause
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    torch.manual_seed(torch.distributed.get_rank())
    batches = [
        (torch.randn(2, 8, PATCH, 8), torch.randint(CELLS - PATCH, (8, 1)) + torch.arange(PATCH))
        for _ in range(80)
    ]
    with watch.plain(model, optimizer) as run:
        for (now, later), cells in run.steps(batches):
            loss = nn.functional.mse_loss(model(now, cells), later)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
