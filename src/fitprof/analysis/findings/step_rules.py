"""Rules about the parts of a step."""

import math

from fitprof.analysis import ranks
from fitprof.analysis.findings.finding import Finding, matters
from fitprof.analysis.findings.line_rules import slow_line, with_lines
from fitprof.analysis.findings.options import can_fuse, option
from fitprof.analysis.roofline import passes_ms
from fitprof.analysis.units import ms, plural, share
from fitprof.record.parts import GETITEM, LOGGING, REDUCING, TRANSFORM, Record, Steps

_PARALLEL_SHARE = 0.5  # of forward and backward, taken to slow in step with a loss of threads
_CHEAPER_SAMPLES = (
    "Load each sample faster, or cache the preprocessed samples. Workers would take cores that "
    "the model needs."
)


def _takes(what: str, cost_ms: float, steps: Steps) -> str:
    part = share(cost_ms / steps.total_ms)
    return f"{what} takes {part} of a step ({ms(cost_ms)} of {ms(steps.total_ms)})"


def _more_workers(
    record: Record, steps: Steps, wait_ms: float, workers: int, cores: int
) -> tuple[str, float]:
    """The advice and its saving. The workers get only the cores that the training leaves."""
    setup, rest_ms = record.setup, max(steps.total_ms - wait_ms, 1e-3)
    # Workers that cannot keep up deliver one batch per step between them.
    batch_ms = steps.total_ms * workers if workers else wait_ms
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
            return _CHEAPER_SAMPLES, wait_ms
        advice += f" Leave cores for them with torch.set_num_threads({left})."
    if setup.iterable_dataset and not workers:
        advice += (
            " First split the IterableDataset's samples with get_worker_info(), or each "
            "worker repeats all of them."
        )
    return advice, steps.total_ms - max(rest_ms, batch_ms / wanted, shared_ms)


def loader_bound(record: Record, steps: Steps) -> Finding | None:
    host_ms = steps.host_phases_ms or steps.phases_ms
    wait_ms = host_ms.get("loader", 0.0)
    # On such a device the batch's copy waits for earlier work, which then hid the loader.
    hidden = not record.setup.splits_time and matters(host_ms.get("transfer", 0), steps.total_ms)
    if hidden or not matters(wait_ms, steps.total_ms):
        return None
    evidence, saving_ms = _takes("The data loader", wait_ms, steps), wait_ms
    setup = record.setup
    workers, cores = setup.num_workers, setup.cpu_cores or 1
    if workers is None:
        advice = "Load batches in the background, for example in a DataLoader with workers."
    elif workers >= cores:
        evidence += f" with num_workers={workers} on {plural(cores, 'core')}"
        advice = "Every core has a worker, so load each sample faster, or get more cores."
    else:
        evidence += f" with num_workers={workers} on {plural(cores, 'core')}"
        advice, saving_ms = _more_workers(record, steps, wait_ms, workers, cores)
    lines = [line for line in record.lines if line.phase == "loader"]
    transforms = {n: s.total_ms for n, s in record.sections.items() if n.startswith(TRANSFORM)}
    if transforms and GETITEM in record.sections:
        name = max(transforms, key=transforms.__getitem__)
        loading_ms = sum(s.total_ms for n, s in record.sections.items() if n.startswith("loader/"))
        part = share(transforms[name] / loading_ms) if loading_ms else share(None)
        evidence += f"; {name.removeprefix(TRANSFORM)} is {part} of the loading time"
    elif workers is not None and record.settings.get("transforms") == "False" and not lines:
        advice += " transforms=True shows which transform is slow."
    finding = Finding("loader_bound", evidence + ".", advice, max(0.0, saving_ms))
    return with_lines(finding, lines, "its workers' time" if workers else "that")


def slow_transfer(record: Record, steps: Steps) -> Finding | None:
    cost_ms = steps.phases_ms.get("transfer", 0.0)
    if not matters(cost_ms, steps.total_ms):
        return None
    advice = "Move work out of the batch transfer hooks and into the data loader's workers."
    if record.setup.device_type == "cuda":
        advice = (
            "Set pin_memory=True on the DataLoader, so that copies run at full speed."
            if record.setup.pin_memory is False
            else "Send fewer bytes: keep images as uint8 and convert them on the device."
        )
    evidence = _takes("Moving the batch to the device", cost_ms, steps)
    lines = (line for line in record.lines if line.phase == "transfer")
    return with_lines(Finding("slow_transfer", evidence + ".", advice, cost_ms), lines)


def slow_optimizer(record: Record, steps: Steps) -> Finding | None:
    cost_ms, setup = steps.phases_ms.get("optimizer", 0.0), record.setup
    if not matters(cost_ms, steps.total_ms, least_share=0.3):
        return None
    if can_fuse(setup):
        advice = option(setup, "fuse", setup.optimizer) + "."
    else:
        twice = 2 * (setup.accumulate_grad_batches or 1)
        advice = f"Step less often, with a larger batch or {option(setup, 'accumulate', twice)}."
    evidence = _takes(f"The optimizer ({setup.optimizer or 'unknown'})", cost_ms, steps)
    return Finding("slow_optimizer", evidence + ".", advice, cost_ms)


def slow_hooks(record: Record, steps: Steps) -> Finding | None:
    setup = record.setup
    # Without a logger, the time after the hooks is Lightning's own, or a wait for other ranks.
    hooks = {name: t for name, t in steps.hooks_ms.items() if name != LOGGING or setup.loggers}
    if not hooks:
        return None
    name = max(hooks, key=hooks.__getitem__)
    cost_ms = hooks[name]
    if not matters(cost_ms, steps.total_ms):
        return None
    if name == LOGGING:
        every = setup.log_every_n_steps or 1
        name = f"Logging to {setup.loggers} every {plural(every, 'step')}"
        advice = f"Log less often: {option(setup, 'log every', max(50, 10 * every))}."
    elif name == REDUCING:
        advice = "Synchronise the ranks only once per epoch: on_step=False, on_epoch=True."
    elif "ProgressBar" in name:
        advice = "Raise the progress bar's refresh_rate, or set enable_progress_bar=False."
    else:
        advice = f"Do the work in {name} only every N steps, or in a background thread."
    finding = Finding("slow_hooks", _takes(name, cost_ms, steps) + ".", advice, cost_ms)
    return with_lines(finding, (line for line in record.lines if line.hook == name))


def straggler(record: Record, steps: Steps) -> Finding | None:
    lag = ranks.straggler(record.ranks)
    if lag is None or not (lag.beyond_noise and matters(lag.ms, lag.step_ms)):
        return None
    evidence = (
        f"Rank {lag.rank} spends {ms(lag.typical_ms + lag.ms)} per step in {lag.phase}, against "
        f"{ms(lag.typical_ms)} on a typical rank. The others wait for it."
    )
    suspects = {
        "loader": "its shard of the data, its storage and its free cores",
        "hooks": "callbacks that run on this rank only",
    }.get(lag.phase, "whether its batches are larger, or its device is throttled or shared")
    return Finding("straggler", evidence, f"On rank {lag.rank}, check {suspects}.", lag.ms)


RULES = (straggler, loader_bound, slow_transfer, slow_optimizer, slow_hooks, slow_line)
RULES_WITHOUT_A_SPLIT = (loader_bound,)
