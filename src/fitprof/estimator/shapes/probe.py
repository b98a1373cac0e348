"""Checks the estimator against the installed torch, with a step whose cost is known."""

from functools import partial

import torch

from fitprof.estimator.devices.gpu import Gpu
from fitprof.estimator.errors import Obstacle
from fitprof.estimator.shapes.guesses import Guess
from fitprof.estimator.shapes.trial import Trial
from fitprof.private import dispatch_api
from fitprof.record.redact import describe

_ROWS, _INNER, _COLUMNS = 2, 3, 5


def check_torch(device: torch.device, gpu: Gpu | None) -> None:
    """Raises an `Obstacle` unless a matmul and its two gradients come out right."""
    try:
        dispatch_api.SHAPES.check()
        found = _count(device, gpu)
    except Exception as error:  # noqa: BLE001  # whatever has changed in torch
        cause = describe(error)
    else:
        macs = _ROWS * _INNER * _COLUMNS
        if found == (macs, 2 * macs, 1, True):
            return
        cause = "a step whose cost is known comes out wrong"
    raise Obstacle(f"the installed torch fails the estimator's check ({cause})")


def _count(device: torch.device, gpu: Gpu | None) -> tuple[int, int, int, bool]:
    trial = Trial(device, gpu, compute=False, guess=Guess(), on_copy=False)
    empty = partial(torch.empty, device="meta", dtype=torch.float32, requires_grad=True)
    with trial.opened():
        factors = empty(_ROWS, _INNER), torch.nn.Parameter(empty(_INNER, _COLUMNS))
        trial.run(lambda pair: torch.mm(*pair).sum().backward(), factors, 1, None, False)
        cost = trial.result()
    return cost.forward_macs, cost.backward_macs, cost.backward_passes, bool(cost.gradient_bytes)
