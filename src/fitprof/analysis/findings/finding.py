"""A finding, and the least cost that makes one."""

from msgspec import Struct

LEAST_SHARE = 0.10
LEAST_MS = 1.0  # below this, Lightning's own work and the machine's noise decide


class Finding(Struct, frozen=True):
    """One cause of slowness or risk, with its evidence and its fix."""

    id: str
    evidence: str
    advice: str
    saving_ms: float | None = None  # an upper bound, per step
    where: str | None = None  # "file:line" in the user's code


def matters(cost_ms: float, of_ms: float, least_share: float = LEAST_SHARE) -> bool:
    """Whether a cost per step is large enough to report, as a time and as a share of `of_ms`."""
    return cost_ms >= LEAST_MS and cost_ms >= least_share * of_ms
