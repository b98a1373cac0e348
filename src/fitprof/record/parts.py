"""The record of one profiled run. These fields are the file format: add, never rename or remove.

`None` always means "could not be had"; the record's notes then say why.
"""

from typing import Annotated

from msgspec import Meta, Struct, field

from fitprof.record.attempts import Attempt
from fitprof.record.conditions import Conditions
from fitprof.record.graph import StepGraph
from fitprof.record.job import Collective, Job, RankTimes, Straggling
from fitprof.record.machine import MachineUse
from fitprof.record.memory import Holder, MemoryUse
from fitprof.record.stretches import Stretch

FORMAT_VERSION = 1
WARMUP_STEPS = 2  # the first of a run, which are never clean
PHASES = ("loader", "transfer", "forward", "backward", "optimizer", "other")
# The entries of `Steps.hooks_ms` that are no hooks.
LOGGING, REDUCING = "logger writes", "self.log(sync_dist=True)"
GETITEM, COLLATE, TRANSFORM = "loader/__getitem__", "loader/collate", "transform/"  # section names
# A line's phase, outside the steps. A loop of the user's own does not tell the first two apart.
EPOCH_HOOKS, VALIDATING, BETWEEN_STEPS = "epoch hooks", "validation", "between steps"
# What a line does.
OPERATORS, PYTHON, LOGS, SYNC, GARBAGE, DEBUG = "operators", "python", "logs", "sync", "gc", "debug"
COMMUNICATES = "communication"
ANOMALY, LAUNCH_BLOCKING, DETERMINISTIC = "anomaly detection", "launch blocking", "deterministic"
# The parts of validation that are no hooks.
STARTING, LOADING, STEPPING, REST = "starting its loader", "its loader", "its steps", "the rest"
TRACE_STAGE = "trace"  # of a record that stands for a trace file
_SOME_WORK = 0.01
NonFinite = Annotated[str, Meta(pattern="^(nan|-?inf)$")]


class Setup(Struct, kw_only=True):
    """What runs are compared by, and what advice has to know."""

    model: str | None = None
    loop: str | None = None  # plain or hugging_face; None is Lightning's
    batch_size: int | None = None
    num_workers: int | None = None
    persistent_workers: bool | None = None
    pin_memory: bool | None = None
    precision: str | None = None
    matmul_precision: str | None = None
    strategy: str | None = None
    device: str | None = None
    device_type: str | None = None
    world_size: int = 1
    data_replicas: int = 1
    tensor_parallel: int | None = None  # the ranks that share each matmul, if several do
    sharded: bool | None = None
    iterable_dataset: bool | None = None
    manual_optimization: bool | None = None
    gradient_clipping: bool | None = None  # by a Lightning Trainer
    accumulate_grad_batches: int | None = None
    optimizer: str | None = None
    optimizer_kernels: str | None = None  # fused, foreach or loop
    optimizer_can_fuse: bool | None = None
    compiled: bool | None = None
    loggers: str | None = None
    log_every_n_steps: int | None = None
    cpu_cores: int | None = None  # for this rank
    torch_threads: int | None = None
    clock: str | None = None  # host or device
    peak_flops: float | None = None
    versions: dict[str, str] = {}
    hyperparameters: dict[str, str] = {}
    overrides: list[str] = []
    config: dict[str, str] = {}  # Hydra's, by dotted key, and its choice in each group
    seed: int | None = None  # that `seed_everything` set

    @property
    def splits_time(self) -> bool:
        """The host's clock cannot tell in which phase a device, such as Apple's, does its work."""
        return self.clock == "device" or self.device_type in (None, "cpu")


class Steps(Struct, kw_only=True):
    """Means over the clean steps. A phase that could not be told apart is missing."""

    count: int
    total_ms: float
    phases_ms: dict[str, float]
    p50_ms: float
    p95_ms: float
    samples: float | None = None
    tokens: float | None = None
    host_loader_ms: float | None = None
    hooks_ms: dict[str, float] = {}
    stalls: int = 0  # steps that took over three times the median
    stall_ms: float = 0.0  # what those took beyond the median, spread over all
    gradient_wait_ms: float | None = None  # the part of backward after this rank's last gradient
    host_phases_ms: dict[str, float] = {}  # on a device whose own split cannot be known
    peak_flops: float | None = None  # the device's, for this step's kinds of work
    estimated_step_ms: float | None = None  # of the steps whose work is known
    flops: float | None = None  # of those steps; without these two, their work is the estimate's
    macs: float | None = None
    recomputed_macs: float | None = None  # of those, by activation checkpointing
    updates: float | None = None  # the share of steps that run the optimizer
    shapes: int | None = None  # how many different ones the batches have, up to about 1,000


class Totals(Struct, kw_only=True):
    """Sums over the whole run, on this rank."""

    steps: int = 0
    samples: int | None = None
    tokens: int | None = None
    epochs: int = 0
    wall_s: float = 0.0
    steps_s: float | None = None  # by the host's clock, of all steps; this and the rest add up
    setup_s: float | None = None
    epoch_hooks_s: float | None = None
    unaccounted_s: float | None = None
    epoch_hooks: dict[str, float] = {}  # seconds, by name
    validation_parts: dict[str, float] = {}
    loader_rebuild_s: float = 0.0  # the part of the restarts that made a new loader
    loader_startup_s: float = 0.0
    loader_restart_s: float = 0.0  # the part of the start-up that came after the first epoch
    validation_s: float = 0.0
    validations: int = 0
    validation_workers: int = 0  # that are started anew for each of them
    checkpoint_s: float = 0.0
    checkpoints: int = 0
    profiler_s: float = 0.0
    recompiles: int = 0
    recompile_s: float = 0.0
    first_step_s: float | None = None  # a part of `steps_s`


class Point(Struct, kw_only=True, omit_defaults=True):
    """A stretch of consecutive steps. Times and samples are means over its clean ones."""

    step: int
    steps: int
    global_step: int
    epoch: int = 0
    clean: int = 0
    total_ms: float | None = None
    phases_ms: list[float] = []  # in the order of PHASES
    samples: float | None = None
    traced: bool = False
    process_bytes: int | None = None
    device_bytes: int | None = None
    max_ms: float | None = None  # of its slowest clean step
    max_step: int | None = None


class Memory(Struct, kw_only=True):
    """The measured peaks, and the limits that they are judged by."""

    peak_bytes: int | None = None  # of tensors, on the device that trains, in a steady step
    warmup_peak_bytes: int | None = None  # of the first steps, if theirs was higher
    reserved_bytes: int | None = None  # what the allocator held, after the first steps
    process_peak_bytes: int | None = None
    device_total_bytes: int | None = None
    host_total_bytes: int | None = None
    workers_peak_bytes: int | None = None  # of all loader workers, without what they share
    worker_course: list[tuple[int, int]] = []  # steps and bytes, of the one that grew most
    comparable: bool = True  # whether the peak is of the step that was estimated
    use: MemoryUse | None = None  # when memory ran out, or else at the peak of a recorded step
    keepers: list[Holder] = []  # the variables that kept more and more tensors


class Cost(Struct, kw_only=True, omit_defaults=True):
    """The estimate for one module, children included, or for one operator."""

    calls: int = 0
    parameters: int = 0
    parameter_bytes: int = 0
    forward_macs: int = 0
    backward_macs: int = 0
    forward_flops: int = 0
    backward_flops: int = 0
    activation_bytes: int = 0
    gradient_bytes: int = 0
    moved_bytes: int = 0  # what its operators read and write


class Moment(Struct, array_like=True):
    """The memory in use at one operator of an estimated step."""

    index: int  # among the step's operators
    bytes: int
    phase: str
    module: str


class StepCost(Struct, kw_only=True):
    """The estimate of one training step's work and memory."""

    parameters: int
    parameter_bytes: int
    buffer_bytes: int
    forward_macs: int
    backward_macs: int
    forward_flops: int
    backward_flops: int
    activation_bytes: int | None
    gradient_bytes: int | None
    optimizer_bytes: int | None
    peak_bytes: int | None
    peak_parts: dict[str, int] = {}
    peak_modules: dict[str, dict[str, int]] = {}  # those parts, for the modules that hold most
    course: list[Moment] = []  # of the step that has the peak, which is among them
    recomputed_macs: int | None = None  # of the backward ones, those that checkpointing repeats
    macs_by_kind: dict[str, int] = {}  # such as "convolution float32"
    backward_passes: int = 1
    route: str = "shapes"  # shapes, trace or real step; in older files also example_input_array
    macs_error: float | None = None  # against the steps in a trace
    inputs: str = ""  # their shapes
    named_inputs: str = ""  # the same, each after its key or its place
    modules: dict[str, Cost] = {}
    operators: dict[str, Cost] = {}
    uncounted: list[str] = []
    notes: list[str] = []

    @property
    def batch_in_words(self) -> str:
        return self.named_inputs or (
            f"tensors of shapes {self.inputs}" if self.inputs else "no inputs"
        )


class PredictedStep(Struct):
    """What the time model gave for one batch on the run's GPU, without the loader."""

    step_ms: float
    expected_error: float
    gpu: str
    unchecked: list[str] = []  # what the model was not checked on


class Module(Struct, kw_only=True, omit_defaults=True):
    """One module's times for one step, with its children. `device_` ones need an accelerator."""

    type: str
    calls: float
    forward_ms: float
    backward_ms: float | None = None
    self_forward_ms: float
    self_backward_ms: float | None = None
    device_forward_ms: float | None = None
    device_backward_ms: float | None = None
    share: float | None = None
    self_share: float | None = None
    parameters: int
    input_shape: str | None = None
    input_bytes: int | None = None
    forward_flops: int | None = None
    backward_flops: int | None = None
    activation_bytes: int | None = None
    moved_bytes: int | None = None
    trainable_parameters: int | None = None


class Section(Struct, kw_only=True):
    """The statistics of one named section."""

    count: int
    total_ms: float
    mean_ms: float
    std_ms: float
    min_ms: float
    max_ms: float


class Operator(Struct, kw_only=True, omit_defaults=True):
    """One operator's time and memory in a trace."""

    name: str
    count: int
    self_us: float
    total_us: float
    mean_us: float
    self_device_us: float | None = None
    device_us: float | None = None
    self_cpu_bytes: int | None = None
    cpu_bytes: int | None = None
    self_device_bytes: int | None = None
    device_bytes: int | None = None


class Kernel(Struct, kw_only=True):
    """One device kernel's time in a trace."""

    name: str
    count: int
    total_us: float
    tensor_cores: bool | None  # None if its name does not tell


class Bar(Struct, array_like=True):
    """One bar in the timeline of a step."""

    lane: str
    name: str
    start_us: float
    duration_us: float


class TimelineBar(Bar, array_like=True):
    """A bar with what it stands for: an event, or several that are too short to tell apart."""

    events: int | None = None
    busy_us: float | None = None  # these two are for several
    longest_us: float | None = None  # of the one that gives the bar its name and its origin
    origin: str | None = None  # the operator and the line that led to it


class StepWork(Struct, kw_only=True):
    """The work of one real step, counted from the shapes in a trace."""

    step: int
    forward_macs: int = 0
    backward_macs: int = 0
    forward_flops: int = 0
    backward_flops: int = 0
    macs_by_kind: dict[str, int] = {}
    recomputed_macs: int = 0  # of the backward ones; earlier releases did not count them
    all_gradients: bool = False  # a fused layer's were all counted, though some may be unneeded
    uncounted: list[str] = []


class Rate(Struct):
    """The work and the time of one operator's calls in a trace, on the device if there is one."""

    name: str
    kind: str  # such as "convolution float32"
    flops: int
    bytes: int
    us: float


class Limits(Struct):
    """A device's most FLOP/s, by kind of work, and its memory's bandwidth."""

    flops_per_s: dict[str, float]
    bytes_per_s: float
    measured: bool = False


class Trace(Struct, kw_only=True):
    """The analysis of one trace file."""

    file: str
    rank: int = 0
    reason: str = "schedule"  # schedule, slowdown, request or capture
    first_step: int | None = None
    device: str | None = None
    has_tensor_cores: bool | None = None
    used_gpu: bool = False  # it shows launches, or allocations on a device
    figures: dict[str, int | float] = {}
    operators: list[Operator] = []
    top_kernels: list[Kernel] = []
    sync_operators: dict[str, int] = {}
    timeline: list[Bar] = []  # of the median step, whose own bar is the first
    timelines: list[list[TimelineBar]] = []  # of that step and others; earlier releases had none
    work: list[StepWork] = []
    rates: list[Rate] = []
    unmarked_us: float | None = None  # its length, if it has no step markers
    batches: int = 0  # that a DataLoader gave in it
    warnings: list[str] = []
    graph: StepGraph | None = None
    # The figures without start-up and an empty last step, if it has those.
    steady: dict[str, int | float] = {}
    startup_us: float = 0.0
    step_times_us: list[float] = []  # on the host
    unread: dict[str, float] = {}  # by category, the share of its time that unknown events cover
    collectives: list[Collective] = []
    rank_times: RankTimes | None = None

    @property
    def steps(self) -> float:
        """The marked steps that hold its work."""
        return (self.steady or self.figures).get("steps", 0)

    @property
    def device_unread(self) -> bool:
        """Whether a device that fitprof does not know may have done the work."""
        return not self.figures.get("kernels") and sum(self.unread.values()) >= _SOME_WORK


class Line(Struct, kw_only=True):
    """One line of the user's code, and its time in one phase."""

    file: str
    line: int
    function: str
    phase: str
    ms: float  # a step, on the host
    own_ms: float  # in the median sampled step, and without the model's operators
    activity: str  # what it mostly does
    called: str | None = None
    hook: str | None = None
    source: str | None = None
    transforms_ms: dict[str, float] = {}  # in a loader, by the class of the transform
    added_ms: float = 0.0  # of `ms`, what the first sampled steps did not usually take
    repeatable_ms: float = 0.0  # of its work on a sample, before any random number is drawn


class StackFrame(Struct, array_like=True, frozen=True):
    """One frame of a sampled stack. Only the user's have a place and a source."""

    name: str
    where: str | None = None
    source: str | None = None


class Stack(Struct, array_like=True):
    """A sampled stack, from its phase inwards, and its milliseconds a step."""

    frames: list[StackFrame]
    ms: float


class StretchLines(Struct):
    """The lines of the stretch that begins at `step`, from its latest samples."""

    step: int
    sampled_from: int  # a step
    lines: list[Line]
    stacks: list[Stack]


class Garbage(Struct, kw_only=True):
    """The garbage collector's pauses in clean steps. The first two are for one step."""

    ms: float
    called_ms: float
    longest_ms: float


class Cores(Struct, kw_only=True):
    """The clean steps' use of the host's cores, as means over time."""

    busy_share: float  # of the training thread
    waiting_threads: float  # of this process, that could run and had no core
    throttled_cores: float | None  # that a quota held back; None where no cgroup counts it
    foreign_cores: float | None = None  # at least so many of its cores ran other jobs


class PostTraceSlowdown(Struct, kw_only=True):
    """The median compute of like steps, before a run's first trace on a GPU and after it."""

    before_ms: float
    after_ms: float


class Benchmark(Struct, kw_only=True):
    """Each part alone: milliseconds an iteration, and seconds an epoch."""

    eval_forward_ms: float | None = None
    forward_ms: float | None = None
    backward_ms: float | None = None
    forward_backward_ms: float | None = None
    loader_ms: float | None = None
    loader_overhead: float | None = None
    epoch_eval_forward_s: float | None = None
    epoch_forward_s: float | None = None
    epoch_backward_s: float | None = None
    epoch_forward_backward_s: float | None = None
    epoch_loader_s: float | None = None
    notes: list[str] = []


class Rank(Struct, kw_only=True):
    """One rank's own figures."""

    rank: int
    samples: int | None = None
    tokens: int | None = None
    steps: Steps | None = None
    errors_ms: dict[str, float] | None = None  # the standard error of each phase's mean
    peak_bytes: int | None = None
    reserved_bytes: int | None = None
    machine: MachineUse | None = None


class Tracking(Struct, kw_only=True):
    """Where in MLflow the record went, or was meant to go. The URI has no credentials."""

    uri: str
    experiment: str | None = None
    experiment_id: str | None = None
    run_id: str | None = None
    artifact_path: str | None = None
    owned: bool = False
    update_path: str | None = None  # of the latest files, in a store that overwrites none
    workspace: str | None = None  # Databricks' address


class Record(Struct, kw_only=True):
    """All that is stored of one fit or evaluation."""

    format_version: int = FORMAT_VERSION
    id: str
    name: str = ""
    stage: str = "fit"  # fit, validate, test or predict
    status: str = "running"  # running, finished, failed or killed
    error: str | None = None  # that ended it
    started_at: float = 0.0
    settings: dict[str, str] = {}
    setup: Setup = field(default_factory=Setup)
    totals: Totals = field(default_factory=Totals)
    steps: Steps | None = None
    series: list[Point] = []
    stretches: list[Stretch] = []
    stretch_lines: list[StretchLines] = []  # of the usual one and the last
    machine: MachineUse | None = None
    attempts: list[Attempt] = []  # of a job that was resumed; this run is the last
    memory: Memory = field(default_factory=Memory)
    estimate: StepCost | None = None
    prediction: PredictedStep | None = None
    benchmark: Benchmark | None = None
    modules: dict[str, Module] = {}
    lines: list[Line] = []
    stacks: list[Stack] = []
    garbage: Garbage | None = None
    cores: Cores | None = None
    debug_modes: list[str] = []
    padding: float | None = None  # the share of positions that an attention mask leaves out
    needless_padding: float | None = None  # the share beyond each batch's longest sample
    untraced_events: int | None = None  # of a step that had too many to be traced
    conditions: Conditions | None = None
    limits: Limits | None = None
    sections: dict[str, Section] = {}
    traces: list[Trace] = []
    aftermath: PostTraceSlowdown | None = None
    ranks: list[Rank] = []
    straggling: Straggling | None = None  # in the clean steps
    traced_job: Job | None = None
    logged: dict[str, float] = {}  # the last value of each of the user's own metrics
    logged_non_finite: dict[str, NonFinite] = {}  # the others, for which JSON has no number
    hang: str | None = None  # where the job is stuck, or was when it ended
    notes: list[str] = []
    note_kinds: list[str] = []  # one for each note
    tracking: Tracking | None = None
    stages: "dict[str, Record]" = {}  # evaluations that followed this fit
