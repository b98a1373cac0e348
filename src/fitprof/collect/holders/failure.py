"""The memory at the moment when it ran out, from the allocator's blocks and from the census."""

import re
from collections.abc import Iterator
from itertools import accumulate

import torch
from msgspec.structs import replace

from fitprof.analysis.memory import holders
from fitprof.analysis.memory.history import NEVER, Allocation, History
from fitprof.analysis.memory.origins import Origin
from fitprof.collect.holders.census import Census
from fitprof.collect.holders.recorded import RecordedStep
from fitprof.record import memory
from fitprof.record.memory import Holder, MemoryUse, Shortage

_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
_MOST_GROWTH = 1.6  # of activations, in a step whose batch was too small to be recorded
_BY_RECORDED = (
    "The failed step was not recorded, so its activations that no variable names have the lines "
    "of step {}."
)


def _stated(error: BaseException, pattern: str) -> int | None:
    """Only the message has the figures of that moment."""
    found = re.search(pattern.format(rf"([\d.]+) ({'|'.join(_UNITS)})"), str(error))
    return round(float(found[1]) * _UNITS[found[2]]) if found else None


def on_host(census: Census, error: BaseException) -> MemoryUse:
    found = holders.summed((census.in_step | census.lasting).values())
    shortage = Shortage(requested_bytes=_stated(error, "allocate {}"), where=census.origin.where)
    note = "On this device, only the tensors that a variable refers to are counted."
    return MemoryUse(
        peak_bytes=sum(each.bytes for each in found),
        reserved_bytes=None,
        holders=found,
        shortage=shortage,
        notes=[note],
    )


class DeviceFailure:
    """`history` is of the failed step if that was recorded, and else has only the blocks."""

    def __init__(
        self, census: Census, history: History, recorded: RecordedStep | None, error: BaseException
    ) -> None:
        self.history, self.recorded = history, recorded
        self.requested = history.failure.size if history.failure else _stated(error, "allocate {}")
        self.of_step: list[Allocation] = []  # the blocks that the failed step took
        self._census, self._error, self._notes = census, error, list[str]()

    def use(
        self, device: torch.device, standing: frozenset[tuple[int, int]], validating: bool
    ) -> MemoryUse:
        """`standing` are the addresses and sizes of the blocks from before the steady steps."""
        history, failure = self.history, self.history.failure
        found = holders.summed(self._holders(standing, validating))
        used, (free, total) = sum(each.bytes for each in found), torch.cuda.mem_get_info(device)
        reserved = failure.reserved_bytes if failure else history.reserved_bytes
        # Older versions of torch do not tell the share of the device that the user has allowed.
        fraction = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(device)
        if fraction < 1:
            total = int(fraction * total)
        outside = max(0, total - free - history.reserved_bytes)
        shortage = Shortage(
            requested_bytes=self.requested,
            where=self._census.origin.where,
            total_bytes=total,
            free_bytes=max(0, total - outside - reserved),
            fragmented_bytes=max(0, reserved - used),
            outside_bytes=outside,
            capped=fraction < 1,
        )
        return MemoryUse(
            peak_bytes=used,
            reserved_bytes=reserved,
            holders=found,
            course=holders.course(history),
            shortage=shortage,
            notes=self._notes,
        )

    def _holders(self, standing: frozenset[tuple[int, int]], validating: bool) -> Iterator[Holder]:
        census, history, unnamed = self._census, self.history, []
        moment = history.failure.event if history.failure else history.events
        kinds = holders.Kinds(history, moment)

        def stands(block: Allocation) -> bool:
            if standing:
                return (block.address, block.size) in standing
            return history.failure is not None and block.born < 0

        later = (
            census.lasting.get(each.address) for each in history.alive(moment) if not stands(each)
        )
        growing = {each.where for each in later if each}
        for block in history.alive(moment):
            address, stood = block.address if block.freed == NEVER else None, stands(block)
            if address in census.lasting:
                known = census.lasting[address]
                still = known.kind == memory.KEPT and known.where not in growing
                yield replace(known, bytes=block.size, kind=memory.OTHER if still else known.kind)
            elif block.born >= 0 and block.origin.kind:
                kind = kinds.of(block)
                if kind == memory.OTHER and address in census.in_step:  # as a loss's own tensors
                    kind = census.in_step[address].kind
                self.of_step += [block] * (kind not in (memory.KEPT, memory.WEIGHTS))
                yield holders.holder(block, kind)
            elif address in census.in_step:
                named = census.in_step[address]
                self.of_step += [block] * (
                    not stood and bool(standing or named.kind != memory.OTHER)
                )
                yield replace(named, bytes=block.size, kind=memory.OTHER if stood else named.kind)
            elif stood and not (census.graph_keeper and block.origin.kind == memory.ACTIVATIONS):
                yield Holder(kind=memory.OTHER, bytes=block.size)
            else:
                unnamed.append(block)
        yield from self._unnamed(unnamed, validating)
        # Unwinding has freed the values within the failing expression.
        held = sum(block.size for block in history.alive(moment))
        stated = None if history.failure else _stated(self._error, "allocated memory {} is")
        if stated and stated > 1.02 * held:
            self.of_step.append(Allocation(0, stated - held, 0, Origin(memory.TEMPORARIES)))
            yield Holder(kind=memory.TEMPORARIES, bytes=stated - held, where=census.origin.where)

    def _unnamed(self, blocks: list[Allocation], validating: bool) -> Iterator[Holder]:
        """Autograd holds these, for this step's backward pass or for a graph that is kept."""
        keeper, total = self._census.graph_keeper, sum(block.size for block in blocks)
        usual = self.recorded.activations() if self.recorded else []
        most = sum(each.size for each in usual)
        if self.history.failure:
            most = 0  # this step's own blocks are known
        elif not keeper:
            most = round(_MOST_GROWTH * most) if usual and not validating else total
        own = min(total, most)
        yield replace(keeper or Holder(kind=memory.KEPT, bytes=0), bytes=total - own)
        self.of_step += [Allocation(0, own, 0, Origin(memory.ACTIVATIONS))] * bool(own)
        if not (own and usual and self.recorded) or validating:
            yield Holder(kind=memory.ACTIVATIONS, bytes=own)
            return
        self._notes.append(_BY_RECORDED.format(self.recorded.step))
        reached = [
            a
            for a, before in zip(usual, accumulate((a.size for a in usual), initial=0))
            if before < own
        ]
        scale = own / sum(each.size for each in reached)
        for each in reached:
            yield replace(holders.holder(each, memory.ACTIVATIONS), bytes=int(scale * each.size))
