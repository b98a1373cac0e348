"""Rules about the host: its cores, Python's garbage collector, debug modes and stalls."""

from statistics import median

from fitprof.analysis.findings.finding import FAULT, Finding, matters
from fitprof.analysis.findings.line_rules import described, where, with_added_line
from fitprof.analysis.findings.options import option
from fitprof.analysis.metrics import main_trace
from fitprof.analysis.roofline import passes_ms
from fitprof.analysis.units import ms, plural, share
from fitprof.record.parts import (
    ANOMALY,
    DEBUG,
    DETERMINISTIC,
    GARBAGE,
    LAUNCH_BLOCKING,
    PHASES,
    Record,
    Steps,
)

_MOST_SAVED, _LEAST_WAIT_A_THREAD = 0.95, 0.05
# Where deterministic algorithms are slower, or fill memory that would be left as it is.
_DETERMINISTIC_ON_CPU = ("aten::fill_", "aten::_index_put_impl_", "aten::put_")
_DETERMINISTIC_ON_GPU = (
    *_DETERMINISTIC_ON_CPU,
    "aten::scatter",
    "aten::index_add",
    "aten::index_copy",
)


def cpu_contention(record: Record, steps: Steps) -> Finding | None:
    """The wait for a core. Another job is blamed only for a longer wait than other causes."""
    used, setup = record.cores, record.setup
    if used is None:
        return None
    cores, threads, workers = setup.cpu_cores or 1, setup.torch_threads or 1, setup.num_workers or 0
    threads = threads if setup.device_type == "cpu" else 1
    throttled = used.throttled_cores or 0.0
    waiting = min(_MOST_SAVED, max(used.waiting_threads, throttled / threads))
    if threads == 1:  # other threads wait too, but the step loses only what its own does
        waiting = min(waiting, 1 - used.busy_share)
    fewer, least_share = max(1, cores - workers), 0.1
    if throttled > 0.1 * max(1.0, used.waiting_threads):
        cause = f"The container's CPU quota of {plural(cores, 'core')} throttles the process"
        advice = f"Raise the quota, or use at most {cores} torch threads and workers in total."
    elif threads > cores:
        cause = f"torch runs {threads} threads on {plural(cores, 'core')}"
        advice = f"Call torch.set_num_threads({fewer}), or set OMP_NUM_THREADS={fewer}."
    elif workers + threads > cores and threads > fewer:
        cause = f"{plural(workers, 'worker')} and {threads} torch threads share {cores} cores"
        advice = f"Leave cores for the workers: call torch.set_num_threads({fewer})."
    elif workers > cores:
        cause = f"{workers} workers share {plural(cores, 'core')} with training"
        advice = f"Try {option(setup, 'workers', cores)}."
    elif (
        workers + threads > cores or used.waiting_threads < _LEAST_WAIT_A_THREAD * threads
    ):  # fewer workers would only move the wait to the loader
        return None
    elif used.foreign_cores is None:
        cause, least_share = "It is not known what else runs on this process's cores", 0.25
        advice = "Look with top, and give this job cores of its own."
    elif used.foreign_cores < min(0.25, used.waiting_threads / 2):
        return None  # its own threads, such as gloo's
    else:
        cause, least_share = "Another job uses this process's cores", 0.25
        advice = "Find it with top, and stop it or give this job cores of its own."
    cost_ms = waiting * steps.total_ms
    if not matters(cost_ms, steps.total_ms, least_share):
        return None
    count = f"on average, {used.waiting_threads:.1f} threads are waiting for a core"
    return Finding("cpu_contention", f"{cause}: {count}.", advice, cost_ms)


def gc_pauses(record: Record, steps: Steps) -> Finding | None:
    pauses = record.garbage
    # One full collection comes in most runs, and says nothing of a longer one.
    if pauses is None or not matters(pauses.ms - pauses.longest_ms / steps.count, steps.total_ms):
        return None
    cost_ms = min(pauses.ms, steps.total_ms)
    evidence = (
        f"Garbage collection takes {share(cost_ms / steps.total_ms)} of a step ({ms(cost_ms)}), "
        f"in pauses of up to {ms(pauses.longest_ms)}."
    )
    if 2 * pauses.called_ms < pauses.ms:
        advice = (
            "Call gc.freeze() and gc.set_threshold(100_000) before training, or create fewer "
            "small Python objects in each step."
        )
        return Finding("gc_pauses", evidence, advice, cost_ms, expected_ms=_on_cpu(record, cost_ms))
    calls = (x for x in record.lines if x.activity == GARBAGE or "gc.collect(" in (x.source or ""))
    line = next(calls, None)
    evidence += f" gc.collect() is called{f' at {described(line)}' if line else ''}."
    advice = "Remove the gc.collect() call, or call it once per epoch."
    at = where(line) if line else None
    return Finding("gc_pauses", evidence, advice, cost_ms, at, FAULT, _on_cpu(record, cost_ms))


def _on_cpu(record: Record, cost_ms: float) -> float | None:
    """A busy device may hide a pause of the host."""
    return None if record.setup.clock == "device" else cost_ms


def anomaly_detection(record: Record, steps: Steps) -> Finding | None:
    if ANOMALY not in record.debug_modes:
        return None
    evidence = "Anomaly detection is on: it saves each operator's stack trace and checks gradients."
    advice = "Remove Trainer(detect_anomaly=True) or torch.autograd.set_detect_anomaly(True)."
    if saving_ms := sum(line.own_ms for line in record.lines if line.activity == DEBUG):
        evidence += (
            f" The stack traces alone take {ms(min(saving_ms, passes_ms(record)))} per step."
        )
    return Finding("debug_mode", evidence, advice, passes_ms(record) or None)


def launch_blocking(record: Record, steps: Steps) -> Finding | None:
    if LAUNCH_BLOCKING not in record.debug_modes:
        return None
    trace = main_trace(record)
    evidence = "CUDA_LAUNCH_BLOCKING=1 makes the CPU wait for each kernel."
    busy_us = trace.figures.get("device_busy_us") if trace and trace.figures.get("steps") else None
    idle_ms = (
        steps.total_ms - busy_us / trace.figures["steps"] / 1000 if trace and busy_us else None
    )
    advice = "Remove CUDA_LAUNCH_BLOCKING from the environment."
    return Finding("debug_mode", evidence, advice, max(0.0, idle_ms) if idle_ms else None)


def deterministic_algorithms(record: Record, steps: Steps) -> Finding | None:
    """Goes by the traced time of the operators that the mode slows. Convolutions do not count."""
    trace, on_cpu = main_trace(record), record.setup.device_type == "cpu"
    if DETERMINISTIC not in record.debug_modes or not (trace and trace.figures.get("steps")):
        return None
    names = _DETERMINISTIC_ON_CPU if on_cpu else _DETERMINISTIC_ON_GPU
    spent = {
        op.name: (op.total_us if on_cpu else op.device_us or 0.0) / 1000 / trace.figures["steps"]
        for op in trace.operators
        if op.name.startswith(names)
    }
    cost_ms = min(sum(spent.values()), _MOST_SAVED * steps.total_ms)
    if not matters(cost_ms, steps.total_ms):
        return None
    evidence = (
        f"Deterministic algorithms are on, and the operators that they slow take {ms(cost_ms)} "
        f"per step, mostly {max(spent, key=spent.__getitem__)}."
    )
    advice = (
        "Switch them off if runs need not repeat bit for bit. Otherwise set "
        "torch.utils.deterministic.fill_uninitialized_memory = False."
    )
    return Finding("debug_mode", evidence, advice, cost_ms)


def stalls(record: Record, steps: Steps) -> Finding | None:
    """Steps that take over three times the median: several, or one that loses a second."""
    recurring = steps.stalls > 1 or steps.stall_ms * steps.count >= 1000
    if not (recurring and matters(steps.stall_ms, steps.total_ms, least_share=0.2)):
        return None
    points = [point for point in record.series if point.phases_ms]
    beyond = {
        phase: sum(times) - len(times) * median(times)
        for phase, times in zip(PHASES, zip(*(point.phases_ms for point in points)))
    }
    phase = max(beyond, key=beyond.__getitem__, default=None)
    of_updates = phase == "optimizer" or (phase == "backward" and record.setup.world_size > 1)
    if of_updates and (record.setup.accumulate_grad_batches or 1) > 1:
        return None  # those are the updates
    evidence = (
        f"{steps.stalls:,} of {plural(steps.count, 'clean step')} stall, so the mean, "
        f"{ms(steps.total_ms)}, is far above the median, {ms(steps.p50_ms)}."
    )
    if phase is not None:
        worst = max(points, key=lambda point: point.total_ms or 0.0)
        evidence += f" The time is lost in {phase}, and step {worst.step:,} is the slowest."
    advice = {
        "loader": "Look for large samples, slow storage, or the opening of a new shard.",
        "other": "Look for a hook or a logger that runs every N steps.",
    }.get(phase or "", "Look for work that runs every N steps, or for very large batches.")
    return with_added_line(
        Finding("stalls", evidence, advice, steps.stall_ms), record, steps.stall_ms
    )


RULES = (
    *(cpu_contention, gc_pauses, stalls),
    *(anomaly_detection, launch_blocking, deterministic_algorithms),
)
