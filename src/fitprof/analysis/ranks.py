"""Which rank the others wait for."""

from statistics import median_low
from typing import NamedTuple

from fitprof.record.parts import LOGGING, REDUCING, Rank, Steps


class Lag(NamedTuple):
    """How far one rank is behind in one phase."""

    rank: int
    phase: str
    ms: float  # beyond the typical rank
    typical_ms: float
    step_ms: float


def straggler(ranks: list[Rank]) -> Lag | None:
    """The largest lag of one rank in one phase.

    Step times cannot tell: collectives make them equal. Backward and `other` hold those waits, so
    they are left out. Forward can hold one too, when DDP broadcasts buffers. A lag there counts
    only as far as no other rank's earlier lag explains it.
    """
    timed = {rank.rank: rank.steps for rank in ranks if rank.steps}
    if len(timed) < 2:
        return None
    own = {rank: _own_phases(steps) for rank, steps in timed.items()}
    lags = {}
    for phase in next(iter(own.values())):
        typical = median_low(phases[phase] for phases in own.values())
        rank = max(own, key=lambda r: own[r][phase])
        lags[phase] = Lag(rank, phase, own[rank][phase] - typical, typical, timed[rank].total_ms)
    forward = lags.pop("forward")
    earlier = max(lags.values(), key=lambda lag: lag.ms)
    explained = earlier.ms if earlier.rank != forward.rank else 0.0
    return forward if forward.ms - explained > earlier.ms else earlier


def _own_phases(steps: Steps) -> dict[str, float]:
    names = ("loader", "transfer", "forward", "optimizer")
    phases = {name: steps.phases_ms.get(name, 0.0) for name in names}
    phases["hooks"] = sum(
        ms for name, ms in steps.hooks_ms.items() if name not in (LOGGING, REDUCING)
    )
    return phases
