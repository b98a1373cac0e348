"""What is stored of a trace's step graph. Like all of the record: add, never rename or remove."""

from pathlib import PurePath

from msgspec import Struct

# A part's role.
NEEDED, RECOMPUTED, UNUSED = "needed", "recomputed", "unused gradient"
PARTLY_UNUSED = "unused weight gradient"  # beside the input's, which is about as much work
MATH_ATTENTION = "math attention"
COPY, COMMUNICATION, ALLOCATOR = "copy", "communication", "allocator"
UPLOAD, READ_BACK = "upload", "read-back"  # the host waits for the device in these two
# A step is replayed with its `overhead_us` taken out so many times. A clean step tells which fits.
OVERHEADS = (0.0, 0.7, 1.4, 2.5, 4.0)
LEAST_LEFT = 0.15  # of a traced time, once that cost is taken out


def is_installed(where: str) -> bool:
    """Whether a line is in a library's file, which the user would not edit."""
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(where).parts)


class Site(Struct, array_like=True):
    """A line of the user's code."""

    function: str
    source: str | None = None


class Part(Struct, kw_only=True, omit_defaults=True):
    """One line's calls of one operator, in one phase and role. Figures are of the median step."""

    phase: str
    role: str = NEEDED
    where: str | None = None  # "file:line"; a backward operator has its forward's
    loop: str | None = None  # the line of the innermost loop that repeats this work
    entry: str | None = None  # the line outside the model that led to `where`
    module: str | None = None  # that has most of it
    in_layer: bool = False  # the line calls a module of torch's, which calls the operator
    operator: str = ""  # empty for the Python between operators
    origin: str = ""  # the operator that the line called; for a backward one, its forward
    calls: float = 0.0
    overhead_us: float = 0.0  # of tracing, by what its events usually cost
    host_us: float = 0.0  # without `wait_us`
    wait_us: float = 0.0  # of the host for the device
    syncs: float = 0.0
    launches: float = 0.0
    device_us: float = 0.0
    idle_us: float = 0.0  # of the device, while the host was here
    flops: float = 0.0
    bytes: float = 0.0
    kind: str | None = None  # of its matmuls, such as "convolution float32"
    counted: bool = True  # else its FLOPs and bytes are unknown
    no_grad: bool = False  # a forward operator that no backward one follows


class Lookup(Struct):
    """An embedding table with a dense gradient, and the rows that a batch looks up in it."""

    where: str | None
    rows: int
    width: int
    looked_up: int


class StepGraph(Struct, kw_only=True, omit_defaults=True):
    """A traced step by line, operator and role, and its time when replayed without each cause."""

    parts: list[Part]
    sites: dict[str, Site] = {}
    traced_us: float = 0.0  # of the analysed steps, until the device had finished
    replayed_us: float | None = None  # the same by an unchanged replay; it needs a device
    # By what is left out, "" for nothing: a step's µs, for each of OVERHEADS, and last
    # with a host that takes no time.
    replays: dict[str, list[float]] = {}
    lookups: list[Lookup] = []
    math_attention: str | None = None  # why attention took the math kernel, if its inputs tell
    recomputed_bytes: int | None = None  # that a step's recomputation allocates
    compiled_calls: float = 0.0  # of graphs, in a step's forward pass
    reducing_steps: int = 0  # that all-reduced gradients and made no update
    by_function: bool = False  # a line stands for the function that begins there
    pageable: bool = False  # most of the copies' time is from or to pageable memory
