"""The rule about a run that was out of memory, and the words for who holds the memory."""

from pathlib import PurePath

from fitprof.analysis.findings.finding import Finding
from fitprof.analysis.units import size
from fitprof.record.memory import ACTIVATIONS, KEPT, OTHER, Holder, MemoryUse, Shortage
from fitprof.record.parts import Record

_WORTH_TELLING = 0.005
_UNCHECKED = (
    "Use a smaller batch with gradient accumulation, activation checkpointing or mixed precision. "
    "No whole step could be replayed, so it is unknown what fits."
)


def out_of_memory(record: Record) -> Finding | None:
    return of_shortage(record.memory.use) if record.memory.use else None


def of_shortage(use: MemoryUse) -> Finding | None:
    if (shortage := use.shortage) is None:
        return None
    rest = [f"{name} {size(count)}" for name, count in use.wasted().items()]
    evidence = f"In use: {', '.join([*held(use).values(), *rest])}. {asked(shortage)}"
    kinds = (KEPT,) if shortage.cause == KEPT else (KEPT, ACTIVATIONS, OTHER)
    where = next((h.where for h in use.holders if h.where and h.kind in kinds), shortage.where)
    return Finding("out_of_memory", evidence, shortage.advice or _UNCHECKED, where=where)


def held(use: MemoryUse) -> dict[str, str]:
    """Each kind with its size, the largest first. The first two with a line also name that."""
    found, named = {}, 0
    for kind, count in use.by_kind().items():
        first = next((h for h in use.holders if h.kind == kind and (h.where or h.name)), None)
        line = ""
        if first and named < 2 and first.bytes > 0.05 * use.peak_bytes:
            part = "" if first.bytes > 0.95 * count else f"{size(first.bytes)} "
            line, named = f" ({part}{place(first)})", named + 1
        if count >= _WORTH_TELLING * use.peak_bytes:
            found[kind] = f"{kind} {size(count)}{line}"
    return found


def place(holder: Holder) -> str:
    """Such as "in self.outputs at train.py:20"."""
    words = (
        holder.name and f"in {holder.name}",
        holder.where and f"at {PurePath(holder.where).name}",
    )
    return " ".join(filter(None, words))


def asked(shortage: Shortage) -> str:
    who = PurePath(shortage.where).name if shortage.where else "The step"
    free = "" if shortage.free_bytes is None else f", with {size(shortage.free_bytes)} free"
    if shortage.capped:
        free += f" of the {size(shortage.total_bytes)} that set_per_process_memory_fraction allows"
    count = size(shortage.requested_bytes) if shortage.requested_bytes else "more"
    return f"{who} asked for {count}{free}."


def moment(shortage: Shortage) -> str:
    """Such as "in forward at step 57 on rank 1"."""
    words = (("in", shortage.phase), ("at step", shortage.step), ("on rank", shortage.rank))
    return " ".join(f"{word} {value}" for word, value in words if value is not None)
