"""`fitprof.plan`, and the step that it makes of a model or a function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fitprof.estimator.api import ModelStep, check_step, owner_of
from fitprof.estimator.errors import Obstacle
from fitprof.estimator.planning import blocks
from fitprof.estimator.planning.blocks import Named
from fitprof.estimator.planning.planner import Planner
from fitprof.estimator.planning.recording import PlannedStep, PrecisionWrapper, TrialModel
from fitprof.estimator.planning.request import Request
from fitprof.estimator.planning.result import Plan, make_plan
from fitprof.estimator.shapes.trial import Trial


def plan(
    model: Callable[..., Any],
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    optimizer: Callable[..., Optimizer] | Optimizer | None = None,
    gpu: str | Sequence[str] = "H100-SXM-80GB",
    devices: int | Sequence[int] = 1,
    strategy: str | Sequence[str | None] | None = None,
    precision: str | int | Sequence[str | int] = "32-true",
    checkpointing: bool | Sequence[bool] = False,
    accumulation: int | Sequence[int] = 1,
    samples: float | None = None,
    price_per_hour: float | Mapping[str, float] | None = None,
    block: Named | Sequence[Named] | None = None,
) -> Plan:
    """The memory, time and cost of training on GPUs that need not be here.

    The model may be on the meta device, and stays as it was. Each argument from `gpu` to
    `accumulation` may be a list, and the plan has a row for each combination.

    Args:
        model: With `inputs`, `kwargs`, `loss` and `optimizer`, as in `estimate`.
        inputs: One device's batch. The first dimension of its first tensor counts the samples.
        gpu: A name from the table of GPUs.
        devices: How many GPUs, over all nodes.
        strategy: "ddp", "zero2", "fsdp" or "fsdp2". None is DDP on several devices.
        precision: One of Lightning's, such as "bf16-mixed".
        checkpointing: Whether each block's activations are recomputed in the backward pass.
        accumulation: The batches for each update.
        samples: How many the whole job trains on, over all epochs. It gives `hours`.
        price_per_hour: Of one GPU, or a mapping from GPUs' names to that. It gives `cost`.
        block: The unit of sharding and checkpointing: classes, or names of classes or modules.
            The default is the model's repeated block.
    """
    request = Request(
        gpu, devices, strategy, precision, checkpointing, accumulation, samples, price_per_hour
    )
    check_step("plan", model, optimizer)
    step = model_step(model, (inputs, dict(kwargs or {})), loss, optimizer, block)
    try:
        return make_plan(Planner(step, may_copy=True), request)
    except Obstacle as obstacle:
        raise ValueError(f"there is no plan: {obstacle}") from None


def model_step(
    model: Callable[..., Any],
    inputs: tuple[Any, dict[str, Any]],
    loss: Callable[[Any], Tensor] | None = None,
    optimizer: Callable[..., Optimizer] | Optimizer | None = None,
    block: Named | Sequence[Named] | None = None,
) -> PlannedStep:
    owner = owner_of(model) or nn.Module()
    found = blocks.find(owner, block)

    def opened(trial: Trial) -> TrialModel:
        own_model, own_loss, own_optimizer, own_owner, own_blocks = trial.own(
            (model, loss, optimizer, owner, found)
        )

        def start(precision: PrecisionWrapper) -> ModelStep:
            return ModelStep(
                trial,
                precision.forward(own_model),
                own_loss and precision.loss(own_loss),
                own_optimizer,
            )

        return TrialModel(own_owner, [], own_blocks, start)

    return PlannedStep(owner, inputs, opened)
