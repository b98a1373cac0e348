"""What FSDP and FSDP2 add to a step, in the order and on the streams that torch's code uses."""

from collections import defaultdict

from msgspec.structs import replace

from fitprof.estimator.devices.allocator import round_up
from fitprof.estimator.planning.layouts.part import Part
from fitprof.estimator.planning.program import CAST, GATHER, REDUCE, Collective, Group
from fitprof.estimator.planning.setting import Setting
from fitprof.estimator.planning.strategies import Strategy, whole_bytes
from fitprof.estimator.tape import (
    GATHERED,
    GRADIENTS,
    PARAMETERS,
    ROOT,
    TEMPORARIES,
    TapedWeight,
)


class Sharded(Strategy):
    """FSDP and FSDP2 alike: units that are gathered for each pass, and reduced after the second."""

    def __init__(self, part: Part, setting: Setting) -> None:
        super().__init__(part, setting)
        sharding = setting.sharding
        assert sharding is not None
        if not sharding.in_blocks:
            self.weights = [replace(weight, unit=ROOT) for weight in self.weights]
        self.units: defaultdict[int, list[TapedWeight]] = defaultdict(list)
        for weight in self.weights:
            self.units[weight.unit].append(weight)
        self.reduce_itemsize = sharding.reduced.itemsize if sharding.reduced else None
        self.devices = sharding.ranks or setting.devices  # among which a weight is divided
        self.group = Group.ALL if self.devices == setting.devices else Group.NODE
        self.offloads = setting.offload == "all"
        self.unreduced: dict[int, list[int]] = {}  # each unit's whole gradients, under `no_sync`
        self._skips_sync = sharding.skips_sync
        self.gathered: dict[int, list[int]] = {}  # the slots of each unit's whole weights
        self.shards: dict[int, int] = {}  # the slot of each unit's reduced gradient
        self._reshards = sharding.reshards  # after the forward pass. ZeRO-2 does not.
        self._forward_order: list[int] = []
        self._complete: defaultdict[int, list[TapedWeight]] = defaultdict(list)
        self._last_reduction: int | None = None

    def updated_share(self) -> float:
        return 1 / self.devices

    @property
    def syncs(self) -> bool:
        """Whether this batch's gradients are reduced. Else each rank keeps them whole."""
        return self.last_batch or not self._skips_sync

    def place_shard(self, size: int) -> None:
        if self.offloads:
            self.program.offloaded_bytes += 2 * size  # with its gradient
        else:
            self.program.allocate(size, PARAMETERS)

    def start_gather(self, size: int, ahead: bool) -> int:
        self.program.run.offloaded_bytes += size // self.devices * self.offloads
        return self.program.start(Collective(size, ahead=ahead, group=self.group))

    def start_reduction(self, size: int) -> int:
        """Under HSDP, the nodes then add up their shards."""
        self.program.run.offloaded_bytes += size // self.devices * self.offloads
        started = self.program.start(Collective(size, group=self.group))
        if self.group is Group.ALL:
            return started
        return self.program.start(Collective(size // self.devices, 2, group=Group.ACROSS))

    def gather(self, unit: int, backward: bool) -> None:
        """Returns with the unit whole."""
        raise NotImplementedError

    def prefetch(self, unit: int) -> None:
        raise NotImplementedError

    def reduce(self, unit: int, weights: list[TapedWeight]) -> int | None:
        """Frees the unit's weights and gradients. Gives the collective that it has started."""
        raise NotImplementedError

    def reshard(self, unit: int) -> None:
        self.program.free(*self.gathered.pop(unit, ()))

    def keep_shard(self, unit: int, reduced: int, elements: int, itemsize: int) -> None:
        """Casts a reduced gradient to its weights' type, and adds it to an earlier one."""
        master = self.units[unit][0].master_itemsize
        if master != itemsize:
            reduced, narrow = self.program.allocate(elements * master, GRADIENTS, REDUCE), reduced
            self.program.free(narrow)
        if self.offloads or self.shards.setdefault(unit, reduced) != reduced:
            self.program.free(reduced)

    def batch_begins(self, last: bool) -> None:
        super().batch_begins(last)
        self._forward_order = []
        self.unit_begins(ROOT, backward=False)

    def unit_begins(self, unit: int, backward: bool) -> None:
        if self.units.get(unit):
            self.gather(unit, backward)
        if backward:
            order = self._forward_order
            if unit in order:
                del order[len(order) - 1 - order[::-1].index(unit) :]
            if order and order[-1] not in self.gathered:
                self.prefetch(order[-1])

    def unit_ends(self, unit: int, backward: bool) -> None:
        if not backward:
            self._forward_order += [unit] * bool(self.units.get(unit))
            if self._reshards:
                self.reshard(unit)
        elif unit in self._complete:
            self._last_reduction = self.reduce(unit, self._complete.pop(unit))
        elif self.syncs or self._reshards:
            self.reshard(unit)

    def zero_grad(self) -> None:
        self.program.free(*self.shards.values())
        self.shards = {}

    def backward_begins(self) -> None:
        self.unit_begins(ROOT, backward=True)

    def gradient_is_complete(self, index: int) -> None:
        self._complete[self.weights[index].unit].append(self.weights[index])

    def backward_ends(self) -> None:
        for unit in {*self._complete, *self.gathered}:
            self.unit_ends(unit, backward=True)
        self.program.wait(self._last_reduction)
        self._last_reduction = None


class Fsdp(Sharded):
    """FSDP, which keeps a unit's weights in one flat tensor. On one device it shards nothing."""

    def set_up(self) -> None:
        program = self.program
        self._started: dict[int, int] = {}
        for unit in sorted(self.units, key=lambda unit: (unit == ROOT, unit)):
            weights = self.units[unit]
            parts = [program.allocate(w.elements * w.master_itemsize, TEMPORARIES) for w in weights]
            size = self._elements(unit) * weights[0].master_itemsize
            flat = program.allocate(size, PARAMETERS)
            program.free(*parts)
            if self.devices > 1 or self.offloads:
                self.place_shard(size // self.devices)
                program.free(flat)

    def _elements(self, unit: int) -> int:
        return round_up(sum(weight.elements for weight in self.units[unit]), self.devices)

    def prefetch(self, unit: int, ahead: bool = False) -> None:
        program, first = self.program, self.units[unit][0]
        size, casts = self._elements(unit) * first.itemsize, first.itemsize != first.master_itemsize
        copies = casts or self.offloads
        narrow = [program.allocate(size // self.devices, GATHERED, CAST)] if copies else []
        self.gathered[unit] = narrow
        if self.devices > 1:
            self.gathered[unit] = [program.allocate(size, GATHERED, GATHER)]
            program.free(*narrow)
        self._started[unit] = self.start_gather(size, ahead)

    def gather(self, unit: int, backward: bool) -> None:
        if unit not in self.gathered:
            self.prefetch(unit, ahead=not backward)
        self.program.wait(self._started.pop(unit, None))

    def reduce(self, unit: int, weights: list[TapedWeight]) -> int | None:
        program, elements, itemsize = self.program, self._elements(unit), weights[0].itemsize
        # The weights are views made on the gathering stream, so autograd goes on there.
        sums = [program.allocate(whole_bytes(w), GRADIENTS, GATHER) for w in weights if w.summed]
        program.free(*(weight.gradient for weight in weights if weight.summed))
        flat = program.allocate(elements * itemsize, GRADIENTS, GATHER)
        program.copy(2 * elements * itemsize)
        program.free(*sums, *(weight.gradient for weight in weights))
        if unit in self.unreduced:
            program.copy(3 * elements * itemsize)
            program.free(flat)
            (flat,) = self.unreduced.pop(unit)
        if self.syncs or self._reshards:
            self.reshard(unit)
        if not self.syncs:
            self.unreduced[unit] = [flat]
            return None
        wire = self.reduce_itemsize or itemsize
        cast = program.allocate(elements * wire, TEMPORARIES, REDUCE) if wire != itemsize else None
        if self.devices == 1:
            self.keep_shard(unit, cast or flat, elements, wire)
            program.free(cast and flat)
            return None
        shard = elements // self.devices
        self.keep_shard(unit, program.allocate(shard * wire, GRADIENTS, REDUCE), shard, wire)
        program.free(cast, flat)
        return self.start_reduction(elements * wire)


class Fsdp2(Sharded):
    """FSDP2, which divides each weight's rows, and copies into and out of one buffer a unit."""

    def set_up(self) -> None:
        self._arriving: dict[int, tuple[int, int]] = {}  # each unit's buffer and collective
        self._last_buffer: int | None = None  # in forward, it is held until the next is there
        self._last_input: int | None = None  # of a reduction, likewise
        self._reducing: int | None = None
        for weight in self.weights:
            self.place_shard(self._padded(weight) // self.devices * weight.master_itemsize)

    def _padded(self, weight: TapedWeight) -> int:
        return weight.elements // max(1, weight.rows) * round_up(weight.rows, self.devices)

    def _bytes(self, unit: int) -> int:
        return sum(self._padded(weight) * weight.itemsize for weight in self.units[unit])

    def prefetch(self, unit: int, ahead: bool = False) -> None:
        if unit not in self._arriving and (self.devices > 1 or self.offloads):
            program, size = self.program, self._bytes(unit)
            casts = any(weight.itemsize != weight.master_itemsize for weight in self.units[unit])
            narrow = program.allocate(size // self.devices, GATHERED, CAST) if casts else None
            buffer = program.allocate(size, GATHERED, CAST)
            program.free(narrow)
            self._arriving[unit] = buffer, self.start_gather(size, ahead)

    def gather(self, unit: int, backward: bool) -> None:
        if unit in self.gathered:
            return
        program = self.program
        self.prefetch(unit, ahead=not backward)
        buffer, started = self._arriving.pop(unit, (None, None))
        program.wait(started)
        program.free(self._last_buffer)
        sizes = (self._padded(weight) * weight.itemsize for weight in self.units[unit])
        self.gathered[unit] = [program.allocate(size, GATHERED) for size in sizes]
        program.copy(2 * self._bytes(unit))
        self._last_buffer = buffer
        if backward:
            program.free(buffer)

    def forward_ends(self) -> None:
        self.program.free(self._last_buffer)

    def reduce(self, unit: int, weights: list[TapedWeight]) -> int | None:
        program, wire = self.program, self.reduce_itemsize or weights[0].itemsize
        gradients = self._summed(unit, weights, wire)
        self.reshard(unit)
        if not self.syncs:
            self.unreduced[unit] = gradients
            return None
        program.wait(self._reducing)
        program.free(self._last_input)
        elements = sum(map(self._padded, weights))
        self._last_input = program.allocate(elements * wire, TEMPORARIES)
        program.copy(elements * (wire + weights[0].itemsize))
        program.free(*gradients)
        shard = elements // self.devices
        self.keep_shard(unit, program.allocate(shard * wire, GRADIENTS, REDUCE), shard, wire)
        self._reducing = self.start_reduction(elements * wire)
        return self._reducing

    def _summed(self, unit: int, weights: list[TapedWeight], itemsize: int) -> list[int]:
        """The slots of the unit's gradients. Those that wait are summed in the type of the wire."""
        program, own = self.program, [w.gradient for w in weights if w.gradient is not None]
        if self.syncs and unit not in self.unreduced:
            return own
        sums = self.unreduced.pop(unit, [])
        for weight in weights if not sums else ():
            if weight.itemsize == itemsize and weight.gradient in program.born:
                sums.append(program.keep(weight.gradient, whole_bytes(weight)))
            else:
                sums.append(program.allocate(weight.elements * itemsize, GRADIENTS))
                program.free(weight.gradient)
        program.copy(sum(weight.elements for weight in weights) * 3 * itemsize)
        program.free(*own)
        return sums

    def backward_ends(self) -> None:
        super().backward_ends()
        self.program.free(self._last_input, *(buffer for buffer, _ in self._arriving.values()))
        self._arriving, self._reducing = {}, None
