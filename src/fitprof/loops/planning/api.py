"""`fitprof.plan`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fitprof.estimator.api import check_step
from fitprof.estimator.errors import Obstacle
from fitprof.estimator.planning.blocks import Named
from fitprof.estimator.planning.model_step import model_step
from fitprof.estimator.planning.planner import Planner
from fitprof.estimator.planning.recording import PlannedStep
from fitprof.estimator.planning.request import Request
from fitprof.estimator.planning.result import Plan, make_plan
from fitprof.loops.lightning import module_step
from fitprof.record.redact import describe

_ONLY_FORWARD = (
    "Only `forward` is planned, so the real step may take more: `training_step` does not run on "
    "these inputs ({}). Give it a batch as the loader does."
)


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
    tensor_parallel: int | str | Sequence[int] = 1,
    pipeline_parallel: int | str | Sequence[int] = 1,
    master_weights: bool | Sequence[bool] = False,
    quantize: str | Sequence[str | None] | None = None,
    offload: str | Sequence[str | None] | None = None,
    global_batch: int | None = None,
    tokens: float | None = None,
) -> Plan:
    """The memory, time and cost of training on GPUs that need not be here.

    The model may be on the meta device, and stays as it was. Each argument that says how the job
    is run may be a list, and the plan has a row for each combination.

    Args:
        model: With `inputs`, `kwargs`, `loss` and `optimizer`, as in `estimate`. Without `loss`,
            a LightningModule runs its `training_step` and `configure_optimizers`.
        inputs: One device's batch. The first dimension of its first tensor counts the samples.
        gpu: A name from the table of GPUs, or its start, such as "H100".
        devices: How many GPUs, over all nodes.
        strategy: "ddp", "zero1", "zero2", "zero3", "fsdp", "fsdp2" or "hsdp", or Lightning's name
            for one of these. None is DDP on several devices.
        precision: One of Lightning's, such as "bf16-mixed".
        checkpointing: Whether each block's activations are recomputed in the backward pass.
        accumulation: The batches for each update, which are a pipeline's micro-batches.
        samples: How many the whole job trains on, over all epochs. It gives `hours`.
        price_per_hour: Of one GPU, or a mapping from GPUs' names to that. It gives `cost`.
        block: The unit of sharding and checkpointing: classes, or names of classes or modules.
            The default is the model's repeated block.
        tensor_parallel: The GPUs that split each matmul, with sequence parallelism, or "auto".
        pipeline_parallel: The stages of a 1F1B pipeline, or "auto".
        master_weights: Whether 16-bit weights have a copy, gradient sums and state in float32.
        quantize: "4bit" or "8bit", for the frozen linear layers, as in QLoRA.
        offload: "optimizer" or "all": what lives in the host's memory.
        global_batch: The samples of an update on all devices. It sets each row's accumulation.
        tokens: How many the whole job trains on, in place of `samples`.
    """
    request = Request(
        *(gpu, devices, strategy, precision, checkpointing, accumulation, samples, price_per_hour),
        *(tensor_parallel, pipeline_parallel, master_weights, quantize, offload),
        *(global_batch, tokens),
    )
    check_step("plan", model, optimizer)
    arguments = inputs, dict(kwargs or {})
    if not module_step.defines(model, "training_step"):
        return _plan_of(_planner(model_step(model, arguments, loss, optimizer, block)), request)
    module = module_step.configured(model)
    forward = _planner(module_step.forward_step(module, arguments, loss, optimizer, block))
    if loss is not None:
        return _plan_of(forward, request)
    whole = _planner(module_step.training_step(module, arguments, optimizer, block))
    try:
        return _plan_of(whole, request)
    except Exception as failure:
        # The inputs may be those of `forward`, and not a batch.
        if not whole.estimates and module_step.defines(module, "forward"):
            with suppress(Exception):
                made = _plan_of(forward, request)
                made.notes.insert(0, _ONLY_FORWARD.format(describe(failure)))
                return made
        raise


def _planner(step: PlannedStep) -> Planner:
    return Planner(step, may_copy=True)


def _plan_of(planner: Planner, request: Request) -> Plan:
    try:
        return make_plan(planner, request)
    except Obstacle as obstacle:
        raise ValueError(f"there is no plan: {obstacle}") from None
