"""Reads a memory snapshot. It is a pickle, so nothing but plain data is let through."""

import pickle
from pathlib import Path
from typing import Any, NamedTuple

from fitprof.analysis.memory import holders
from fitprof.analysis.memory.history import Snapshot, history
from fitprof.analysis.units import size
from fitprof.record.memory import OLDER, MemoryUse
from fitprof.record.storage import InputError

MAX_SNAPSHOT_BYTES = 1 << 30
_RECORD = "torch.cuda.memory._record_memory_history()"
# All that the unpickler and the analysis raise for bytes and values that are not what they expect.
_DAMAGE = (pickle.UnpicklingError, ValueError, TypeError, LookupError, AttributeError)
_DAMAGE += (ArithmeticError, RecursionError)  # type: ignore[assignment]


class Moments(NamedTuple):
    """The holders at the peak, and when memory ran out."""

    peak: MemoryUse
    failure: MemoryUse | None


class _PlainData(pickle.Unpickler):
    """Refuses every class and function, so loading runs no code."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it holds the object {module}.{name}, which was not loaded")


def is_pickle(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(1) == pickle.PROTO


def read(path: Path) -> Moments:
    """Of the device that failed, or else of the one with the highest peak."""
    if path.stat().st_size > MAX_SNAPSHOT_BYTES:
        raise InputError(f"{path} is past the limit of {size(MAX_SNAPSHOT_BYTES)} for a snapshot")
    if not is_pickle(path):
        raise InputError(
            f"{path} is not a torch memory snapshot, which is a plain pickle: it is empty, "
            "compressed, saved by torch.save, or another kind of file"
        )
    try:
        with path.open("rb") as file:
            found = _fullest(Snapshot.of(_PlainData(file).load()))
    except EOFError:
        raise InputError(f"{path} is truncated") from None
    except MemoryError:
        raise InputError(f"{path} is damaged, or too large for the memory here") from None
    except _DAMAGE as error:
        cause = str(error)[:200]
        raise InputError(f"{path} is damaged, or is not a torch memory snapshot: {cause}") from None
    if found is None:
        raise InputError(f"{path} holds no memory: torch had allocated none on a GPU")
    return found


def _fullest(snapshot: Snapshot) -> Moments | None:
    histories = {device: history(snapshot, device) for device in snapshot.devices()}
    if any(each.size < 0 for own in histories.values() for each in own.allocations):
        raise ValueError("it has a block of negative size")
    uses = {device: holders.at_peak(each) for device, each in histories.items()}
    if not uses:
        return None
    device = max(uses, key=lambda each: (bool(histories[each].failure), uses[each].peak_bytes))
    use, older = uses[device], uses[device].by_kind().get(OLDER)
    if len(uses) > 1:
        use.notes.append(f"This is device {device}, the fullest of the snapshot's {len(uses)}.")
    if not histories[device].events:
        use.notes.append("The snapshot has no history, so this is its last moment, and not a peak.")
    elif any(each.born < 0 and each.origin.kind for each in histories[device].allocations):
        use.notes.append(
            "The history lacks its beginning, as when max_entries is reached, so an earlier peak "
            "may have been higher."
        )
    if older:
        use.notes.append(
            f"{size(older)} is older than the recording, and has no line and no kind. Call "
            f"{_RECORD} before the model is built, with enough max_entries."
        )
    if failed := holders.at_failure(histories[device]):
        earlier = use.peak_bytes > failed.peak_bytes
        failed.notes = (
            use.notes + [f"At another moment, {size(use.peak_bytes)} was in use."] * earlier
        )
    return Moments(use, failed)
