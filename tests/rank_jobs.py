"""Jobs of two ranks on gloo, which share one start: `python -m tests.rank_jobs`.

Rank 0 saves each one's profile under the job's name.
"""

import io
import time
from contextlib import redirect_stderr
from pathlib import Path
from threading import Thread

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

import fitprof
from tests.fake_time import InBackward
from tests.servers import wait_for
from tests.sharding import Sharded
from tests.training import At, Tiny, loader, profiler, trainer


class Sleeping(Tiny):
    """Its forward pass takes 30 ms. Rank 1 takes `lag_s` longer in one phase."""

    def __init__(self, phase=None, lag_s=0.06):
        super().__init__()
        self.phase, self.lag_s = phase, lag_s
        self.net.insert(1, torch.nn.BatchNorm1d(16))  # whose buffers make forward a collective

    def lag(self, phase):
        time.sleep(self.lag_s * self.global_rank * (phase == self.phase))

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.lag("transfer")
        return batch

    def loss(self, batch):
        time.sleep(0.03)
        self.lag("forward")
        loss = InBackward.apply(super().loss(batch), lambda: self.lag("backward"))
        self.log("loss", loss, sync_dist=self.phase == "forward")
        return loss


def fit(model, steps, others=(), options=None, **settings):
    callback = profiler(**{"estimate": False} | settings)
    fitter = trainer(callback, *others, **{"strategy": "ddp", "devices": 2} | (options or {}))
    fitter.fit(model, loader(2 * steps))
    return callback


def export(_):
    time.sleep(1)


def identical():
    return fit(Sleeping(), 30, on_trace_ready=export, estimate=True)


def accumulating():
    options = {"accumulate_grad_batches": 4}
    return fit(Sleeping(), 32, options=options, on_trace_ready=export, trace_ranks=[1])


def by_hand():
    class Manual(Sleeping):
        def training_step(self, batch):
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    model = Manual()
    model.automatic_optimization = False
    return fit(model, 30, on_trace_ready=export)


def asked_on_one_rank():
    callback = profiler(estimate=False, trace=False, on_trace_ready=export)
    ask = At(12, lambda: dist.get_rank() or callback.trace_next(2))
    trainer(callback, ask, strategy="ddp", devices=2).fit(Sleeping(), loader(60))
    return callback


def slow(phase):
    return lambda: fit(Sleeping(phase), 14, trace=False, modules=False)


def unequal_lengths():
    """The ranks take turns with a long batch, so their means are equal."""

    class ByLength(Tiny):
        def loss(self, batch):
            time.sleep(batch.shape[1] / 1000)
            return self(batch).sum()

    lengths = [10 + 60 * ((n + dist.get_rank()) % 2) for n in range(26)]
    data = DataLoader([torch.ones(2, length, 8) for length in lengths], batch_size=None)
    callback = profiler(estimate=False, modules=False, lines=False, trace_ranks="all")
    trainer(callback, strategy="ddp", devices=2, use_distributed_sampler=False).fit(
        ByLength(), data
    )
    return callback


SHORT_TRACE = {"wait": 3, "warmup": 0, "active": 1, "peak_flops": 1e9, "estimate": True}


def fsdp2():
    return fit(
        Sharded("fsdp2"), 12, options={"strategy": ModelParallelStrategy(2, 1)}, **SHORT_TRACE
    )


def tensor():
    return fit(
        Sharded("tensor"), 6, options={"strategy": ModelParallelStrategy(1, 2)}, **SHORT_TRACE
    )


def tensor_in_a_plain_loop():
    model = Sharded()
    for block in model.net[1:3]:
        block.split(init_device_mesh("cpu", (2,)))
    optimizer, quiet = torch.optim.SGD(model.parameters()), {"mlflow": False, "verbose": False}
    with fitprof.Profiler(model, optimizer, strict=True, **quiet, **SHORT_TRACE) as held:
        for batch in held.steps(loader(12)):
            model.loss(batch).backward()
            optimizer.step()
    return held


def until_reported():
    wait_for(lambda: list(Path().glob(f"{JOB}/*/hang.txt")), 60)


def hanging(model, **settings):
    return fit(model, 8, trace=False, hang_after_s=1, output_dir=JOB, **settings)


def sleeping_rank():
    class Stuck(Tiny):
        def training_step(self, batch):
            if (self.global_rank, self.global_step) == (1, 5):
                until_reported()
            return self.loss(batch)

    return hanging(Stuck())


def skipped_collective():
    group = dist.new_group()

    def catch_up():
        until_reported()
        dist.barrier(group)

    class Skipping(Tiny):
        def training_step(self, batch):
            if (self.global_rank, self.global_step) == (1, 5):
                Thread(target=catch_up).start()
            else:
                dist.barrier(group)  # rank 0 waits here
            return self.loss(batch)

    return hanging(Skipping())


def one_rank_saves():
    class Slow:
        def __reduce__(self):
            time.sleep(3)
            return int, ()

    return hanging(Tiny(), others=[At(5, lambda: dist.get_rank() or torch.save(Slow(), "slow.pt"))])


JOBS = {job.__name__: job for job in (identical, accumulating, asked_on_one_rank, fsdp2, tensor)}
JOBS |= {f"slow_{phase}": slow(phase) for phase in ("transfer", "forward", "backward")}
JOBS |= {job.__name__: job for job in (tensor_in_a_plain_loop, sleeping_rank, skipped_collective)}
JOBS |= {job.__name__: job for job in (one_rank_saves, by_hand, unequal_lengths)}
if torch.__version__ < "2.7":  # whose FSDP2 does not run on the CPU
    del JOBS["fsdp2"]

if __name__ == "__main__":
    for JOB, job in JOBS.items():
        with redirect_stderr(io.StringIO()) as stream:
            profile = job().profile
        said = (line for line in stream.getvalue().splitlines() if line.startswith("fitprof"))
        Path(f"{JOB}.said{dist.get_rank()}").write_text("\n".join(said))
        if not dist.get_rank():
            profile.save(f"{JOB}.json")
