"""A run's verdict and its findings' titles, in words."""

from fitprof.analysis import roofline, run_time
from fitprof.analysis.findings import Finding, first_fault, unexplained_share, why_unknown
from fitprof.analysis.findings.finding import TIP
from fitprof.analysis.units import count, ms, share
from fitprof.record.job import Job
from fitprof.record.parts import Record, Trace
from fitprof.record.storage import DEATH
from fitprof.render import memory

_WORTH_TELLING = 0.1
TITLES = {
    "slow_line": "one line of your code is slow",
    "slow_operator": "the operators of one line take much of the step",
    "operator_loop": "a Python loop runs many small operators",
    "unused_gradients": "backward computes gradients that no optimizer uses",
    "recomputation": "activations are recomputed although memory has room",
    "dense_embedding": "every row of a large embedding is updated in each step",
    "math_attention": "attention runs without a fused kernel",
    "forward_only": "a forward pass without gradients takes much of the step",
    "repeated_forward": "the same layers run twice in a step",
    "graph_breaks": "graph breaks cut the compiled model into pieces",
    "eager_fallback": "torch.compile has fallen back to eager mode",
    "unused_gpu": "the GPU is not used",
    "host_tensors": "tensors are made on the CPU and copied in each step",
    "empty_cache": "the GPU's memory cache is emptied in each step",
    "cudnn_benchmark": "cuDNN keeps searching for algorithms",
    "needless_all_reduce": "gradients are all-reduced without an update",
    "ddp_options": "an option of DDP slows each step",
    "loader_bound": "training waits for the data loader",
    "loader_startup": "starting the data loader is slow",
    "slow_transfer": "moving batches to the device is slow",
    "slow_optimizer": "the optimizer is slow",
    "slow_hooks": "a hook or logging is slow",
    "validation_heavy": "validation takes much of the run",
    "checkpoint_heavy": "checkpoints take much of the run",
    "checkpoint_interval": "another checkpoint interval would lose less",
    "gpu_throttled": "the GPU is throttled",
    "storage_saturated": "training waits for a saturated disk",
    "recompilation": "torch.compile keeps recompiling",
    "slowdown": "steps get slower over the run",
    "stalls": "some steps stall",
    "cpu_contention": "training waits for a free CPU core",
    "gc_pauses": "garbage collection pauses training",
    "debug_mode": "a debugging mode is on",
    "slow_precision": "another precision is faster on this device",
    "padding": "much of each batch is padding",
    "small_batch": "the batch is too small to fill the device",
    "straggler": "one rank holds the others up",
    "out_of_memory": "the run was out of memory",
    "memory_growth": "memory keeps growing",
    "memory_near_limit": "memory is nearly full",
    "device_idle": "the GPU waits for the CPU",
    "host_sync": "CPU-GPU synchronisation stalls the GPU",
    "no_tensor_cores": "matmuls do not use the tensor cores",
    "exposed_communication": "training waits for communication",
}


def title(finding: Finding) -> str:
    return f"{'tip: ' * (finding.kind == TIP)}{TITLES[finding.id]} ({finding.id})"


def of_trace(found: list[Finding], trace: Trace) -> str:
    if trace.device_unread:
        return "unknown: fitprof cannot read this device's events"
    return title(found[0]) if found else "no finding"


def of_job(found: list[Finding], job: Job) -> str:
    if found:
        return title(found[0])
    return "unknown: the ranks could not be matched" if job.replayed_us is None else "no finding"


def ending(record: Record) -> str | None:
    """A sentence for a run that neither finished nor failed."""
    if record.status == "running":
        return "The run had not ended when this was saved: it is still running, or was killed."
    if record.error == DEATH:
        return f"The run died before its end, by {DEATH}."
    cause = f", by {record.error}" if record.error else ""
    return f"The run was killed before its end{cause}." if record.status == "killed" else None


def headline(record: Record, found: list[Finding]) -> str:
    if (use := record.memory.use) and use.shortage:
        return f"failed: o{memory.headline(use)[1:]}"
    if record.status == "failed":
        return f"failed: {record.error or 'the run ended in an exception'}"
    if (fault := first_fault(found)) and not record.hang:
        return title(fault)
    if why := why_unknown(record):
        return f"unknown: {why}"
    rest = unexplained_share(record) or 0.0
    unexplained = f"; {share(rest)} of a step is unexplained" * (rest >= _WORTH_TELLING)
    return f"healthy: {_largest_cost(record)}{unexplained}"


def _largest_cost(record: Record) -> str:
    users = (each for each in run_time.split(record).items() if each[0] != "fitprof")
    owner, spent_s = next(users, ("steps", 0.0))
    if owner == "steps" or record.totals.steps_s is None:
        return _largest_in_a_step(record)
    part = share(spent_s / record.totals.wall_s)
    return f"the largest cost is {owner}, {part} of the run; {_largest_in_a_step(record)}"


def _largest_in_a_step(record: Record) -> str:
    assert record.steps is not None
    passes_ms, achieved = roofline.passes_ms(record), roofline.of_passes(record)
    name = "forward and backward take" if "backward" in record.steps.phases_ms else "forward takes"
    others = {k: t for k, t in record.steps.phases_ms.items() if k not in ("forward", "backward")}
    if others and max(others.values()) > passes_ms:
        phase = max(others, key=others.__getitem__)
        part = share(others[phase] / record.steps.total_ms)
        return f"{phase} takes {part} of a step, with no single large cause"
    words = f"{name} {share(passes_ms / record.steps.total_ms)} of a step"
    if achieved is None:
        return (
            f"{words}, in the model's operators; their FLOPs, and so their efficiency, are unknown"
        )
    words += f", at {count(achieved.flops_per_s, 'FLOP/s')}"
    if achieved.of_limit is None:
        return f"{words}; the device's limit is unknown"
    return f"{words}, which is {share(achieved.of_limit)} of the device's {achieved.bound} limit"


def saving(finding: Finding, record: Record | None = None) -> str:
    if finding.saving_ms is None:
        return ""
    known = finding.expected_ms is not None
    gain_ms = finding.saving_ms if finding.expected_ms is None else finding.expected_ms
    part = run_time.share_of_run(record, gain_ms) if record and finding.id != "slowdown" else None
    of_run = f", {share(part)} of the run" * bool(part)
    return f"A fix {'should save' if known else 'saves at most'} {ms(gain_ms)} per step{of_run}."
