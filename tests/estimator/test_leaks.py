"""A shadow that stayed in a cache would stand in for a tensor in the real training."""

import functools
import gc
import queue
import types

import pytest
import torch
from torch import nn

from fitprof import estimate
from fitprof.estimator.shadow import Shadow
from tests.training import Tiny, fit, has_note, loader, trainer


def shadows():
    gc.collect()
    return [found for found in gc.get_objects() if type(found) is Shadow]


def library(source):
    """Code that no snapshot looks into, as if it were installed."""
    module = types.ModuleType("installed")
    vars(module).update(torch=torch, functools=functools)
    exec(compile(source, torch.__file__, "exec"), vars(module))
    return module


CACHES = {
    "lru_cache": "@functools.lru_cache\ndef table(n): return (MAKE,)",
    "dict": "seen = {}\ndef table(n): return seen.setdefault(n, (MAKE,))",
    "global": "seen = None\ndef table(n):\n global seen\n seen = seen or (MAKE,)\n return seen",
    "class": "class C: seen = None\ndef table(n):\n C.seen = C.seen or (MAKE,)\n return C.seen",
}


@pytest.mark.parametrize("size", [4, 1 << 21], ids=["computed", "too large to compute"])
@pytest.mark.parametrize("cache", CACHES)
def test_a_librarys_cache_holds_a_real_tensor_afterwards(cache, size):
    table = library(CACHES[cache].replace("MAKE", "torch.arange(float(n))")).table
    layer = nn.Linear(4, 4)
    assert estimate(lambda x: layer(x) * table(size)[0][:4], torch.ones(2, 4)).forward_macs == 32
    assert not shadows()
    assert table(size)[0][:4].tolist() == [0, 1, 2, 3]


def test_new_globals_and_class_attributes_go_again():
    class Lazy(nn.Linear):
        def forward(self, x):
            global FIRST
            FIRST = Lazy.first = x * 2
            return super().forward(x)

    estimate(Lazy(4, 4), torch.ones(2, 4))
    assert "FIRST" not in globals()
    assert not hasattr(Lazy, "first")


def weights(model, run):
    torch.manual_seed(0)
    run(model := model())
    return [weight.tolist() for weight in model.parameters()]


@pytest.mark.parametrize("benchmark", [False, True])
def test_a_step_that_reads_the_loop_and_a_cache_trains_as_without(benchmark):
    table = functools.lru_cache(lambda: torch.rand(8))

    class Curious(Tiny):
        def training_step(self, batch):
            scale = 1 + self.trainer.fit_loop.epoch_loop.total_batch_idx
            self.trainer.train_dataloader.dataset.tensors[0][-1] += 1
            return self.loss([batch[0] * table(), batch[1]]) * scale

    profiled = weights(Curious, lambda model: fit(model, benchmark=benchmark))
    table.cache_clear()
    assert profiled == weights(Curious, lambda model: trainer().fit(model, loader()))


def test_a_queue_loses_and_gains_no_item():
    class Queuing(Tiny):
        def training_step(self, batch):
            self.done.put(1)
            return self.loss(batch) * self.scales.get()

    model = Queuing()
    model.done, model.scales = queue.Queue(), queue.Queue()
    model.scales.queue.extend(range(20))
    assert has_note(fit(model).profile, "There is no estimate")
    assert (model.done.qsize(), model.scales.qsize()) == (20, 0)
