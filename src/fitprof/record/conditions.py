"""What is stored of a run's set-up as evidence for findings. Add, never rename or remove."""

from msgspec import Struct


class CompilerEvent(Struct):
    """A graph break or a recompilation, with torch's reason for it."""

    where: str | None
    function: str
    source: str | None
    reason: str
    count: int = 1
    in_this_run: bool = True  # torch keeps those of the whole process


class Conditions(Struct, kw_only=True, omit_defaults=True):
    """Flags and facts that cost nothing to read, and that can explain a slow step."""

    unused_gpu: str | None = None  # "usable", or "hidden" from this build of torch
    cudnn_benchmark: bool = False
    ddp_options: list[str] = []  # the costly ones that are set, such as "broadcast_buffers"
    parameter_groups: int | None = None  # of all optimizers
    optimized_tensors: int | None = None
    dataset: str | None = None  # its class
    batch_bytes: int | None = None
    length_grouping: str | None = None  # the loop's option for that; "" if it is set already
    checkpointing: str | None = None  # the loop's option for that, if it is on
    graph_breaks: list[CompilerEvent] = []
    recompilations: list[CompilerEvent] = []
    eager_fallback: str | None = None  # why torch.compile gave up on a function
