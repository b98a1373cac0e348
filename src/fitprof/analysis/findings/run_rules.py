"""Rules about what happens between the steps, and about the limits of memory."""

from collections import Counter
from itertools import takewhile

from msgspec.structs import replace

from fitprof.analysis.findings.finding import FAULT, Finding, matters
from fitprof.analysis.findings.growth_rules import memory_growth, slowdown
from fitprof.analysis.findings.line_rules import (
    advice_for,
    called_at,
    named,
    slowest_group,
    where,
    with_lines,
)
from fitprof.analysis.findings.options import mixed_precision, option
from fitprof.analysis.findings.restart_rules import checkpoints_against_failures
from fitprof.analysis.findings.setup_rules import RECOMPILE_LESS, compiled_at
from fitprof.analysis.restarts import checkpoint_interval
from fitprof.analysis.units import plural, seconds, share, size
from fitprof.record.parts import (
    BETWEEN_STEPS,
    LOADING,
    OPERATORS,
    PHASES,
    REST,
    STARTING,
    STEPPING,
    VALIDATING,
    Record,
    StackFrame,
    Steps,
)

_NO_HOOKS = (STARTING, LOADING, STEPPING, REST)
_LEAST_HOOK_S = 0.05  # each time that it runs
_ONE_COLLECTION_S = 0.35  # a full garbage collection falls somewhere in most runs
_NEAR_LIMIT, _MOSTLY_USED = 0.9, 0.7


def _spread(
    record: Record, steps: Steps, cost_s: float, least_share: float
) -> tuple[float, str] | None:
    """A cost outside the steps, in ms per step and in words, if it is that share of training."""
    totals = record.totals
    apart_s = totals.loader_restart_s + totals.validation_s + totals.checkpoint_s
    apart_s += totals.epoch_hooks_s or 0.0
    run_ms = steps.total_ms + 1000 * (apart_s + totals.recompile_s) / totals.steps
    cost_ms = 1000 * cost_s / totals.steps
    if not matters(cost_ms, run_ms, least_share):
        return None
    return cost_ms, f"{seconds(cost_s)}, {share(cost_ms / run_ms)} of the training time"


def loader_startup(record: Record, steps: Steps) -> Finding | None:
    restarts, setup = record.totals.epochs - 1, record.setup
    # An epoch's first batch has to be made however the loader starts.
    fetch_s = steps.phases_ms.get("loader", 0.0) / 1000 * max(1, setup.num_workers or 0)
    cost = _spread(record, steps, record.totals.loader_restart_s - restarts * fetch_s, 0.1)
    if cost is None or "loader" not in steps.phases_ms:
        return None
    if 2 * record.totals.loader_rebuild_s > record.totals.loader_restart_s:
        advice = (
            "train_dataloader() runs each epoch. Build the dataset once, in setup(), or set "
            "reload_dataloaders_every_n_epochs=0."
        )
    elif setup.num_workers and not setup.persistent_workers:
        advice = f"Set {option(setup, 'persistent')} {option(setup, 'on the loader')}."
    else:
        advice = "Make epochs longer, or set the dataset up once instead of every epoch."
    evidence = f"Restarting the data loader for {plural(restarts, 'epoch')} took {cost[1]}."
    return Finding("loader_startup", evidence, advice, cost[0], expected_ms=cost[0])


def validation_startup(record: Record, steps: Steps) -> Finding | None:
    totals = record.totals
    if totals.validations < 2 or not totals.validation_workers:
        return None
    restarts_s = totals.validation_parts.get(STARTING, 0.0) * (1 - 1 / totals.validations)
    if (cost := _spread(record, steps, restarts_s, 0.1)) is None:
        return None
    times = plural(totals.validations - 1, "more time")
    evidence = f"Starting the validation DataLoader's workers {times} took {cost[1]}."
    advice = "Set persistent_workers=True on the validation DataLoader."
    return Finding("loader_startup", evidence, advice, cost[0], expected_ms=cost[0])


def _slow_hooks(record: Record, steps: Steps, hooks: dict[str, float], times: int) -> list[Finding]:
    found = []
    for name, spent_s in hooks.items():
        slow = name not in _NO_HOOKS and spent_s >= max(_LEAST_HOOK_S * times, _ONE_COLLECTION_S)
        if slow and (cost := _spread(record, steps, spent_s, 0.1)):
            evidence = f"{name[:1].upper()}{name[1:]} took {cost[1]}."
            advice = "Do that work only every N epochs, or in a background thread."
            lines = (line for line in record.lines if line.hook in (name, BETWEEN_STEPS))
            found.append(with_lines(Finding("slow_hooks", evidence, advice, cost[0]), lines))
    return found


def slow_epoch_hooks(record: Record, steps: Steps) -> list[Finding]:
    totals = record.totals
    of_validation = _slow_hooks(record, steps, totals.validation_parts, totals.validations)
    return _slow_hooks(record, steps, totals.epoch_hooks, totals.epochs) + of_validation


def validation_heavy(record: Record, steps: Steps) -> Finding | None:
    totals, parts = record.totals, record.totals.validation_parts
    cost_s = totals.validation_s
    if validation_startup(record, steps):
        cost_s -= parts[STARTING]
    for hook in _slow_hooks(record, steps, parts, totals.validations):
        cost_s -= (hook.saving_ms or 0.0) * totals.steps / 1000
    hooks = parts.keys() - _NO_HOOKS
    lines = [line for line in record.lines if line.phase in (VALIDATING, BETWEEN_STEPS)]
    lines = [line for line in lines if line.hook not in hooks and totals.validations]
    group = slowest_group([line for line in lines if line.activity != OPERATORS], steps.total_ms)
    group_s = sum(line.own_ms for line in group) * totals.steps / 1000
    if group and group_s > cost_s / 3 and (cost := _spread(record, steps, group_s, 0.1)):
        evidence = f"In validation, {named(group)} took {cost[1]}"
        evidence += f", in {group[0].called}." if group[0].called else "."
        advice = advice_for(group[0]).replace("move it to the data loader's workers, ", "")
        return Finding("slow_line", evidence, advice, cost[0], where(group[0]), FAULT, cost[0])
    cost = _spread(record, steps, cost_s, 0.25)
    if cost is None or not totals.validations:
        return None
    evidence = (
        f"Validating every {plural(totals.steps / totals.validations, 'step')} took {cost[1]}"
    )
    advice = f"Validate less often {option(record.setup, 'validate less')}."
    if (loading_s := parts.get(LOADING, 0.0)) > cost_s / 2:
        evidence += f"; its data loader took {seconds(loading_s)} of that"
        advice = f"Give the validation DataLoader more workers. Or {advice[0].lower()}{advice[1:]}"
    finding = Finding("validation_heavy", f"{evidence}.", advice, cost[0])
    if caller := _caller(record):
        place = called_at(caller)
        return replace(finding, evidence=f"{evidence}, mostly from {place}.", where=caller.where)
    return with_lines(finding, lines)


def _caller(record: Record) -> StackFrame | None:
    """In a loop of the user's own, its line that starts most of the validation."""
    stacks = [stack for stack in record.stacks if stack.frames]
    in_loop = {f.name for s in stacks if s.frames[0].name in PHASES for f in s.frames[1:]}
    callers = Counter[StackFrame]()
    for stack in (s for s in stacks if s.frames[0].name == BETWEEN_STEPS):
        outside = takewhile(lambda f: f.where and f.name in in_loop - {"forward"}, stack.frames[1:])
        callers.update(dict.fromkeys([*outside][-1:], round(1000 * stack.ms)))
    return max(callers, key=callers.__getitem__, default=None)


def checkpoint_heavy(record: Record, steps: Steps) -> Finding | None:
    cost = _spread(record, steps, record.totals.checkpoint_s, 0.1)
    if cost is None or record.totals.checkpoints < 2:  # one save is the least that keeps the work
        return None
    if (interval := checkpoint_interval(record.attempts)) and interval.best_s <= interval.now_s:
        return None  # this job would lose more to its failures
    evidence = f"Saving {plural(record.totals.checkpoints, 'checkpoint')} took {cost[1]}."
    advice = f"Save less often ({option(record.setup, 'save less')}), or to a faster disk."
    return Finding("checkpoint_heavy", evidence, advice, cost[0])


def recompilation(record: Record, steps: Steps) -> Finding | None:
    totals = record.totals
    cost = _spread(
        record, steps, totals.recompile_s - totals.recompiles * steps.total_ms / 1000, 0.1
    )
    if cost is None or totals.recompiles < 2:  # once is how torch finds a dynamic dimension
        return None
    evidence = f"torch.compile recompiled in {totals.recompiles} steps, which took {cost[1]}."
    event = next(iter(record.conditions.recompilations), None) if record.conditions else None
    if event is not None:
        evidence += f" The last guard that failed for {compiled_at(event)} was: {event.reason}."
    gain_ms = cost[0] * (1 - 1 / totals.recompiles)
    at = event.where if event else None
    return Finding("recompilation", evidence, RECOMPILE_LESS, cost[0], at, FAULT, gain_ms)


def memory_near_limit(record: Record) -> Finding | None:
    """A device runs out of memory by what its allocator has reserved, not by what is in use."""
    memory = record.memory
    fullest = max(record.ranks, key=lambda rank: rank.reserved_bytes or 0, default=None)
    reserved = (fullest and fullest.reserved_bytes) or memory.reserved_bytes
    whose = f" on rank {fullest.rank}" if fullest and fullest.reserved_bytes else ""
    on_device = f"Reserved memory{whose}" if reserved else "Peak memory"
    for what, used, limit, owner in (
        (on_device, reserved or memory.peak_bytes, memory.device_total_bytes, "device"),
        ("Peak memory", memory.process_peak_bytes, memory.host_total_bytes, "host"),
    ):
        if used and limit and used >= _NEAR_LIMIT * limit:
            evidence = f"{what}, {size(used)}, is {share(used / limit)} of the {owner}'s memory."
            return Finding("memory_near_limit", evidence, _less_memory(record, owner == "device"))
    return None


def _less_memory(record: Record, on_device: bool) -> str:
    setup, memory = record.setup, record.memory
    advice = f"Halve the batch and double {option(setup, 'accumulation')}"
    if setup.batch_size == 1:
        advice = "Use activation checkpointing, or shorten the samples"
    if on_device and (setup.precision or "").startswith("32") and (mixed := mixed_precision(setup)):
        advice += f", or use {mixed}"
    peak, reserved = memory.peak_bytes, memory.reserved_bytes
    if on_device and peak and reserved and peak < _MOSTLY_USED * reserved:
        return (
            f"A step's tensors take only {size(peak)} of it, so first try "
            f"PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. {advice}, if that is not enough."
        )
    return advice + "."


TIME_RULES = (
    *(loader_startup, validation_startup, validation_heavy),
    *(checkpoint_heavy, checkpoints_against_failures, recompilation, slowdown),
)
MEMORY_RULES = (memory_near_limit, memory_growth)
