"""The traces of several ranks as one job."""

from collections import Counter
from statistics import fmean, median_low

import numpy as np
from msgspec.structs import replace

from fitprof.analysis.job.collectives import Links, job_collectives
from fitprof.analysis.job.matching import Matches
from fitprof.analysis.job.members import Member, members, ranges, some
from fitprof.analysis.job.straggling import straggling
from fitprof.analysis.units import share, us
from fitprof.record import job
from fitprof.record.job import Collective, Job, JobRank, RankTimes, Straggling
from fitprof.record.parts import Trace

_FAR_CLOCK_US = 600e6
_MOSTLY_MATCHED = 0.8  # of the exposed time, for a replay
_MOST_RANKS = 1 << 20
_UNMARKED = "The traces have no ProfilerStep markers, so each counts as one step."


def traced_job(traces: list[Trace], links: Links | None) -> Job | None:
    """None if no trace shows a sign of other ranks."""
    chosen, notes = members(traces)
    if not chosen:
        return None
    matches = Matches(ranks := _in_common_steps(chosen))
    while 0 < 2 * len(strangers := matches.strangers()) < len(chosen):
        files = some([f"{chosen.pop(rank).trace.file} (rank {rank})" for rank in strangers])
        notes.append(f"Left out, as from a different job, since their collectives differ: {files}.")
        matches = Matches(ranks := _in_common_steps(chosen))
    first = next(iter(ranks.values()))
    rows = job_collectives(ranks, matches.of, None if first.backend == "gloo" else links)
    exposed_us, saved_us = _replayed(ranks, matches)
    figures = [
        _rank(chosen[rank].trace, times, None if saved_us is None else float(saved_us[:, n].mean()))
        for n, (rank, times) in enumerate(ranks.items())
    ]
    step_us = fmean(rank.step_us for rank in figures)
    return Job(
        world_size=first.world_size,
        steps=len(first.steps),
        ranks=figures,
        collectives=rows,
        step_us=step_us,
        replayed_us=None if saved_us is None else median_low(r.replayed_us or 0.0 for r in figures),
        straggling=None if saved_us is None else _straggling(ranks, exposed_us, saved_us, step_us),
        notes=[
            *notes,
            *[_UNMARKED] * any(not each.trace.steps for each in chosen.values()),
            *_missing(ranks),
            *_unmatched(ranks, rows, matches, saved_us is None),
        ],
    )


def _in_common_steps(chosen: dict[int, Member]) -> dict[int, RankTimes]:
    common = frozenset.intersection(*(each.steps for each in chosen.values()))
    return {
        rank: replace(
            times,
            steps=sorted(
                {s.step: s for s in times.steps if s.step in common}.values(), key=lambda s: s.step
            ),
            calls=[call for call in times.calls if call.step is None or call.step in common],
        )
        for rank, (_, times) in chosen.items()
    }


def _replayed(
    ranks: dict[int, RankTimes], matches: Matches
) -> tuple[np.ndarray, np.ndarray | None]:
    """By step and rank: the exposed time, and what is saved if each collective finds all there.

    A rank keeps its own work. Each collective then holds it up for as long as it did the rank that
    waited least, so a transfer that compute would hide costs nothing.
    """
    places = {step.step: n for n, step in enumerate(next(iter(ranks.values())).steps)}
    exposed_us, saved_us = np.zeros((2, len(places), len(ranks)))
    matched = weights = 0.0
    for column, times in enumerate(ranks.values()):
        for call in (call for call in times.calls if call.step is not None):
            place, weight = (places[call.step or 0], column), call.exposed_us + 1
            exposed_us[place] += call.exposed_us
            weights += weight
            if match := matches.of(call):
                matched += weight
                saved_us[place] += call.exposed_us - match.exposed_us
    return exposed_us, saved_us if matched > _MOSTLY_MATCHED * weights else None


def _rank(trace: Trace, times: RankTimes, saved_us: float | None) -> JobRank:
    compute_us = fmean(step.compute_us for step in times.steps)
    exposed_us = sum(c.exposed_us for c in times.calls if c.step is not None) / len(times.steps)
    # A host that runs ahead of its device ends its steps too early.
    span_us = (trace.steady or trace.figures).get("device_span_us", 0) / max(1, trace.steps)
    step_us = fmean(step.us for step in times.steps)
    step_us = max(step_us, min(span_us, compute_us + exposed_us))
    return JobRank(
        rank=trace.rank,
        file=trace.file,
        step_us=step_us,
        compute_us=compute_us,
        exposed_us=exposed_us,
        replayed_us=None if saved_us is None else max(0.0, step_us - saved_us),
    )


def _straggling(
    ranks: dict[int, RankTimes], exposed_us: np.ndarray, saved_us: np.ndarray, step_us: float
) -> Straggling | None:
    by_step = list(zip(*(times.steps for times in ranks.values())))

    def table(field: str) -> np.ndarray:
        return np.array([[getattr(own, field) for own in step] for step in by_step])

    parts = {
        job.GARBAGE_COLLECTION: table("garbage_us") / 1000,
        job.DATA_LOADER: table("loader_us") / 1000,
        job.SLOWER_COMPUTE: table("compute_us") / 1000,
        job.SLOWER_TRANSFER: (exposed_us - saved_us) / 1000,
    }
    found = straggling(list(ranks), -saved_us / 1000, step_us / 1000, parts, table("elements"))
    if found and found.cause in (None, job.GARBAGE_COLLECTION, job.DATA_LOADER):
        pauses = Counter[tuple[str | None, str | None]]()
        for step, saved in zip(by_step, saved_us):
            last = step[saved.argmin()]
            pauses[last.pause, last.where] += round(saved.max() - saved.min())
        found.cause, (found.pause, found.where) = (
            found.cause or job.ON_HOST,
            max(pauses, key=pauses.__getitem__),
        )
    return found


def _missing(ranks: dict[int, RankTimes]) -> list[str]:
    world_size = next(iter(ranks.values())).world_size or max(ranks) + 1
    missing = set(range(min(world_size, _MOST_RANKS))) - set(ranks)
    if not missing:
        return []
    subject = (
        f"Ranks {ranges(missing)} of {world_size} are"
        if len(missing) > 1
        else f"Rank {min(missing)} of {world_size} is"
    )
    return [
        f"{subject} missing. A wait for one of those counts as transfer, so their groups' "
        "transfers are upper bounds and have no bus bandwidth, and the straggler may be among them."
    ]


def _unmatched(
    ranks: dict[int, RankTimes], rows: list[Collective], matches: Matches, no_replay: bool
) -> list[str]:
    notes, total_us = [], sum(row.total_us for row in rows)
    lost_us = sum(row.total_us if row.unmatched_us is None else row.unmatched_us for row in rows)
    if not rows:
        notes.append("The traces show no collectives, so the ranks cannot be matched.")
    elif len(ranks) > 1 and (no_replay or lost_us > 0.01 * total_us):
        unnamed = any(group.name == "?" for times in ranks.values() for group in times.groups)
        why = (
            "the traces do not name their process groups"
            if unnamed
            else ("another rank's trace lacks them, or is from a different job")
        )
        notes.append(
            f"Collectives with {share(lost_us / (total_us or 1))} of the time are not split into "
            f"wait and transfer: {why}." + " So the step is not replayed." * no_replay
        )
    if far := {r: ahead for r, ahead in matches.clock_us.items() if abs(ahead) > _FAR_CLOCK_US}:
        notes.append(
            f"By their clocks, the traces of rank {ranges(far)} are up to "
            f"{us(max(map(abs, far.values())))} from the others. If those clocks are right, they "
            "are from a different job."
        )
    if any(row.transfer_us and row.bytes is None and row.name != "barrier" for row in rows):
        notes.append("Bytes and bus bandwidth need record_shapes=True.")
    return notes
