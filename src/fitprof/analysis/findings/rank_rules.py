"""Rules about ranks that wait for each other, and about their collectives."""

from pathlib import PurePath

from fitprof.analysis import ranks
from fitprof.analysis.findings.device_rules import TracedSteps
from fitprof.analysis.findings.finding import FAULT, TIP, Finding, matters
from fitprof.analysis.findings.options import option
from fitprof.analysis.units import ms, plural, share
from fitprof.record import job
from fitprof.record.job import DDP_GRADIENTS, Collective, Job, Straggling
from fitprof.record.parts import Record, Setup, Steps

_ENOUGH_STEPS = 6  # to call one late step an exception
_ONE_RANK = 0.8  # of the lag
_EVEN_LENGTHS = (
    "Give the ranks equal work in each step: group samples of like length, pack them, or batch "
    "by the number of tokens."
)
_SHARDED = "Use a larger batch, shard over fewer devices, and check for a slow rank."
_EXCHANGE = (
    "Overlap it with compute (async_op=True), send fewer bytes, as in 16 bits, and balance the "
    "shards or experts over the ranks."
)
_ADVICE = {
    "all_to_all": _EXCHANGE,
    "all_gather": _SHARDED,
    "reduce_scatter": _SHARDED,
    "broadcast": "Broadcast less. If DDP sends the model's buffers, set broadcast_buffers=False.",
    "barrier": "Remove the barrier, and check for a slow rank.",
    **dict.fromkeys(
        ("send", "recv", "send_recv"),
        "In a pipeline, use more micro-batches and stages of equal work. If it is an all-to-all, "
        "overlap it with compute or send fewer bytes.",
    ),
}
_OTHERWISE = (
    "Call it less often, on fewer bytes or with async_op=True, keep its ranks within a node, and "
    "check for a slow rank."
)


def straggler(record: Record, steps: Steps) -> Finding | None:
    """By the ranks' means, unless their single steps show more. A trace sees inside the passes."""
    lasting, changing = _by_means(record), None
    if (found := record.straggling) and matters(found.balanced_ms, found.step_ms):
        changing = _by_steps(found)
    if lasting and not (changing and (changing.saving_ms or 0) > 2 * (lasting.saving_ms or 0)):
        return lasting
    traced = record.traced_job if record.setup.sharded and not changing else None
    clear = (
        traced
        and traced.straggling
        and matters(traced.straggling.lag_ms, traced.step_us / 1000, 0.25)
    )
    return traced_straggler(traced) if traced and clear else changing


def _by_means(record: Record) -> Finding | None:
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
    advice = f"On rank {lag.rank}, check {suspects}."
    if (found := record.straggling) and found.cause in (job.LARGER_BATCH, job.GARBAGE_COLLECTION):
        why, advice = _cause(found, None)
        evidence += why
    return Finding("straggler", evidence, advice, lag.ms, expected_ms=lag.ms)


def traced_straggler(traced: Job) -> Finding | None:
    found = traced.straggling
    return _by_steps(found) if found and matters(found.lag_ms, found.step_ms) else None


def _by_steps(found: Straggling) -> Finding:
    rank = next((rank for rank, part in found.shares.items() if part >= _ONE_RANK), None)
    cost = f"{ms(found.lag_ms)} per step ({share(min(1.0, found.lag_ms / found.step_ms))})"
    if rank is None:
        often = ", ".join(f"rank {r} in {count:,}" for r, count in list(found.late.items())[:3])
        evidence = (
            f"The slowest rank changes from step to step: {often} of {found.steps:,} steps. "
            f"Waiting for it takes {cost}."
        )
    else:
        evidence = (
            f"Rank {rank} is the last in {found.late[rank]:,} of {plural(found.steps, 'step')}. "
            f"The others wait for it for {cost}."
        )
    why, advice = _cause(found, rank)
    # Work that moves to other ranks still has to be done.
    moves = found.cause == job.LARGER_BATCH or (found.cause == job.SLOWER_COMPUTE and rank is None)
    gain_ms = found.balanced_ms if moves else found.lag_ms
    if sum(found.late.values()) == 1 and found.steps >= _ENOUGH_STEPS:
        why += " That was in one step only, and may be rare."
        return Finding("straggler", evidence + why, advice, found.lag_ms, found.where, TIP)
    most_ms = max(found.lag_ms, gain_ms)
    return Finding("straggler", evidence + why, advice, most_ms, found.where, FAULT, gain_ms)


def _cause(found: Straggling, rank: int | None) -> tuple[str, str]:
    """A sentence of evidence, and the advice."""
    there = "" if rank is None else f" on rank {rank}"
    at = f" at {PurePath(found.where).name}" if found.where else ""
    if found.cause == job.LARGER_BATCH:
        return (
            f" Its batch is {found.size_ratio:.2g} times a typical one, as with unequal sequence "
            "lengths.",
            _EVEN_LENGTHS,
        )
    if found.cause == job.GARBAGE_COLLECTION:
        return " It pauses for garbage collection.", (
            "Call gc.freeze() and gc.disable() after the set-up, and gc.collect() in the same "
            "steps on all ranks."
        )
    if found.cause == job.DATA_LOADER:
        advice = f"Add loader workers{there}, and look for slow samples or slow storage."
        return " It waits for its data loader.", advice
    if found.cause == job.SLOWER_TRANSFER:
        advice = f"Check the links and the placement of the smaller process groups{there}."
        return " The collectives of its own group transfer for longer.", advice
    if found.cause == job.ON_HOST:
        advice = f"Find what the CPU does{there} meanwhile: garbage collection, logging or I/O."
        return f" It computes no more than they do, but pauses in {found.pause}{at}.", advice
    longer = " Its compute takes longer" if found.cause else " It takes longer"
    if found.size_ratio is None and rank is None:
        return f"{longer}, as with unequal sequence lengths.", _EVEN_LENGTHS
    if rank is None:
        advice = (
            "Look for work that depends on the batch's values, and for other jobs on the hosts."
        )
        return f"{longer} on a batch of the usual size.", advice
    batches = "its batches are larger, or " * (found.size_ratio is None)
    advice = f"On rank {rank}, check whether {batches}its device is throttled or shared."
    return f"{longer}{' on a batch of the usual size' * (not batches)}.", advice


def exposed_communication(traced: TracedSteps) -> Finding | None:
    cost_ms = min(traced.ms("exposed_communication_us"), traced.step_ms)
    # On the host, a traced step keeps other ranks waiting, and a clean one's wait is known.
    if traced.clean and traced.setup.clock == "host" and not traced.setup.sharded:
        wait_ms = traced.clean.gradient_wait_ms
        cost_ms = min(
            cost_ms, traced.clean.phases_ms.get("backward", cost_ms) if wait_ms is None else wait_ms
        )
    if not matters(cost_ms, traced.step_ms):
        return None
    evidence = f"Communication that does not overlap with compute takes {traced.of_step(cost_ms)}."
    rows = traced.trace.collectives
    first = rows[0] if rows and rows[0].exposed_us else None
    if first:
        part = first.exposed_us / sum(row.exposed_us for row in rows)
        evidence += f" Of that, {share(part)} is {_described(first)}."
    where = first.where if first and first.caller != DDP_GRADIENTS else None
    advice = _communicate_less(first, traced.setup)
    return Finding("exposed_communication", evidence, advice, cost_ms, where, TIP)


def _described(row: Collective) -> str:
    words = row.name.replace("_", "-").replace("unknown", "an unknown collective")
    if row.name.replace("_", "") not in row.kernel.lower().replace("_", ""):
        words += f" ({row.kernel})"
    words += f", mostly called by {row.caller}" if row.caller else ""
    words += f" at {PurePath(row.where).name}" if row.where and row.caller != DDP_GRADIENTS else ""
    if row.wait_us is not None and row.total_us:
        words += f". It waits for the last rank for {share(row.wait_us / row.total_us)} of its time"
    if row.bus_gb_per_s and row.link_gb_per_s:
        words += f"; it reaches {row.bus_gb_per_s:.3g} of the link's {row.link_gb_per_s:.3g} GB/s"
    return words


def _communicate_less(row: Collective | None, setup: Setup) -> str:
    if row and not (row.name == "all_reduce" and row.caller in (None, DDP_GRADIENTS)):
        return _ADVICE.get(row.name, _OTHERWISE)
    if setup.sharded:  # its weights are gathered for every batch, and it has no DDP hooks
        return _SHARDED
    more = option(setup, "accumulate", 2 * (setup.accumulate_grad_batches or 1))
    return (
        f"Communicate less often ({more}), compress gradients with a DDP "
        "communication hook, and check for a slow rank."
    )
