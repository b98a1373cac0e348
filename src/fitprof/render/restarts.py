"""A resumed job's attempts, in words and as a table."""

from fitprof.analysis.restarts import checkpoint_interval, restarts
from fitprof.analysis.units import ABSENT, plural, seconds, share
from fitprof.record.parts import Record
from fitprof.render.views import Table


def summary(record: Record) -> str | None:
    if (job := restarts(record.attempts)) is None:
        return None
    repeated = f"{plural(job.repeated_steps or 0, 'step')} repeated ({seconds(job.repeated_s)})"
    parts = (
        [f"goodput {share(job.goodput)}", repeated]
        if job.goodput is not None
        else ["goodput unknown"]
    )
    parts += [f"downtime {seconds(job.downtime_s)}", f"restoring {seconds(job.restore_s)}"]
    return f"{job.attempts:,} attempts in {seconds(job.wall_s)}: {', '.join(parts)}"


def advice(record: Record) -> str:
    if (found := checkpoint_interval(record.attempts)) is None:
        return ""
    return (
        f"At {seconds(found.save_s)} for a checkpoint and a failure every "
        f"{seconds(found.between_failures_s)}, the best checkpoint interval is about "
        f"{seconds(found.best_s)}. The job saves every {seconds(found.now_s)}."
    )


def table(record: Record, limit: int = 20) -> Table:
    attempts = record.attempts
    rows = [
        [
            str(number),
            each.status,
            "this one" if each is attempts[-1] else each.run_id or each.folder,
            f"{each.steps:,}",
            f"{each.steps:,}"
            if each is attempts[-1]
            else ABSENT
            if each.kept_steps is None
            else f"{each.kept_steps:,}",
            seconds(each.ended_at - each.began_at),
        ]
        for number, each in enumerate(attempts, 1)
    ]
    return Table(
        "Attempts", ["attempt", "status", "run", "steps", "kept", "time"], rows[-limit:], 3
    )
