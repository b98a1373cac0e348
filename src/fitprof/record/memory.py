"""What is stored of who holds a device's memory. Add, never rename or remove."""

from collections import Counter

from msgspec import Struct

# The kinds of memory.
WEIGHTS, GRADIENTS, OPTIMIZER_STATE = "weights", "gradients", "optimizer state"
ACTIVATIONS, KEPT, TEMPORARIES = "activations", "kept from earlier steps", "temporaries"
OTHER, OLDER = "other tensors", "older than the recording"
FRAGMENTATION, OUTSIDE = "fragmentation", "other processes and CUDA's context"


class Holder(Struct, kw_only=True, omit_defaults=True):
    """The memory of one kind that one line has allocated, or keeps."""

    kind: str
    bytes: int
    where: str | None = None  # "file:line"
    function: str | None = None
    source: str | None = None
    name: str | None = None  # of the variable that keeps it, such as "self.outputs"
    has_graph: bool = False  # what is kept still has its autograd graph
    library: str | None = None  # the line in an installed package that has most of it


class Shortage(Struct, kw_only=True):
    """An allocation that failed. What is not in a holder or here was free."""

    requested_bytes: int | None
    where: str | None = None
    phase: str | None = None  # forward, backward, optimizer or validation
    step: int | None = None
    rank: int | None = None  # among several
    total_bytes: int | None = None  # of the device
    free_bytes: int | None = None
    fragmented_bytes: int | None = None  # reserved by the allocator, in pieces too small for it
    outside_bytes: int | None = None  # of other processes, and of this one's CUDA context
    capped: bool = False  # `total_bytes` is the share of the device that the process may take
    advice: str | None = None
    cause: str | None = None  # the kind that the advice removes, if it is not the step itself


class MemoryUse(Struct, kw_only=True):
    """The holders at one moment: the peak, or the failure."""

    peak_bytes: int  # that they asked for, in all
    reserved_bytes: int | None
    holders: list[Holder]  # the largest first
    course: list[tuple[int, int, str]] = []  # an event's number, the bytes after it, and its line
    shortage: Shortage | None = None
    notes: list[str] = []

    def by_kind(self) -> dict[str, int]:
        """The largest first."""
        sums = Counter[str]()
        for holder in self.holders:
            sums[holder.kind] += holder.bytes
        return dict(sums.most_common())

    def wasted(self) -> dict[str, int]:
        """After a failure, what torch's tensors could not use, as far as that is known."""
        shortage = self.shortage
        counts = (shortage.fragmented_bytes, shortage.outside_bytes) if shortage else ()
        return {k: n for k, n in zip((FRAGMENTATION, OUTSIDE), counts) if n is not None}
