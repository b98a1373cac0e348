"""Runs a step graph again with other durations, keeping what waits for what."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fitprof.analysis.graph.device import Waits, Work
from fitprof.analysis.graph.host import Times


class Scenario(NamedTuple):
    """What to replay."""

    host_us: Times  # of each slice of the host's timeline, without its waits
    device_us: Times  # of each kernel or copy
    waits: NDArray[Any]  # whether the host waits at each of its waits


class Replay:
    """The graph as runs of launches into one stream, with the host's waits between them.

    Within a run nothing else matters, so its end follows from two sums. That leaves few nodes to
    walk, and all scenarios walk them together.
    """

    def __init__(self, edges: Times, work: Work, waits: Waits) -> None:
        self._edges, self._work, self._waits = edges, work, waits
        # A call's own copy is launched before it waits.
        self._launches_before = np.searchsorted(work.launched, waits.began, side="right")
        begins = np.ones(len(work.rows) + 1, bool)
        begins[1:-1] = (np.diff(work.stream) != 0) | (work.after[1:] >= 0)
        begins[np.concatenate((work.after + 1, waits.after + 1, self._launches_before))] = True
        self._firsts, self._run_of = np.flatnonzero(begins[:-1]), np.cumsum(begins[:-1]) - 1

    def _columns(self, scenario: Scenario) -> tuple[Times, ...]:
        work, firsts = self._work, self._firsts
        clock = np.append(0.0, np.cumsum(scenario.host_us))
        launched = np.interp(work.launched, self._edges, clock) + work.latency_us
        # Work that is left out also takes its place in the stream away.
        gaps = np.where(scenario.device_us > 0, work.gap_us, 0.0)
        done = np.cumsum(scenario.device_us + gaps)
        run_done = done[np.append(firsts[1:], len(done)) - 1]
        rest = run_done[self._run_of] - done + scenario.device_us
        reached = np.interp(self._waits.began, self._edges, clock)
        return (
            np.diff(run_done, prepend=0.0),  # on a busy stream, a run takes this long
            np.maximum.reduceat(launched + rest, firsts),  # on an idle one, it ends then
            np.where(scenario.waits, reached, np.inf),
            clock[-1:],
        )

    def ends(self, scenarios: Iterable[Scenario], laps: int, free: Times | None = None) -> Times:
        """When all is done, after each lap and for each scenario. `free` is when each stream is."""
        busy, idle, reached, (lap_us,) = (
            np.stack(c, 1) for c in zip(*map(self._columns, scenarios))
        )
        work, count = self._work, len(lap_us)
        streams = np.zeros((work.stream.max() + 1, count))
        streams += 0 if free is None else free[:, None]
        nodes = sorted(
            [(first, 1, run) for run, first in enumerate(self._firsts.tolist())]
            + [(first, 0, wait) for wait, first in enumerate(self._launches_before.tolist())]
        )
        run_ends, behind, ends = np.zeros((len(self._firsts), count)), np.zeros(count), []
        for _ in range(laps):
            for first, is_run, index in nodes:
                after = work.after[first] if is_run else self._waits.after[index]
                if is_run:
                    ready = streams[work.stream[first]]
                    if after >= 0:
                        ready = np.maximum(ready, run_ends[self._run_of[after]])
                    run_ends[index] = np.maximum(ready + busy[index], behind + idle[index])
                    streams[work.stream[first]] = run_ends[index]
                elif after >= 0 or free is None:
                    done = run_ends[self._run_of[after]] if after >= 0 else streams.max(0)
                    behind = np.maximum(behind, done - reached[index])
            behind = behind + lap_us
            ends.append(np.maximum(behind, streams.max(0)))
        return np.array(ends)

    def steady_us(self, scenarios: Iterable[Scenario]) -> Times:
        """The time of one lap in a long run, where the host begins while the device is at work."""
        lap_us: Times = np.diff(self.ends(scenarios, laps=2), axis=0)[0]
        return lap_us
