"""The tape: the allocations and operator calls of a run on shapes, in order, for one device.

The estimate, the largest batch and the plan all replay it. A plan takes only its first step.
"""

from enum import IntEnum
from math import prod

from msgspec import Struct

ROOT = 0  # the unit that has the weights outside every block
PARAMETERS, BUFFERS, INPUTS = "parameters", "buffers", "inputs"
ACTIVATIONS, GRADIENTS = "activations", "gradients"
OPTIMIZER_STATE, TEMPORARIES = "optimizer state", "temporaries"
WORKSPACES, ROUNDING = "cuBLAS workspaces", "the allocator's rounding"
GRADIENT_BUCKETS, GATHERED = "DDP buckets", "gathered weights"
KINDS = (  # of memory, in the order in which they are shown
    *(PARAMETERS, BUFFERS, INPUTS, ACTIVATIONS, GRADIENTS, OPTIMIZER_STATE, TEMPORARIES),
    *(GRADIENT_BUCKETS, GATHERED, WORKSPACES, ROUNDING),
)


class Event(IntEnum):
    """The type of an event. The comments say what the number beside it is."""

    ALLOCATE = 0  # an index into `sizes`
    FREE = 1
    CALL = 2  # an index into `calls`
    GRADIENT = 3  # the weight whose gradient is now complete
    UNIT_BEGINS = 4  # the unit, in the forward pass or in the backward pass
    UNIT_ENDS = 5
    PHASE = 6  # the phase that begins
    WAIT = 7  # nothing: the host reads a value, and so waits for the device
    STEP_ENDS = 8  # nothing
    COLLECTIVE = 9  # the slot that tensor-parallel ranks gather, or reduce and scatter


class Phase(IntEnum):
    """A part of a step. For a plan the update runs twice, since the first creates the state."""

    FORWARD = 0
    LOSS = 1
    BACKWARD = 2
    FIRST_UPDATE = 3
    UPDATE = 4


class Layout(Struct, array_like=True, frozen=True):
    """A tensor that an operator reads or writes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    itemsize: int

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def stored_bytes(self) -> int:
        """A broadcast dimension is stored once."""
        return prod(size for size, step in zip(self.shape, self.strides) if step) * self.itemsize


class KernelCall(Struct, array_like=True):
    """An operator with its arguments. Without tensors, it launches nothing, as a view does."""

    name: str
    inputs: list[Layout] = []
    outputs: list[Layout] = []
    options: dict[str, int | list[int]] = {}  # its flags and integers, by name
    macs: int | None = 0  # None without a cost rule
    in_library: bool = False  # cuDNN would launch it with a layer's others, at no cost to torch
    ranks: int = 1  # that divide its work under tensor parallelism
    whole_bytes: int = 0  # of its tensors, those that each of these ranks has whole


class Flow(Struct, array_like=True):
    """The slots of one call's inputs and outputs, in their order. An empty tensor has -1."""

    reads: list[int]
    writes: list[int]
    module: str = ""


class TapedWeight(Struct, array_like=True):
    """A parameter. `itemsize` is that of the type in which the passes see it."""

    elements: int
    rows: int  # its first dimension, which FSDP2 divides
    itemsize: int
    master_itemsize: int  # of the type in which it is kept and updated
    unit: int
    gradient: int | None  # an index into `sizes`
    summed: bool = False  # the gradient is a sum over several uses, as a tied weight's is
    slot: int = -1
    name: str = ""
    gradient_elements: int = 0  # where a rank has a part of the weight, and its whole gradient


class Tape(Struct):
    """The recorded steps. For each slot of memory, `sizes` has its bytes and `kinds` its use."""

    events: list[tuple[int, int]]
    sizes: list[int]
    kinds: list[str]
    standing: list[int]  # the slots that were there before the first step
    calls: list[KernelCall]  # only for a plan
    weights: list[TapedWeight]
    blocks: str = ""  # such as "32 × LlamaDecoderLayer"
    flows: list[Flow] = []  # for a plan: one for each call but number 0, and empty in the update
