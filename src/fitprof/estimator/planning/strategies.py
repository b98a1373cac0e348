"""What one device, DDP and ZeRO-1 add to a step: weights, kept gradients and DDP's buckets."""

from heapq import heapreplace

from msgspec.structs import replace

from fitprof.estimator.planning.layouts.part import Part
from fitprof.estimator.planning.program import CAST, Collective, Program
from fitprof.estimator.planning.setting import LIGHTNING, Setting
from fitprof.estimator.tape import (
    GRADIENT_BUCKETS,
    GRADIENTS,
    OPTIMIZER_STATE,
    PARAMETERS,
    TEMPORARIES,
    TapedWeight,
)

_MIB = 1 << 20
_FIRST_BUCKET, _BUCKET, _BROADCAST = _MIB, 25 * _MIB, 250 * _MIB
_MASTER_ITEMSIZE = 4
_UPDATE_PASSES = 7  # Adam reads a gradient, and reads and writes a weight and two moments


class Strategy:
    """One device. Each other strategy overrides the hooks at which it does more."""

    def __init__(self, part: Part, setting: Setting) -> None:
        self.part, self.setting, self.devices = part, setting, setting.devices
        self.program, self.weights = Program(part), part.tape.weights
        if setting.master_weights:
            self.weights = [_with_master(weight) for weight in self.weights]
        self.trained = [weight for weight in self.weights if weight.gradient is not None]
        self.last_batch = True  # of those that are accumulated
        self._kept: dict[int, int] = {}  # the slot that holds each weight's gradient

    def update_share(self) -> float:
        """The memory and the work of this rank's update, over those of its part on the tape."""
        masters = sum(map(master_bytes, self.trained))
        return masters / max(1, sum(map(whole_bytes, self.trained))) * self.updated_share()

    def updated_share(self) -> float:
        """Of the weights, those that this rank updates."""
        return 1.0

    def gradient_bytes(self) -> int:
        """Of those that the update reads."""
        return int(sum(map(master_bytes, self.trained)) * self.updated_share())

    def set_up(self) -> None:
        program = self.program
        for weight in self.weights:
            program.allocate(whole_bytes(weight), PARAMETERS)
        if self.setting.master_weights:
            program.allocate(sum(map(master_bytes, self.trained)), GRADIENTS)
            if self.setting.offload:
                program.offloaded_bytes += self.gradient_bytes()
            else:
                program.allocate(self.gradient_bytes(), OPTIMIZER_STATE)

    def batch_begins(self, last: bool) -> None:
        self.last_batch = last

    def unit_begins(self, unit: int, backward: bool) -> None:
        """Before a block's forward pass, or before its backward pass."""

    def unit_ends(self, unit: int, backward: bool) -> None:
        """After either."""

    def forward_ends(self) -> None:
        """Before the loss."""

    def zero_grad(self) -> None:
        self.program.free(*self._kept.values())
        self._kept = {}

    def backward_begins(self) -> None:
        """After the loss."""

    def gradient_is_complete(self, index: int) -> None:
        weight = self.weights[index]
        if self.setting.master_weights:  # it is added to its sum in float32
            self.program.copy(whole_bytes(weight) + 2 * master_bytes(weight))
            self.program.free(weight.gradient)
        elif index in self._kept:
            self.program.copy(3 * whole_bytes(weight))
            self.program.free(weight.gradient)
        elif weight.gradient is not None and weight.gradient in self.program.born:
            size = weight.gradient_elements * weight.itemsize or whole_bytes(weight)
            self._kept[index] = self.program.keep(weight.gradient, size)

    def backward_ends(self) -> None:
        """After the last gradient."""

    def update_ends(self) -> None:
        program, masters = self.program, self.gradient_bytes()
        weights = int(sum(map(whole_bytes, self.trained)) * self.updated_share())
        if self.setting.offload:
            program.run.host_bytes += _UPDATE_PASSES * masters
            program.run.offloaded_bytes += 2 * weights * (self.setting.offload == "optimizer")
        elif self.setting.master_weights and not self.setting.sharding:
            program.copy(2 * masters + weights)  # the weights are cast, and the sums are zeroed


def whole_bytes(weight: TapedWeight) -> int:
    return weight.elements * weight.itemsize


def master_bytes(weight: TapedWeight) -> int:
    return weight.elements * weight.master_itemsize


def _with_master(weight: TapedWeight) -> TapedWeight:
    trains = weight.gradient is not None
    return replace(weight, master_itemsize=_MASTER_ITEMSIZE) if trains else weight


class Ddp(Strategy):
    """DDP. It copies gradients into buckets, and reduces each once it is full."""

    def __init__(self, part: Part, setting: Setting) -> None:
        super().__init__(part, setting)
        self._views = setting.bucket_views  # gradients are parts of the buckets
        self._bucket_bytes = sum(map(whole_bytes, self.trained))
        self._buckets: list[int] = []
        self._order: list[int] = []  # the gradients' bytes, as the first reduction met them
        self._rebuilt, self._filled = False, 0
        self._started: list[int] = []

    def set_up(self) -> None:
        super().set_up()
        in_flight: list[int] = []
        stream = CAST * (self.setting.loop == LIGHTNING)  # which wraps the model on a side stream
        for size in _grouped([whole_bytes(w) for w in self.weights], _BROADCAST, _BROADCAST):
            self.program.free(*in_flight[:-1])
            in_flight.append(self.program.allocate(size, TEMPORARIES, stream))
        self.program.free(*in_flight)
        self._buckets = [self.program.allocate(self._bucket_bytes, GRADIENT_BUCKETS)]

    def batch_begins(self, last: bool) -> None:
        super().batch_begins(last)
        if self._order and not self._rebuilt:
            self.program.free(*self._buckets)
            for size in _grouped(self._order, _FIRST_BUCKET, _BUCKET):
                self.program.allocate(size, GRADIENT_BUCKETS)
            self._rebuilt = True

    def gradient_is_complete(self, index: int) -> None:
        super().gradient_is_complete(index)
        if self._views:
            self.program.free(self._kept.pop(index, None))
        if self.last_batch:
            size = whole_bytes(self.weights[index])
            self._order += [size] * (not self._rebuilt)
            self._filled += size
            self.program.copy(2 * size)
            if self._filled >= (_BUCKET if self._started else _FIRST_BUCKET):
                self._reduce()

    def _reduce(self) -> None:
        self._started.append(self.program.start(Collective(self._filled, rounds=2)))
        self._filled = 0

    def backward_ends(self) -> None:
        if self._filled:
            self._reduce()
        if self._started:
            self.program.wait(self._started[-1])
            self.program.copy(0 if self._views else 2 * self._bucket_bytes)
        self._started = []


class Zero1(Ddp):
    """DDP whose ranks each update a share of the weights, and then gather the others'."""

    def updated_share(self) -> float:
        """torch's ZeroRedundancyOptimizer deals out whole tensors. The trainers that keep master
        weights cut one flat tensor evenly."""
        if self.setting.master_weights:
            return 1 / self.devices
        loads = [0] * self.devices
        for elements in sorted((weight.elements for weight in self.trained), reverse=True):
            heapreplace(loads, loads[0] + elements)
        return max(loads) / max(1, sum(loads))

    def update_ends(self) -> None:
        super().update_ends()
        self.program.wait(self.program.start(Collective(self._bucket_bytes)))


def _grouped(sizes: list[int], first: int, later: int) -> list[int]:
    """A group is closed by the tensor that takes it to its limit."""
    groups = [0]
    for size in sizes:
        if groups[-1] >= (later if len(groups) > 1 else first):
            groups.append(0)
        groups[-1] += size
    return groups
