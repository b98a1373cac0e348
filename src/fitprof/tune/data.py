"""Whether a change makes the loader repeat or lose data that the script alone does not."""

from collections.abc import Callable
from typing import NamedTuple

from fitprof.analysis.units import plural
from fitprof.tune.protocol import DataFacts

CHANGES = ("num_workers", "persistent_workers")
_LEAST_DISTINCT = 0.75  # of the baseline's; two workers that read the same give a half
_RESEED = (
    "Seed the dataset's own generator in a worker_init_fn from torch.initial_seed(), or draw from "
    "torch's generator."
)
_SPLIT = "Split the IterableDataset among the workers by torch.utils.data.get_worker_info()."


class DataFault(NamedTuple):
    """What goes wrong with the data, and how the user can make the change safe."""

    what: str
    remedy: str


def fault(seen: DataFacts, baseline: Callable[[], DataFacts]) -> DataFault | None:
    """The baseline's facts cost a trial, so they are asked for only if something looks wrong."""
    if seen.same_in_workers and (
        not baseline().same_in_workers or seen.workers > baseline().workers
    ):
        return DataFault("each worker repeats the others' random draws", _RESEED)
    restarts = seen.same_in_epochs or seen.same_first_batch
    if restarts and not (baseline().same_in_epochs or baseline().same_first_batch):
        return DataFault("each epoch repeats the last one's samples or random draws", _RESEED)
    if seen.shared_file and (not baseline().shared_file or seen.workers > baseline().workers):
        return DataFault(
            f"the workers share one position in {seen.shared_file}, and so can read wrong samples",
            "Open the file in each worker, at its first sample, and not in the dataset's __init__.",
        )
    if seen.stale and not baseline().stale:
        return DataFault(
            f"persistent workers miss the change of {seen.stale} between epochs",
            "Keep that value in shared memory, such as a tensor after share_memory_().",
        )
    if seen.stream is None or seen.workers == baseline().workers:
        return None
    return _stream_fault(seen, baseline())


def _stream_fault(seen: DataFacts, usual: DataFacts) -> DataFault | None:
    ours, theirs = seen.stream or [], usual.stream or []
    both = min(len(ours), len(theirs))
    if len(set(ours[:both])) < _LEAST_DISTINCT * len(set(theirs[:both])):
        return DataFault("under equal seeds, the workers repeat each other's samples", _SPLIT)
    counts = f"an epoch has {plural(len(ours), 'sample')}"
    if seen.stream_ended and len(ours) < len(theirs):
        least = "" if usual.stream_ended else "at least "
        return DataFault(f"it loses samples: {counts} in place of {least}{len(theirs):,}", _SPLIT)
    if usual.stream_ended and (
        len(ours) > len(theirs) or len(set(ours)) < len(set(theirs)) <= both
    ):
        what = f"it repeats samples: {counts}, {len(set(ours)):,} of them distinct"
        if seen.stream_ended or len(ours) > len(theirs):
            return DataFault(f"{what}, in place of {len(theirs):,}", _SPLIT)
    return None


def caveat(seen: DataFacts) -> str | None:
    """What the check could not tell, or found in the script as it is."""
    if seen.unchecked:
        return f"Whether the workers repeat or lose data could not be checked ({seen.unchecked})."
    if seen.same_in_workers or seen.same_in_epochs:
        return f"The workers repeat random draws, as they do in the script as it is. {_RESEED}"
    if seen.shared_file:
        return f"The workers share one position in {seen.shared_file}, as in the script as it is."
    if seen.cache:
        return (
            f"{seen.cache} fills as samples are read. Each worker has a copy of its own, and the "
            "trials saw it nearly empty, so later epochs may gain less, or lose."
        )
    if seen.stream is not None and not seen.stream_ended:
        return (
            f"Only the first {plural(len(seen.stream), 'sample')} of the IterableDataset were "
            "checked for repeats. Check that these workers together read all of it, and only once."
        )
    return None
