"""A simulated job that writes each rank's trace, and knows how long each collective waited."""

import json
import random
from collections import defaultdict
from pathlib import Path

ELEMENTS = 25_000_000


def work(us, lag=lambda rank, step: 0, kind="kernel"):
    """A kernel, or a pause of the host by that name. `lag` adds microseconds."""
    return ("work", us, lag, kind)


def collective(name, us, groups=None, blocks=True):
    """Compute goes on beside one that does not block, up to the next `join`."""
    return ("collective", name, us, groups, blocks)


JOIN = ("join",)


class Job:
    """With `waits=False`, each rank runs as if the others were always there already."""

    def __init__(self, ranks, program, steps=4, waits=True):
        self.ranks, self.steps = ranks, steps
        self.events = [[] for _ in range(ranks)]
        self.wait_us, self.transfer_us = defaultdict(float), defaultdict(float)
        self.now, self._talks_until, self._waits = [0.0] * ranks, [0.0] * ranks, waits
        for step in range(steps):
            began = list(self.now)
            for kind, *arguments in (*program, JOIN):
                getattr(self, f"_{kind}")(step, *arguments)
            for rank in range(ranks):
                name = f"ProfilerStep#{step + 10}"
                self._add(rank, "user_annotation", name, began[rank], self.now[rank] - began[rank])

    def _add(self, rank, category, name, start, us, thread=1, **args):
        place = {"pid": int(category == "kernel"), "tid": thread}
        event = {"ph": "X", "cat": category, "name": name, "ts": start, "dur": us, **place}
        self.events[rank].append(event | {"args": args})

    def _launch(self, rank, operator, kernel, start, us, stream, **args):
        now, correlation = self.now[rank], len(self.events[rank])
        self._add(rank, "cpu_op", operator, now + 0.1, 0.6, **args)
        self._add(rank, "cuda_runtime", "cudaLaunchKernel", now + 0.2, 0.2, correlation=correlation)
        self._add(rank, "kernel", kernel, start, us, stream, correlation=correlation)

    def _work(self, step, us, lag, kind):
        for rank in range(self.ranks):
            spent = us + lag(rank, step)
            if kind in ("kernel", "larger"):
                rows = round(spent if kind == "larger" else us)
                shapes = {"Input Dims": [[rows, 64], [64, 64]], "Input type": ["float"] * 2}
                self._launch(rank, "aten::mm", "nvjet", self.now[rank], spent, 7, **shapes)
            elif spent and kind != "idle":
                self._add(rank, "user_annotation", kind, self.now[rank], spent)
                self.events[rank][-1]["cat"] = "python_function" if "GC" in kind else "cpu_op"
            self.now[rank] += spent

    def _collective(self, step, name, us, groups, blocks):
        for number, group in enumerate(groups or [range(self.ranks)]):
            starts = {rank: max(self.now[rank], self._talks_until[rank]) for rank in group}
            args = {"Collective name": name, "dtype": "Float", "Group size": len(group)}
            args |= {"In msg nelems": ELEMENTS, "Process Group Ranks": str(list(group))}
            args |= {"Process Group Name": str(number + bool(groups))}
            for rank, start in starts.items():
                end = (max(starts.values()) if self._waits else start) + us
                kernel = "ncclDevKernel_Generic"
                self._launch(rank, "record_param_comms", kernel, start, end - start, 20, **args)
                self.wait_us[name] += (end - start - us) / self.ranks
                self.transfer_us[name] += us / self.ranks
                self._talks_until[rank] = end
                self.now[rank] = end if blocks else self.now[rank] + 1

    def _join(self, step):
        self.now = list(map(max, self.now, self._talks_until))

    def write(self, folder="job", ranks=None, seed=0, prefix="rank", **header):
        """Each host's clock is off by up to a minute, and runs up to 0.01% fast."""
        chance = random.Random(seed)
        Path(folder).mkdir(exist_ok=True)
        for rank in range(self.ranks) if ranks is None else ranks:
            offset, rate = 1e12 + chance.uniform(0, 6e7), 1 + chance.uniform(0, 1e-4)
            events = [each | {"ts": offset + rate * each["ts"]} for each in self.events[rank]]
            about = {"backend": "nccl", "rank": rank, "world_size": self.ranks} | header
            device = {"name": "NVIDIA A100-SXM4-80GB", "computeMajor": 8}
            trace = {"distributedInfo": about, "deviceProperties": [device], "traceEvents": events}
            Path(folder, f"{prefix}{rank}.json").write_text(json.dumps(trace))
        return folder
