"""The rule about waiting for the data loader, and which remedy saves most of that."""

import math
from collections import Counter
from typing import NamedTuple

from fitprof.analysis import machine
from fitprof.analysis.findings.finding import Finding, matters
from fitprof.analysis.findings.line_rules import with_lines
from fitprof.analysis.findings.machine_rules import LESS_STORAGE
from fitprof.analysis.findings.options import option
from fitprof.analysis.findings.step_rules import one_collection_ms, takes
from fitprof.analysis.roofline import passes_ms
from fitprof.analysis.units import ms, plural, share, size
from fitprof.record.parts import GETITEM, TRANSFORM, Line, Record, Steps

_PARALLEL_SHARE = 0.5  # of forward and backward, taken to slow in step with a loss of threads
_ROW_MS, _TABLE_ROW_MS, _MANY_ROWS = 0.03, 0.5, 32  # a sample that is only looked up takes less
_HANDOVER_MS = 1.0  # for a batch, from a worker to the training process
_TABLE_ROW = (".iloc[", ".loc[")


class _Remedy(NamedTuple):
    """What to do, the evidence that it applies, and what it should save."""

    advice: str
    gain_ms: float | None = None
    evidence: str = ""


def loader_bound(record: Record, steps: Steps) -> Finding | None:
    setup, host_ms = record.setup, steps.host_phases_ms or steps.phases_ms
    wait_ms, workers = host_ms.get("loader", 0.0), setup.num_workers
    # On such a device the batch's copy waits for earlier work, which then hid the loader.
    hidden = not setup.splits_time and matters(host_ms.get("transfer", 0), steps.total_ms)
    if hidden or not matters(wait_ms - one_collection_ms(record, steps, "loader"), steps.total_ms):
        return None
    # Workers that cannot keep up deliver one batch per step between them.
    batch_ms = steps.total_ms * workers if workers else wait_ms
    lines = [line for line in record.lines if line.phase == "loader"]
    evidence = takes("The data loader", wait_ms, steps)
    if workers is not None:
        evidence += f" with num_workers={workers} on {plural(setup.cpu_cores or 1, 'core')}"
    evidence += _slowest_transform(record, lines, wait_ms)
    parallel = _more_workers(record, steps, wait_ms, batch_ms)
    best = _whole_batches(record, steps, lines, wait_ms, batch_ms)
    best = best or _cache(record, steps, lines, wait_ms) or parallel
    if (best.gain_ms or 0.0) < 0.8 * (parallel.gain_ms or 0.0):
        best, parallel = parallel, best
    advice = best.advice
    if best is not parallel and parallel.gain_ms:
        advice += f" Or {parallel.advice[0].lower()}{parallel.advice[1:]}"
    if (
        workers is not None
        and record.settings.get("transforms") == "False"
        and not (lines or best.evidence)
    ):
        advice += " transforms=True shows which transform is slow."
    more = best.evidence
    if waits := machine.storage_wait(record.machine):
        more, advice = f"{more} {waits}", f"{advice} Or {LESS_STORAGE[0].lower()}{LESS_STORAGE[1:]}"
    finding = Finding("loader_bound", f"{evidence}.", advice, wait_ms, expected_ms=best.gain_ms)
    return with_lines(finding, lines, "its workers' time" if workers else "that", more)


def _slowest_transform(record: Record, lines: list[Line], wait_ms: float) -> str:
    timed = {n: s.total_ms for n, s in record.sections.items() if n.startswith(TRANSFORM)}
    if timed and GETITEM in record.sections:
        name = max(timed, key=timed.__getitem__)
        whole_ms = sum(s.total_ms for n, s in record.sections.items() if n.startswith("loader/"))
        part = timed[name] / whole_ms if whole_ms else None
        return f"; {name.removeprefix(TRANSFORM)} is {share(part)} of the loading time"
    sampled = sum((Counter(line.transforms_ms) for line in lines), Counter[str]())
    for name, spent_ms in sampled.most_common(1):
        if (part := spent_ms / _sampled_ms(record, wait_ms)) >= 0.2:
            return f"; {name} is {share(part)} of the loading time"
    return ""


def _sampled_ms(record: Record, wait_ms: float) -> float:
    """The loader's lines are scaled to the wait, or to less if it was shorter when sampled."""
    stacks = (s for s in record.stacks if s.frames and s.frames[0].name == "loader")
    lines = (line for line in record.lines if line.phase == "loader")
    return max(sum(s.ms for s in stacks), sum(line.ms for line in lines)) or wait_ms


def _more_workers(record: Record, steps: Steps, wait_ms: float, batch_ms: float) -> _Remedy:
    """The workers get only the cores that the training leaves."""
    setup, rest_ms = record.setup, max(steps.total_ms - wait_ms, 1e-3)
    workers, cores = setup.num_workers, setup.cpu_cores or 1
    if workers is None:
        return _Remedy("Load batches in the background, for example in a DataLoader with workers.")
    if workers >= cores:
        return _Remedy("Every core has a worker, so load each sample faster, or get more cores.")
    wanted = min(cores, max(workers + 1, 2, math.ceil(1.25 * batch_ms / rest_ms)))
    busy_ms = record.cores.busy_share * steps.total_ms if record.cores else 0.0
    # The share of its time in which the loader needs a core, and does not wait for storage.
    working = 1.0 if workers else min(1.0, max(0.0, busy_ms - rest_ms) / wait_ms)
    shared_ms = (min(rest_ms, busy_ms) + working * batch_ms) / cores if busy_ms else 0.0
    advice = f"Try {option(setup, 'workers', wanted)}"
    advice += "." if setup.persistent_workers else f" with {option(setup, 'persistent')}."
    threads, left = setup.torch_threads or 1, max(1, cores - wanted)
    if setup.device_type == "cpu" and threads > left and working > 0.5:
        if _PARALLEL_SHARE * passes_ms(record) * (threads / left - 1) > wait_ms:
            return _Remedy(
                "Load each sample faster, or cache the preprocessed samples. Workers would take "
                "cores that the model needs."
            )
        advice += f" Leave cores for them with torch.set_num_threads({left})."
    if setup.iterable_dataset and not workers:
        advice += (
            " First split the IterableDataset's samples with get_worker_info(), or each "
            "worker repeats all of them."
        )
    return _Remedy(
        advice, max(0.0, steps.total_ms - max(rest_ms + _HANDOVER_MS, batch_ms / wanted, shared_ms))
    )


def _whole_batches(
    record: Record, steps: Steps, lines: list[Line], wait_ms: float, batch_ms: float
) -> _Remedy | None:
    rows, setup = record.setup.batch_size or 0, record.setup
    if rows < _MANY_ROWS or setup.iterable_dataset or setup.num_workers is None:
        return None
    in_table = sum(each.ms for each in lines if any(w in (each.source or "") for w in _TABLE_ROW))
    longest_ms = _TABLE_ROW_MS if 2 * in_table > _sampled_ms(record, wait_ms) else _ROW_MS
    if batch_ms > rows * longest_ms:
        return None
    dataset = (record.conditions and record.conditions.dataset) or "dataset"
    evidence = (
        f" It fetches {rows:,} rows of the {dataset} one by one, at {ms(batch_ms / rows)} each, "
        "and stacks them again."
    )
    advice = (
        "Keep the data in tensors and index a whole batch at once: use batch_size=None with a "
        "BatchSampler as the sampler, or give the dataset a __getitems__."
    )
    return _Remedy(advice, 0.9 * wait_ms, evidence)


def _cache(record: Record, steps: Steps, lines: list[Line], wait_ms: float) -> _Remedy | None:
    """The first epoch still does the work."""
    totals, found = record.totals, record.conditions
    part = sum(line.repeatable_ms for line in lines) / _sampled_ms(record, wait_ms)
    if totals.epochs < 2 or part < 0.4 or not (found and found.batch_bytes):
        return None
    epoch_bytes = found.batch_bytes * totals.steps / totals.epochs
    fits = 4 * epoch_bytes < (record.memory.host_total_bytes or math.inf)
    evidence = f" Every epoch repeats {share(part)} of the loading, which draws no random numbers."
    advice = (
        f"Do that work once and cache its results {'in memory' if fits else 'on disk'} (an epoch's "
        f"batches are {size(epoch_bytes)}), before any random augmentation."
    )
    gain_ms = min(wait_ms, part * steps.total_ms) if record.setup.num_workers else part * wait_ms
    return _Remedy(advice, gain_ms, evidence)
