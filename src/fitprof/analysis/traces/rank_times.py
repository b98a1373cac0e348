"""One rank's steps and collectives, in the form in which a job's ranks are matched."""

import re
from contextlib import suppress
from functools import cache
from math import prod

import msgspec
import numpy as np

from fitprof.analysis.traces.collectives import collective_calls, step_numbers
from fitprof.analysis.traces.events import GARBAGE, OPERATOR
from fitprof.analysis.traces.lanes import Lanes
from fitprof.analysis.traces.reader import TraceReader, whole_number
from fitprof.record.job import RankTimes, StepTimes

_MULTIPLIES = re.compile(r"aten::((add|b|baddb)?mm|_?convolution|\w*attention\w*|\w*rnn\w*)")


def rank_times(reader: TraceReader, lanes: Lanes) -> RankTimes | None:
    """None for a trace that shows no sign of other ranks."""
    world_size = whole_number(reader.distributed.get("world_size"))
    if not (lanes.communication.any() or (world_size or 0) > 1 or reader.rank):
        return None
    groups, calls = collective_calls(reader, lanes)
    backend = reader.distributed.get("backend")
    return RankTimes(
        world_size=world_size,
        backend=backend if isinstance(backend, str) else None,
        host=reader.host,
        origin_us=reader.base_us + lanes.events.origin_us,
        groups=groups,
        calls=calls,
        steps=_steps(lanes),
    )


def _steps(lanes: Lanes) -> list[StepTimes]:
    events, edges = lanes.events, np.stack(lanes.spans)

    def covered(mask: np.ndarray) -> np.ndarray:
        return np.diff(events.covered_until(mask, edges), axis=0).ravel()

    def summed(mask: np.ndarray, values: object) -> np.ndarray:
        return np.bincount(lanes.step[mask] + 1, np.asarray(values), edges.shape[1] + 1)[1:]

    compute = covered(lanes.compute)
    if lanes.device.any():  # which may run behind the host
        compute = summed(lanes.compute, events.duration[lanes.compute])
    multiplies = (
        events.of_kind(OPERATOR) & events.named(_MULTIPLIES.fullmatch) & bool(events.inputs)
    )
    elements = cache(_elements)
    starts, ends = lanes.gaps()
    longest = [(ends.clip(a, b) - starts.clip(a, b)).argmax() for a, b in edges.T]
    columns = (
        edges[1] - edges[0],
        compute,
        covered(lanes.device | lanes.loader) - covered(lanes.device),
        covered(events.of_kind(GARBAGE)),
        summed(multiplies, [elements(events.inputs[row][0]) for row in np.flatnonzero(multiplies)]),
    )
    pauses = lanes.during(starts[longest].clip(*edges), ends[longest].clip(*edges))
    return [
        StepTimes(number, us, compute_us, loader_us, garbage_us, count, *pause)
        for number, (us, compute_us, loader_us, garbage_us, count), pause in zip(
            step_numbers(lanes), np.stack(columns, 1).tolist(), pauses
        )
    ]


def _elements(dims: bytes) -> float:
    with suppress(msgspec.DecodeError, OverflowError):
        return float(sum(prod(s) for s in msgspec.json.decode(dims, type=list[list[int]]) if s))
    return 0.0
