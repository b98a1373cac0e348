"""Tensor and pipeline parallelism, ZeRO, offloading and quantized weights, against formulas."""

from functools import partial

import lightning
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import fitprof
from fitprof.estimator.planning.request import Request
from tests.decoder import Llama
from tests.planned_jobs import LowRank

LAYERS, WIDTH, HEADS, KV_HEADS, HIDDEN, WORDS, LENGTH = 8, 1024, 16, 4, 4096, 2048, 512
BLOCK = 2 * WIDTH * WIDTH * (1 + KV_HEADS / HEADS) + 3 * WIDTH * HIDDEN
WEIGHTS = LAYERS * BLOCK + 2 * WORDS * WIDTH
STATE = ("parameters", "gradients", "optimizer state")
FUSED = partial(torch.optim.AdamW, fused=True)


def llama(length=LENGTH):
    with torch.device("meta"):
        return Llama(LAYERS, WIDTH, HEADS, KV_HEADS, HIDDEN, WORDS, False, length)


def plan(model=None, **options):
    model = model or llama()
    options = {"optimizer": FUSED, "precision": "bf16-true"} | options
    return fitprof.plan(model, *model.batch(1), **options)


def state_bytes(option):
    return sum(option.peak_parts.get(part, 0) for part in STATE)


@pytest.fixture(scope="module")
def every_layout():
    auto = {"tensor_parallel": "auto", "pipeline_parallel": "auto"}
    return plan(devices=16, global_batch=64, tokens=1e9, **auto)


def test_auto_has_each_layout_that_the_heads_and_the_blocks_allow(every_layout):
    found = sorted((o.tensor_parallel, o.pipeline_parallel) for o in every_layout.options)
    assert found == [(t, p) for t in (1, 2, 4) for p in (1, 2, 4, 8) if t * p <= 16]
    assert "8 ranks cannot share the 4 heads of blocks.0.k" in " ".join(every_layout.notes)


def test_every_layout_does_the_same_work_in_an_update(every_layout):
    matmuls = LAYERS * (BLOCK + 2 * LENGTH * WIDTH) + WORDS * WIDTH
    for o in every_layout.options:
        replicas = 16 // o.tensor_parallel // o.pipeline_parallel
        assert replicas * o.accumulation == o.global_batch == 64
        assert o.tokens_per_s == pytest.approx(1000 * replicas * LENGTH / o.step_ms)
        assert o.hours == pytest.approx(1e9 / o.tokens_per_s / 3600)
        assert o.mfu == pytest.approx(6 * matmuls * o.tokens_per_s / 16 / 989.4e12, rel=0.01)
        assert o.expected_error >= (0.1 if replicas == 16 else 0.15)


def test_the_winner_is_first_and_is_explained(every_layout):
    rates = [option.tokens_per_s for option in every_layout.options]
    assert rates == sorted(rates, reverse=True)
    assert "longer: it" in " ".join(str(every_layout).split())


def test_ranks_share_the_weights_and_the_optimizers_state(every_layout):
    for o in every_layout.options:
        share = o.peak_parts["parameters"] / (2 * WEIGHTS) * o.tensor_parallel * o.pipeline_parallel
        assert 0.99 < share < 1.15  # the fullest stage also has an embedding
        assert o.peak_parts["optimizer state"] == pytest.approx(
            2 * o.peak_parts["parameters"], rel=0.01
        )


def test_a_pipelines_bubble_and_activations_are_those_of_1f1b():
    options = plan(llama(8192), devices=4, pipeline_parallel=4, accumulation=[4, 32]).options
    whole = plan(llama(8192), accumulation=32).options[0].peak_parts["activations"]
    for o in options:
        busy_ms = o.forward_ms + o.backward_ms
        assert o.bubble_ms / busy_ms == pytest.approx(3 / o.accumulation, rel=0.15)
        # The first stage keeps four micro-batches of a quarter of the blocks.
        assert o.peak_parts["activations"] == pytest.approx(whole, rel=0.1)


@pytest.mark.parametrize(
    ("options", "bytes_a_weight"),
    [
        ({}, 2 + 2 + 4),
        ({"master_weights": True}, 2 + 4 + 12),
        ({"master_weights": True, "strategy": "zero1", "devices": 4}, 2 + 4 + 12 / 4),
        ({"master_weights": True, "strategy": "zero3", "devices": 4}, 16 / 4),
        ({"master_weights": True, "strategy": "hsdp", "devices": 32}, 16 / 8),
        ({"offload": "optimizer"}, 2 + 2),
    ],
)
def test_the_models_state_is_as_in_the_zero_paper(options, bytes_a_weight):
    (option,) = plan(llama(16), accumulation=2, **options).options
    largest_block = 2 * BLOCK  # whose whole gradient may be there too
    assert 0.99 * bytes_a_weight * WEIGHTS < state_bytes(option)
    assert state_bytes(option) < 1.01 * bytes_a_weight * WEIGHTS + 2 * largest_block


def test_offloading_everything_costs_time_and_leaves_no_state():
    made = plan(llama(16), devices=4, strategy="zero3", offload=[None, "all"])
    kept, offloaded = sorted(made.options, key=lambda option: bool(option.offload))
    over_pcie_ms = 1000 * 3 * 2 * WEIGHTS / 4 / 32e9  # its shard for two passes, and its gradient
    assert offloaded.step_ms > kept.step_ms + over_pcie_ms
    assert "offloading (option 2)" in " ".join(made.notes)  # among what was not checked
    assert not {"parameters", "optimizer state"} & {k for k, v in offloaded.peak_parts.items() if v}


def test_quantized_weights_take_their_bits_and_their_scales():
    model = llama(16).requires_grad_(False)
    with torch.device("meta"):
        for block in model.blocks:
            block.q = LowRank(block.q)
    options = plan(model, quantize=[None, "8bit", "4bit"]).options
    stored = {o.quantize: o.peak_parts["parameters"] for o in options}
    for quantize, bits in (("8bit", 8), ("4bit", 4.127)):  # the second is the QLoRA paper's
        saved = LAYERS * BLOCK * (16 - bits) / 8
        assert stored[None] - stored[quantize] == pytest.approx(saved, rel=0.01)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"devices": 6, "tensor_parallel": 4}, "devices=6 is no multiple of tensor_parallel=4"),
        ({"devices": 3, "tensor_parallel": 3}, "3 ranks cannot share the 16 heads"),
        ({"devices": 16, "pipeline_parallel": 16}, "8 blocks cannot fill 16 stages"),
        ({"devices": 4, "global_batch": 6}, "global_batch=6 is no multiple of 4"),
        ({"global_batch": 8, "accumulation": 2}, "not both"),
        ({"samples": 8, "tokens": 2}, "not both"),
        ({"tensor_parallel": "all"}, 'whole number from 1 up, or "auto"'),
        ({"master_weights": True, "precision": "32-true"}, "needs a 16-bit precision"),
        ({"quantize": "2bit"}, "'4bit' or '8bit'"),
        ({"quantize": "4bit"}, "add LoRA adapters"),
        ({"offload": "all", "strategy": "ddp", "devices": 2}, "a strategy that shards weights"),
    ],
)
def test_a_job_that_cannot_exist_is_refused_with_the_cause(options, words):
    with pytest.raises(ValueError, match=words):
        plan(**options)


def test_a_convolutional_network_cannot_be_split():
    with torch.device("meta"):
        model, images = timm.create_model("resnet18"), torch.empty(2, 3, 64, 64)
    with pytest.raises(ValueError, match=r"cannot be divided: .* runs convolution"):
        fitprof.plan(model, images, devices=2, tensor_parallel=2)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(1, 512))
def test_auto_offers_every_pair_that_divides_the_devices_with_matmuls_in_one_node(devices):
    choices = Request("H100", devices, tensor_parallel="auto", pipeline_parallel="auto").choices
    pairs = [(t, p) for t in range(1, 9) for p in range(1, devices + 1) if not devices % (t * p)]
    assert [(each.tensor_parallel, each.pipeline_parallel) for each in choices] == pairs


class TwoViews(lightning.LightningModule):
    def __init__(self, recomputes=False):
        super().__init__()
        layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH, False), nn.GELU()) for _ in range(LAYERS))
        self.net, self.recomputes = nn.Sequential(*layers), recomputes

    def forward(self, x):
        for block in self.net:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return x

    def training_step(self, batch, index):
        self.log("loss", loss := (self(batch) - self(batch.flip(0))).square().mean())
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 10)]


def test_a_lightning_module_runs_its_own_step_and_optimizer():
    with torch.device("meta"):
        model, batch = TwoViews(), torch.empty(4096, WIDTH)
    (option,), (once,) = (fitprof.plan(each, batch).options for each in (model, model.net))
    assert option.forward_ms == pytest.approx(2 * once.forward_ms, rel=0.05)
    assert option.peak_parts["optimizer state"] == 4 * LAYERS * WIDTH**2
    assert not option.checkpointing


def test_a_model_that_checkpoints_by_itself_is_labelled_so_once():
    with torch.device("meta"):
        model, batch = TwoViews(recomputes=True), torch.empty(64, WIDTH)
    (option,) = fitprof.plan(model, batch, checkpointing=[False, True]).options
    assert option.checkpointing
