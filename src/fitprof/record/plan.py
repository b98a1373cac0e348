"""A plan's rows, as `fitprof.plan` gives them and as `plan.json` stores them."""

from msgspec import Struct


class Option(Struct, kw_only=True):
    """One combination of settings. Bytes are of the fullest GPU, and milliseconds of one batch."""

    gpu: str
    devices: int
    strategy: str | None
    precision: str
    checkpointing: bool
    accumulation: int
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    master_weights: bool = False
    quantize: str | None = None
    offload: str | None = None
    global_batch: int | None = None  # the samples of an update, on all devices
    blocks_of_stages: list[int] = []  # of a pipeline
    one_unit: bool = False  # FSDP shards the whole model as one, and not block by block
    by_deepspeed: bool = False
    peak_bytes: int
    reserved_bytes: int
    peak_parts: dict[str, int] = {}
    available_bytes: int  # the GPU's memory, less what CUDA and NCCL take
    fits: bool
    max_batch_size: int | None
    forward_ms: float | None = None
    backward_ms: float | None = None
    optimizer_ms: float | None = None
    communication_ms: float | None = None  # what compute does not hide
    bubble_ms: float | None = None  # of that, the wait while a pipeline fills and drains
    step_ms: float | None = None
    expected_error: float | None = None  # of the times, as a share
    samples_per_s: float | None = None  # of all devices
    tokens_per_s: float | None = None
    mfu: float | None = None
    hours: float | None = None
    cost: float | None = None
    setup: str = ""  # the code that runs a job in this way

    @property
    def data_parallel(self) -> int:
        return self.devices // self.tensor_parallel // self.pipeline_parallel


class PlanTable(Struct, kw_only=True):
    """The options in their order, with what is said of them."""

    inputs: str
    batch_size: int | None
    options: list[Option]
    notes: list[str]
    model: str | None = None
    parameters: int | None = None
    trained_parameters: int | None = None
    batch_tokens: int | None = None
    samples: float | None = None  # of the whole job, as are the tokens
    tokens: float | None = None
    prices: dict[str, float] = {}  # of one GPU for an hour

    @property
    def recommended(self) -> Option | None:
        """Of the options that fit, the cheapest if any has a cost, and otherwise the fastest."""
        fitting = [option for option in self.options if option.fits]
        priced = [option for option in fitting if option.cost is not None]
        return min(priced, key=lambda option: option.cost or 0, default=next(iter(fitting), None))
