"""Jobs that go on until a test has seen enough, and whose trouble a file switches on."""

import faulthandler
import json
import multiprocessing
import os
import signal
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from torch.utils.data import DataLoader, Subset

from tests.servers import wait_for
from tests.training import Tiny, dataset, profiler, run, trainer


def troubled(name):
    return Path(f"{name}{os.environ.get('LOCAL_RANK', '')}").exists()


class Stored(Subset):
    def __getitems__(self, indices):
        time.sleep(0.15 if troubled("slow") else 0)  # the storage
        while troubled("stuck"):
            time.sleep(0.05)  # the lost mount
        return super().__getitems__(indices)


class Steady(Tiny):
    def training_step(self, batch):
        time.sleep(0.02)  # the model
        self.trainer.should_stop = self.trainer.strategy.reduce_boolean_decision(
            Path("stop").exists(), all=False
        )
        return self.loss(batch)


def train(workers=0, ranks=1, **settings):
    options = {"strategy": "ddp_fork", "devices": ranks} if ranks > 1 else {}
    data = DataLoader(Stored(dataset(40_000), range(40_000)), 4, num_workers=workers)
    trainer(profiler(estimate=False, **settings), **options).fit(Steady(), data)


def _as_a_job(variables, function, args, options):
    os.setsid()
    os.environ.clear()
    os.environ.update(variables)
    sys.stderr = Path("log").open("a", buffering=1)  # noqa: SIM115  # its last words go there too
    os.dup2(sys.stderr.fileno(), 2)
    faulthandler.register(signal.SIGUSR2, chain=False)
    function(*args, **options)


@contextmanager
def job(function=train, *args, **options):
    """It leads a process group, as under a scheduler. One server does all jobs' imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [__name__, "tests.restarted_jobs", "torch._dynamo", "fitprof.loops.lightning.callback"]
    )
    process = context.Process(target=_as_a_job, args=(dict(os.environ), function, args, options))
    process.start()
    try:
        yield process
    except BaseException:
        kill(process, signal.SIGUSR2, wait_s=1)
        print(Path("log").read_text()[-8000:])
        raise
    finally:
        kill(process)


def kill(process, number=signal.SIGKILL, wait_s=60):
    """All of the job's processes, fitprof's helpers too."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)
    process.join(wait_s)


def stop(process):
    Path("stop").touch()
    process.join(120)
    assert process.exitcode == 0, Path("log").read_text()[-3000:]


def watch(source="fitprof_logs", *options):
    return json.loads(run("fitprof", "watch", source, "--once", "--json", *options).stdout)


def beat():
    """The newest run's heartbeat, without the second that a command takes."""
    return json.loads(max(Path().glob("**/.live.json"), default=Path("none")).read_text())


def wait_for_step(step):
    wait_for(lambda: beat()["totals"]["steps"] >= step)


def line_of(comment):
    lines = Path(__file__).read_text().splitlines()
    return f"live_jobs.py:{next(n for n, x in enumerate(lines, 1) if x.endswith(f'# {comment}'))}"


def plain(text):
    return " ".join(text.split())


def monitors(pid):
    found = psutil.process_iter(["cmdline"])
    ours = ["fitprof.collect.machine.monitor", str(pid)]
    return [each for each in found if (each.info["cmdline"] or [])[3:5] == ours]
