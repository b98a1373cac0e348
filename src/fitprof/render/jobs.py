"""A job's ranks and collectives in words and tables."""

from pathlib import PurePath

from fitprof.analysis.units import ABSENT, plural, share, size, us
from fitprof.record.job import Collective, Job
from fitprof.render.views import Table, without_empty_columns


def title(job: Job) -> str:
    of = f" of {job.world_size:,}" if job.world_size not in (None, len(job.ranks)) else ""
    return f"{plural(len(job.ranks), 'rank')}{of}, {plural(job.steps, 'step')}"


def replay(job: Job) -> str:
    if job.replayed_us is None:
        return f"A traced step takes {us(job.step_us)}."
    return (
        f"A traced step takes {us(job.step_us)}. Replayed without the waits for other ranks, the "
        f"median rank's takes {us(job.replayed_us)}."
    )


def collectives(rows: list[Collective], steps: float) -> Table:
    def per_step(total: float | None) -> float | None:
        return None if total is None else total / (steps or 1)

    def bandwidth(row: Collective) -> str:
        if row.bus_gb_per_s is None:
            return ABSENT
        link = row.link_gb_per_s
        of_link = f", {share(row.bus_gb_per_s / link)} of {link:.3g}" if link else ""
        return f"{row.bus_gb_per_s:.3g}{of_link}"

    cells = [
        [
            row.name,
            *(
                us(per_step(t))
                for t in (row.wait_us, row.transfer_us, row.total_us, row.exposed_us)
            ),
            bandwidth(row),
            *(
                f"{row.group_size or ABSENT}",
                f"{per_step(row.count):.4g}",
                size(per_step(row.bytes)),
            ),
            " at ".join(filter(None, (row.caller, row.where and PurePath(row.where).name)))
            or ABSENT,
        ]
        for row in rows
    ]
    headers = ["collective", "wait", "transfer", "time", "exposed", "bus GB/s", "ranks", "calls"]
    return without_empty_columns("Collectives, per step", [*headers, "bytes", "main caller"], cells)


def ranks(job: Job, limit: int | None = None) -> Table:
    """Those that wait least hold the others up, so they are kept."""
    rows = sorted(job.ranks, key=lambda rank: rank.exposed_us)[:limit]
    cells = [
        [str(r.rank), *map(us, (r.step_us, r.compute_us, r.exposed_us, r.replayed_us))]
        for r in sorted(rows, key=lambda rank: rank.rank)
    ]
    some = (
        f"The {len(rows)} ranks that wait least" if len(rows) < len(job.ranks) else "Traced ranks"
    )
    headers = ["rank", "step", "compute", "exposed communication", "step without waits"]
    return without_empty_columns(f"{some}, per step", headers, cells)
