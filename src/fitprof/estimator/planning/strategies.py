"""What one device and DDP add to a step: its weights, its kept gradients, and DDP's buckets."""

from fitprof.estimator.planning.program import Collective, Program
from fitprof.estimator.tape import (
    GRADIENT_BUCKETS,
    PARAMETERS,
    TEMPORARIES,
    Tape,
    TapedWeight,
)

_MIB = 1 << 20
_FIRST_BUCKET, _BUCKET, _BROADCAST = _MIB, 25 * _MIB, 250 * _MIB


class Strategy:
    """One device. Each other strategy overrides the hooks at which it does more."""

    def __init__(self, tape: Tape, devices: int = 1) -> None:
        self.program, self.weights, self.devices = Program(tape), tape.weights, devices
        self.trained = [weight for weight in tape.weights if weight.gradient is not None]
        self.last_batch = True  # of those that are accumulated
        self._kept: dict[int, int] = {}  # the slot that holds each weight's gradient

    def update_share(self) -> float:
        """This rank's part of the memory and the work of the update on the tape."""
        return 1.0

    def gradient_bytes(self) -> int:
        return int(sum(map(whole_bytes, self.trained)) * self.update_share())

    def set_up(self) -> None:
        for weight in self.weights:
            self.program.allocate(whole_bytes(weight), PARAMETERS)

    def batch_begins(self, last: bool) -> None:
        self.last_batch = last

    def unit_begins(self, unit: int, backward: bool) -> None:
        """Before a block's forward pass, or before its backward pass."""

    def unit_ends(self, unit: int, backward: bool) -> None:
        """After either."""

    def forward_ends(self) -> None:
        """Before the loss."""

    def backward_begins(self, zero_grad: bool) -> None:
        if zero_grad:
            self.program.free(*self._kept.values())
            self._kept = {}

    def gradient_is_complete(self, index: int) -> None:
        weight = self.weights[index]
        if index in self._kept:
            self.program.copy(3 * whole_bytes(weight))
            self.program.free(weight.gradient)
        elif weight.gradient is not None and weight.gradient in self.program.born:
            self._kept[index] = self.program.keep(weight.gradient, whole_bytes(weight))

    def backward_ends(self) -> None:
        """After the last gradient."""


def whole_bytes(weight: TapedWeight) -> int:
    return weight.elements * weight.itemsize


class Ddp(Strategy):
    """DDP. It copies gradients into buckets, and reduces each once it is full."""

    def __init__(self, tape: Tape, devices: int, views: bool) -> None:
        super().__init__(tape, devices)
        self._views = views  # gradients are parts of the buckets
        self._buckets: list[int] = []
        self._order: list[int] = []  # the gradients' bytes, as the first reduction met them
        self._rebuilt, self._filled = False, 0
        self._started: list[int] = []

    def set_up(self) -> None:
        super().set_up()
        in_flight: list[int] = []
        for size in _grouped([whole_bytes(w) for w in self.weights], _BROADCAST, _BROADCAST):
            self.program.free(*in_flight[:-1])
            in_flight.append(self.program.allocate(size, TEMPORARIES))
        self.program.free(*in_flight)
        self._buckets = [self.program.allocate(self.gradient_bytes(), GRADIENT_BUCKETS)]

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
            self.program.copy(0 if self._views else 2 * self.gradient_bytes())
        self._started = []


def _grouped(sizes: list[int], first: int, later: int) -> list[int]:
    """A group is closed by the tensor that takes it to its limit."""
    groups = [0]
    for size in sizes:
        if groups[-1] >= (later if len(groups) > 1 else first):
            groups.append(0)
        groups[-1] += size
    return groups
