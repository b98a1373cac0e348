"""Training jobs that tests run as processes of their own: `python -m tests.jobs NAME ARG...`."""

import hashlib
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy
import torch
from lightning import Callback, seed_everything
from torch import nn
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset

from fitprof import load
from tests.servers import wait_for
from tests.training import Tiny, loader, profiler, trainer

EVERYTHING = {"transforms": True, "benchmark": True, "trace_ranks": "all"}
EVERYTHING["with_stack"] = torch.__version__ >= "2.7"  # before, it can fail beside any thread
EVERYTHING |= {"trace_on_slowdown": 1.01, "wait": 1, "warmup": 1, "repeat": 2}


def jitter(x):
    return x + torch.rand(()) + random.random() + numpy.random.rand()


class Noisy(Dataset):
    def __init__(self):
        self.transform = jitter

    def __len__(self):
        return 96

    def __getitem__(self, index):
        return self.transform(torch.arange(8.0).roll(index)), index % 2


class Busy(Tiny):
    """Has all that a profiler could disturb, and keeps a record of it."""

    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(16))
        self.net.insert(2, nn.Dropout())
        self.history = []

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.history.append(batch[0])
        return loss

    def on_train_end(self):
        states = [self.state_dict(), self.optimizers().state_dict(), self.trainer.callback_metrics]
        values = tree_leaves([*states, self.history, torch.get_rng_state()])
        values = [v.tolist() if torch.is_tensor(v) else v for v in values]
        text = repr((values, random.getstate(), numpy.random.get_state()[1].tolist()))
        Path(f"digest{self.global_rank}").write_text(hashlib.sha256(text.encode()).hexdigest())


def digests(callbacks, workers=0, **options):
    seed_everything(0, verbose=False)
    data = DataLoader(Noisy(), 4, shuffle=True, num_workers=workers, generator=torch.Generator())
    fitter = trainer(*callbacks, max_epochs=2, **options)
    fitter.fit(Busy(), data, loader(2))
    fitter.strategy.barrier() if options.get("strategy") == "ddp" else None
    return [Path(f"digest{rank}").read_text() for rank in range(options.get("devices", 1))]


def describe(callback):
    profile = callback.profile
    return {"folder": str(callback.run_dir), "run_id": callback.run_id, "ranks": len(profile.ranks)}


def harmless(strategy, store):
    options = {"strategy": strategy, "devices": 2, "accumulate_grad_batches": 2}
    callback = profiler(tracking_uri=store, **EVERYTHING)
    profiled, bare = digests([callback], **options), digests([], **options)
    return describe(callback) | {"same": profiled == bare}


def in_active_run(strategy, store):
    import mlflow

    mlflow.set_tracking_uri(store)
    with mlflow.start_run() as run:
        callback = profiler(mlflow=True, trace_ranks="all")
        fitter = trainer(callback, strategy=strategy, devices=2)
        fitter.fit(Tiny(), loader(24))
        if strategy == "ddp_fork":
            fitter.test(Tiny(), loader(24), verbose=False)
    return describe(callback) | {"active": run.info.run_id, "stages": list(callback.profile.stages)}


def two_nodes(store):
    if os.environ["RANK"] == "1":  # as if it had a file system of its own
        Path.is_dir = lambda path: os.path.isdir(path) and "fitprof_logs" not in str(path)
    callback = profiler(tracking_uri=store, trace_ranks="all")
    trainer(callback, strategy="ddp", devices=1, num_nodes=2).fit(Tiny(), loader(24))
    return describe(callback)


def troubled_rank():
    class Troubled(Callback):
        def on_train_batch_start(self, fitter, module, batch, index):
            if fitter.global_rank == 1 and index == 15:
                callback._session.guard.fail(OSError("fitprof fails"))
                callback._session.events.stop = None

    callback = profiler(strict=False)
    trainer(callback, Troubled(), strategy="ddp_fork", devices=2).fit(Tiny(), loader(40))
    return describe(callback)


class Failing(Tiny):
    trouble = None

    def training_step(self, batch):
        if (self.global_step, self.global_rank, self.trouble) == (15, 1, "raises"):
            raise KeyError("rank 1 fails")
        if (self.global_step, self.global_rank, self.trouble) == (15, 0, "kills rank 0"):
            wait_for(lambda: load("fitprof_logs").totals.steps == 15)
            os.kill(os.getpid(), signal.SIGKILL)
        return self.loss(batch)


def failing_rank(strategy, trouble, store):
    model, callback = Failing(), profiler(tracking_uri=store, save_every_s=0.5, estimate=False)
    model.trouble = trouble
    try:
        trainer(callback, strategy=strategy, devices=2).fit(model, loader(40))
    except (ProcessExitedException, ProcessRaisedException) as error:
        return describe(callback) | {"error": str(error)}


def model_parallel():
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    class Split(Tiny):
        def configure_model(self):
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)

    weights, callback = [], profiler(benchmark=True, trace_ranks="all")
    for callbacks in ([callback], []):
        torch.manual_seed(0)
        model, strategy = (
            Split(),
            ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2),
        )
        trainer(*callbacks, strategy=strategy, devices=2).fit(model, loader())
        weights.append([weight.full_tensor().tolist() for weight in model.parameters()])
    return describe(callback) | {"same": weights[0] == weights[1]}


def fabric_ddp():
    from lightning import Fabric

    from fitprof import Profiler

    def train(fabric):
        weights = []
        for enabled in (True, False):
            torch.manual_seed(0)
            net = Tiny().net
            model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters()))
            quiet = {"mlflow": False, "verbose": False, "strict": True, "trace_ranks": "all"}
            with Profiler(model, optimizer, enabled=enabled, **quiet) as run:
                for x, _ in run.steps(fabric.setup_dataloaders(loader(40))):
                    fabric.backward(model(x).square().sum())
                    time.sleep(0.03 * enabled * (1 - fabric.global_rank))
                    optimizer.step()
            weights.append((run.run_dir, [weight.tolist() for weight in net.parameters()]))
        return {"folder": str(weights[0][0]), "same": weights[0][1] == weights[1][1]}

    return Fabric(accelerator="cpu", devices=2, strategy="ddp_fork").launch(train)


def endless(store):
    class Slow(Tiny):
        def on_train_batch_end(self, *_):
            time.sleep(0.01)
            Path("ready").touch() if self.global_step == 250 else None

    callback = profiler(tracking_uri=store, wait=240, active=100)
    trainer(callback, max_epochs=-1).fit(Slow(), loader(1000))


def plain(store):
    callback = profiler(tracking_uri=store, trace=False)
    Path(f"waiting{os.getpid()}").touch()
    while len(list(Path().glob("waiting*"))) < 4:
        time.sleep(0.01)
    trainer(callback).fit(Tiny(), loader())
    return describe(callback)


if __name__ == "__main__":
    result = globals()[sys.argv[1]](*sys.argv[2:])
    if os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0":
        Path("result.json").write_text(json.dumps(result))
