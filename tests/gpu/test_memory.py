import gc

import pytest
import torch

from tests.gpu.device import ON_GPU
from tests.training import At, Tiny, fit, has_note, loader, profiler, trainer

pytestmark = pytest.mark.gpu
MIB = 1 << 20


def take(mib):
    torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


class Wide(Tiny):
    """Each step takes 256 MiB for a moment."""

    def loss(self, batch):
        self.peak = torch.cuda.memory_allocated() + 256 * MIB
        take(256)
        self.reserved = torch.cuda.memory_reserved()
        return super().loss(batch)

    def validation_step(self, batch):
        take(512)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())  # with no state, every step has the same peak


@pytest.fixture(autouse=True)
def _fresh_counters():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def autotune():
    take(2048)
    torch.cuda.empty_cache()  # as cuDNN's search does


@pytest.mark.parametrize("step", [0, 1])
def test_the_peak_is_a_steady_steps_and_autotuning_is_shown_apart(step):
    model, others = Wide(), [At(step, autotune)]
    profile = fit(model, loader(12), options=ON_GPU, others=others, estimate=False).profile
    metrics = profile.metrics()
    assert metrics["profile/memory/peak_bytes"] == model.peak
    assert profile.memory.warmup_peak_bytes == torch.cuda.max_memory_allocated()  # never reset
    assert metrics["profile/memory/reserved_bytes"] == model.reserved < 1024 * MIB
    assert "peak tensor memory in warm-up 2.0 GiB" in " ".join(str(profile).split())


@pytest.mark.parametrize("tunes", [False, True])
def test_without_a_trace_the_peak_is_right_or_absent(tunes):
    options = {"others": [At(0, autotune)] * tunes, "trace": False, "estimate": False}
    profile = fit(Wide(), loader(8), options=ON_GPU, **options).profile
    assert profile.memory.peak_bytes == (None if tunes else torch.cuda.max_memory_allocated())
    assert has_note(profile, "an earlier peak hides it") == tunes


def test_validation_is_not_in_the_peak_but_in_what_is_reserved():
    model, options = Wide(), ON_GPU | {"max_epochs": 2}
    profile = fit(model, loader(6), loader(1), options, trace=False, estimate=False).profile
    assert profile.memory.peak_bytes == model.peak
    assert profile.memory.reserved_bytes == torch.cuda.max_memory_reserved() > 512 * MIB
    assert has_note(profile, "Validation took")


def test_out_of_memory_saves_the_allocators_snapshot_and_the_profile():
    callback = profiler()
    with pytest.raises(torch.OutOfMemoryError):
        trainer(callback, At(3, lambda: take(1 << 22)), **ON_GPU).fit(Tiny(), loader())
    assert (callback.run_dir / "allocator_snapshot.rank0.pickle").exists()
    assert (callback.profile.status, callback.profile.totals.steps) == ("failed", 3)
