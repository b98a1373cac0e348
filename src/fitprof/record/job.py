"""What is stored of collectives, and of ranks that wait for each other. Add, never remove."""

from msgspec import Struct

# Why a rank is late.
LARGER_BATCH, SLOWER_COMPUTE, GARBAGE_COLLECTION = "larger batch", "compute", "garbage collection"
DATA_LOADER, ON_HOST, SLOWER_TRANSFER = "loader", "host", "transfer"
DDP_GRADIENTS = "DDP's reduction of gradients"  # the caller of those all-reduces


class Collective(Struct, kw_only=True):
    """The calls of one collective in groups of one size. Figures are totals for a mean rank."""

    name: str  # such as all_reduce
    count: float
    bytes: float | None  # of the whole tensors, as nccl-tests counts them
    total_us: float
    exposed_us: float  # with no compute beside it
    transfer_us: float | None = None  # these four need the traces of several ranks
    wait_us: float | None = None  # for the last rank
    unmatched_us: float | None = None  # of calls that not every traced rank shows
    bus_gb_per_s: float | None = None
    link_gb_per_s: float | None = None  # by the table of GPUs
    group_size: int | None = None
    kernel: str = ""
    caller: str | None = None  # with most of the exposed time
    where: str | None = None


class Group(Struct, array_like=True, frozen=True):
    """A process group, as far as a trace tells."""

    name: str = ""
    size: int | None = None
    ranks: tuple[int, ...] = ()


class CollectiveCall(Struct, array_like=True):
    """One rank's part in one collective."""

    name: str
    step: int | None  # that launched it
    start_us: float
    us: float
    exposed_us: float
    bytes: int | None
    group: int  # a place in `RankTimes.groups`
    sequence: int | None  # in its group
    peers: tuple[int, int] | None  # the sender and the receiver, in their group
    kernel: str
    caller: str | None
    where: str | None


class StepTimes(Struct, array_like=True):
    """What one rank did in one traced step."""

    step: int
    us: float
    compute_us: float
    loader_us: float  # with the device idle
    garbage_us: float
    elements: float  # that its matmuls, convolutions and attention read; 0 without shapes
    pause: str | None  # what the host did in the longest gap
    where: str | None


class RankTimes(Struct, kw_only=True):
    """What the ranks of a job are matched by. It is dropped once they are."""

    world_size: int | None
    backend: str | None
    host: str | None
    origin_us: float  # of its times, by the host's clock
    groups: list[Group]
    calls: list[CollectiveCall]
    steps: list[StepTimes]


class RankStep(Struct, array_like=True):
    """One rank's times in one clean step. Like `RankTimes`, it is not stored."""

    step: int
    updates: bool
    total_ms: float
    own_ms: float  # without the waits for other ranks that the loop shows
    outside_ms: float  # of that, outside forward and backward, which may hide more waits
    loader_ms: float
    garbage_ms: float
    elements: float  # of its batch


class Straggling(Struct, kw_only=True):
    """How the last rank of each step compares with a typical one. Times are means a step."""

    steps: int
    step_ms: float
    lag_ms: float  # behind the median rank
    balanced_ms: float  # behind the mean, which even shares of the same work would save
    late: dict[int, int]  # for the ranks that were last most often, in how many steps
    shares: dict[int, float]  # those ranks' parts of the lag
    cause: str | None
    size_ratio: float | None = None  # of the last rank's batch to a typical one
    pause: str | None = None  # in a trace, what its host did meanwhile
    where: str | None = None


class JobRank(Struct, kw_only=True):
    """One traced rank. Times are means a step."""

    rank: int
    file: str
    step_us: float
    compute_us: float
    exposed_us: float
    replayed_us: float | None  # its step without the waits for other ranks


class Job(Struct, kw_only=True):
    """The traces of several ranks, with their collectives matched."""

    world_size: int | None
    steps: int
    ranks: list[JobRank]
    collectives: list[Collective]
    step_us: float
    replayed_us: float | None  # the median rank's
    straggling: Straggling | None
    notes: list[str]
