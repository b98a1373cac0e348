"""How a job is now: what `fitprof watch` shows, as data."""

import time
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from fitprof.analysis import lately
from fitprof.analysis.findings import Finding, changes, findings, verdict
from fitprof.analysis.units import seconds
from fitprof.record.live import Live, RankState
from fitprof.record.parts import REDUCING, Record, Totals
from fitprof.record.process import Process
from fitprof.record.storage import DEATH
from fitprof.render import restarts
from fitprof.render import verdict as verdicts

RUNNING, HANGS, DIED, SILENT, UNKNOWN = "running", "hangs", "died", "silent", "unknown"
_SILENT_S = 20.0
_MOST_CHANGES = 5


class Usual(Struct):
    """The steady stretch that has the most steps."""

    step_ms: float
    phases_ms: dict[str, float]
    verdict: str


class RankNow(Struct):
    """One rank in the last minute."""

    rank: int
    step: int
    doing: str
    age_s: float  # beyond the job's
    step_ms: float | None = None
    loader_ms: float | None = None
    waits_ms: float | None = None  # for the other ranks' gradients and logged values


class Status(Struct, kw_only=True):
    """The figures and the findings are those of the last minute of steps."""

    name: str
    status: str  # a record's, or hangs, died, silent or unknown
    message: str | None = None
    at: float
    age_s: float = 0.0
    step: int
    global_step: int | None = None
    doing: str | None = None
    quiet_s: float | None = None
    steps_left: int | None = None
    time_left_s: float | None = None
    steps_s: float | None = None  # the time of those steps, which a change cuts short
    step_ms: float | None = None
    phases_ms: dict[str, float] = {}
    verdict: str
    headline: str
    findings: list[Finding]
    usual: Usual | None = None
    world_size: int = 1
    ranks: list[RankNow] = []  # those that wait least come first
    changes: list[str] = []
    job: str | None = None
    folder: str | None = None
    process: Process | None = None

    @property
    def is_over(self) -> bool:
        return self.status not in (RUNNING, HANGS, SILENT, UNKNOWN)


def last_minute(record: Record, live: Live | None) -> Record:
    """Without a heartbeat, it is the whole run."""
    if live is None or record.status != "running":
        return record
    record, recent = replace(record, hang=live.hang, totals=live.totals), live.ranks[0].recent
    return lately.during(record, recent, live.ranks) if recent else record


def status_of(record: Record, live: Live | None, folder: Path | None) -> Status:
    now = last_minute(record, live)
    found = findings(now)
    status = Status(
        name=record.name,
        status=DIED if record.error == DEATH else record.status,
        message=record.error,
        at=record.started_at + record.totals.wall_s,
        step=record.totals.steps,
        verdict=verdict(now),
        headline=verdicts.headline(now, found),
        findings=found,
        usual=_usual(record),
        world_size=record.setup.world_size,
        changes=changes.sentences(record.stretches, record.setup.world_size)[-_MOST_CHANGES:],
        job=restarts.summary(record),
        folder=str(folder.absolute()) if folder else None,
    )
    if now.steps:
        status.step_ms, status.phases_ms = now.steps.total_ms, now.steps.phases_ms
    if record.status == "running" and live is None:
        status.status = UNKNOWN
        status.message = "It had not ended when it was last saved, and it gives no sign of life."
    elif record.status == "running" and live is not None:
        _add_live(status, live)
    return status


def _add_live(status: Status, live: Live) -> None:
    own = live.ranks[0]
    status.status, status.message = (
        HANGS if live.hang else RUNNING,
        live.hang and f"Its report: {live.hang}",
    )
    status.at, status.process = live.at, own.process
    status.step, status.global_step = live.totals.steps, live.global_step
    status.doing, status.quiet_s = "its ending" if live.ending else own.doing, own.quiet_s
    status.steps_s = own.recent.steps * own.recent.total_ms / 1000 if own.recent else None
    if live.planned_steps is not None:
        status.steps_left = left = max(0, live.planned_steps - live.totals.steps)
        if own.recent and not live.hang:
            status.time_left_s = left * (own.recent.total_ms / 1000 + _between_steps_s(live.totals))
    if status.world_size > 1:
        ranks = (_rank(each, live.at) for each in live.ranks)
        status.ranks = sorted(
            ranks, key=lambda each: (each.waits_ms or 0.0) - (each.loader_ms or 0.0)
        )


def _between_steps_s(totals: Totals) -> float:
    """For each step, of what comes again and again."""
    spent_s = totals.validation_s + totals.checkpoint_s + totals.loader_restart_s
    return (spent_s + (totals.epoch_hooks_s or 0.0)) / max(1, totals.steps)


def _rank(state: RankState, at: float) -> RankNow:
    found = RankNow(state.rank, state.step, state.doing, max(0.0, at - state.at))
    if recent := state.recent:
        found.step_ms, found.loader_ms = recent.total_ms, recent.phases_ms.get("loader")
        waits = [recent.gradient_wait_ms, recent.hooks_ms.get(REDUCING)]
        found.waits_ms = sum(filter(None, waits)) if waits != [None, None] else None
    return found


def _usual(record: Record) -> Usual | None:
    if len(record.stretches) > 1:
        record = lately.during(replace(record, hang=None), changes.usual(record.stretches), [])
    if (steps := record.steps) is None:
        return None
    return Usual(steps.total_ms, steps.phases_ms, verdict(replace(record, hang=None)))


def aged(status: Status) -> Status:
    """With its age by this host's clock, and what that age and its process say of the job."""
    status = replace(status, age_s=max(0.0, time.time() - status.at))
    if status.status not in (RUNNING, HANGS) or (process := status.process) is None:
        return status
    runs, silence = process.runs(), f"It has given no sign of life for {seconds(status.age_s)}"
    where = f"process {process.pid} on {process.host}"
    if runs is False:
        status.status, status.message = DIED, f"Its {where} is gone, as after a kill or a crash."
    elif status.age_s > _SILENT_S and runs:
        status.status = HANGS
        status.message = (
            f"{silence}, and its {where} still exists. It is stopped, native code holds Python's "
            "lock, or its reports do not arrive."
        )
    elif status.age_s > _SILENT_S:
        status.status = SILENT
        status.message = f"{silence}. Its {where} has died, or is frozen or cut off."
    if status.status != RUNNING:
        status.time_left_s = None
    return status
