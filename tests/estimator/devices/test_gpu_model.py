"""The model of a GPU, against torch's real CUDA code on drygpu. The results are simulated."""

import json
import textwrap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fitprof.estimator.devices.allocator import CachingAllocator
from fitprof.private import dispatch_api

MIB = 1 << 20
QUICK = ["resnet18", "mobilenet-bf16", "vit-bf16", "gpt2-fp16", "llama-checkpointed", "encoder"]
QUICK += ["lstm", "gan"]  # `python -m tests.zoo cuda` runs them all


def test_ordinary_models_are_estimated_first_and_within_three_percent(on_drygpu):
    """Or within 2 MiB, which is what one block's rounding can come to in the smallest.

    All but the first are second fits: a real backward pass has run on the device.
    """
    results = list(map(json.loads, on_drygpu("-m", "tests.zoo", "cuda", *QUICK).splitlines()))
    assert [result["case"] for result in results] == QUICK
    for result in results:
        case, peak = result["case"], result["profile/estimate/peak_bytes"]
        assert result["route"] == "shapes", (case, result["notes"])
        assert peak == pytest.approx(result["allocator"], rel=0.03, abs=2 * MIB), case
        assert result["profile/estimate/macs_error"] == 0, case


def test_the_allocator_is_torchs_and_a_step_too_large_names_a_batch_that_fits(
    on_drygpu, monkeypatch
):
    script = """
        import re, warnings
        from tests.training import *

        class Wide(Tiny):
            def loss(self, batch):
                return self.net[0](batch[0]).repeat(1, 4096).exp().sum() + batch[1].sum()

        import random
        from fitprof.estimator.devices.allocator import CachingAllocator

        sizes, model, held = random.Random(0), CachingAllocator(), []
        for _ in range(40):
            held.append((size := sizes.randrange(1, 1 << sizes.choice((12, 20, 23, 25))),
                         torch.empty(size, dtype=torch.uint8, device="cuda"), model.allocate(size)))
            if sizes.random() < 0.4:
                model.free(held.pop(sizes.randrange(len(held)))[2])
            assert model.allocated == torch.cuda.memory_allocated()
            assert model.reserved == torch.cuda.memory_reserved()
        del held
        torch.cuda.empty_cache()

        options = {"accelerator": "cuda", "devices": 1}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                fit(Wide(), loader(2, 4096), options=options, trace=False)
            except torch.OutOfMemoryError:
                (size,) = re.findall(r"fits is (\\d+)", ours(caught)[0])
        torch.cuda.empty_cache()
        fit(Wide(), loader(2, int(0.9 * int(size))), options=options, trace=False)

        import fitprof
        from torch import nn

        model = nn.Sequential(*(nn.Linear(n, n + 900) for n in (100, 1000, 1900, 2800))).cuda()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        cost = fitprof.estimate(model, torch.empty(8, 100, device="cuda"))
        x = torch.empty(cost.max_batch_size(torch.cuda.mem_get_info()[0]), 100, device="cuda")
        for _ in range(3):  # the allocator's cache must fit too
            model(x).sum().backward()
        assert torch.cuda.max_memory_reserved() > 800 << 20
        print("fits", size)
    """
    monkeypatch.setenv("DRYGPU_MIB", "1000")
    size = int(on_drygpu("-c", textwrap.dedent(script)).split()[-1])
    assert 1000 * MIB / 3 < size * 16 * 4096 * 4 < 1000 * MIB / 2  # two or three such tensors


def test_torch_lists_what_cuda_autocasts():
    assert {"linear", "softmax.int", "layer_norm"} <= dispatch_api.cuda_autocast_operators()
    assert (
        dispatch_api.has_kernel(torch.ops.aten.mm.default, "CUDA") == torch.backends.cuda.is_built()
    )


@given(st.lists(st.integers(1, 40 * MIB), max_size=30), st.randoms())
def test_the_allocator_gets_all_its_memory_back(sizes, order):
    allocator = CachingAllocator()
    blocks = [allocator.allocate(size) for size in sizes]
    assert sum(sizes) <= allocator.allocated <= allocator.reserved
    reserved = allocator.reserved
    for block in order.sample(blocks, len(blocks)):
        allocator.free(block)
    assert allocator.allocated == 0
    allocator.free(allocator.allocate(max(sizes, default=0))) if sizes else None
    assert allocator.reserved == reserved
