"""A finding, and the least cost that makes one."""

from typing import Final, Literal

from msgspec import Struct

Kind = Literal["fault", "tip"]
FAULT: Final = "fault"
TIP: Final = "tip"
LEAST_SHARE = 0.10
LEAST_MS = 1.0  # below this, Lightning's own work and the machine's noise decide


class Finding(Struct, frozen=True):
    """One cause of slowness or risk, with its evidence and its fix.

    A fault's fix keeps the training's results. A tip's may change them, or may not apply.
    """

    id: str
    evidence: str
    advice: str
    saving_ms: float | None = None  # an upper bound, per step
    where: str | None = None  # "file:line" in the user's code
    kind: Kind = FAULT
    expected_ms: float | None = None  # what the advice should save per step, if that is known


def matters(cost_ms: float, of_ms: float, least_share: float = LEAST_SHARE) -> bool:
    """Whether a cost per step is large enough to report, as a time and as a share of `of_ms`."""
    return cost_ms >= LEAST_MS and cost_ms >= least_share * of_ms
