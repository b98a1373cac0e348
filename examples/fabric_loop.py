"""A loop on Lightning Fabric. Give the Profiler what `fabric.setup` returns."""

import torch
from lightning import Fabric
from unchanged_script import Regressor, batches

import fitprof

if __name__ == "__main__":
    fabric = Fabric()
    fabric.launch()
    model = Regressor().net
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    loader = fabric.setup_dataloaders(batches())

    with fitprof.Profiler(model, optimizer) as profiler:
        for x, y in profiler.steps(loader):
            fabric.backward(torch.nn.functional.mse_loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
