import copy
from pathlib import Path

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fitprof
from fitprof.costs.matrix import CONVOLUTION, MATRIX
from fitprof.estimator.devices import gpu_table, limits
from fitprof.estimator.planning import blocks
from tests.decoder import Decoder

GIB, WIDTH, LAYERS = 1 << 30, 8192, 8
WEIGHTS = LAYERS * WIDTH * WIDTH  # 2 GiB in float32
COLUMNS = "name,memory_gib,capability,multiprocessors,float32_tflops,half_tflops,memory_gb_per_s"


def stack(batch=64, width=WIDTH, device="meta"):
    with torch.device(device):
        layers = (nn.Sequential(nn.Linear(width, width, bias=False), nn.ReLU()) for _ in range(8))
        return nn.Sequential(*layers), torch.ones(batch, width)


def only(*step, **settings):
    (option,) = fitprof.plan(*step, **settings).options
    return option


@pytest.fixture(scope="module")
def ranked():
    return fitprof.plan(
        *stack(4096),
        optimizer=torch.optim.AdamW,
        gpu=["T4", "A100-SXM-80GB", "H100-SXM-80GB"],
        devices=[1, 8],
        strategy=[None, "fsdp"],
        samples=1e8,
        price_per_hour={"T4": 0.01, "H100-SXM-80GB": 3},
    )


def test_each_combination_has_a_row_and_the_fastest_that_fits_is_first(ranked):
    options = ranked.options
    assert len({(o.gpu, o.devices, o.strategy) for o in options}) == len(options) == 12
    assert options == sorted(options, key=lambda o: (not o.fits, -o.samples_per_s))
    assert (options[0].gpu, options[0].devices) == ("H100-SXM-80GB", 8)


def test_a_rows_figures_follow_from_each_other(ranked):
    for o in ranked.options:
        parts = o.forward_ms + o.backward_ms + o.optimizer_ms + o.communication_ms
        assert o.step_ms == pytest.approx(parts)
        assert o.samples_per_s == pytest.approx(4096 * o.devices * 1000 / o.step_ms)
        assert o.hours == pytest.approx(1e8 / o.samples_per_s / 3600)
        price = {"T4": 0.01, "H100-SXM-80GB": 3}.get(o.gpu)
        assert o.cost == (price and pytest.approx(price * o.devices * o.hours))
        assert sum(o.peak_parts.values()) == o.peak_bytes <= o.reserved_bytes
        assert (o.communication_ms > 0) == (o.devices > 1)
        assert (o.max_batch_size >= 4096) == o.fits


def test_no_product_beats_the_data_sheet_and_unchecked_gpus_have_wider_errors(ranked):
    peaks = {"T4": 8.1e12, "A100-SXM-80GB": 19.5e12, "H100-SXM-80GB": 67e12}
    for o in ranked.options:
        assert 1 < o.forward_ms / (1000 * 2 * 4096 * WEIGHTS / peaks[o.gpu]) < 2.3
        assert o.expected_error >= (0.2 if o.gpu == "T4" else 0.1)
    assert "the T4 (options" in " ".join(ranked.notes)


def test_the_recommendation_is_the_cheapest_and_comes_first(ranked, monkeypatch):
    assert ranked.recommended.cost == min(o.cost for o in ranked.options if o.fits and o.cost)
    monkeypatch.setenv("COLUMNS", "80")
    assert str(ranked).startswith("fitprof plan: Use 1 × T4")
    assert max(map(len, str(ranked).splitlines())) <= 80
    assert "Use 1 × T4" in ranked._repr_html_() and "<table" in ranked._repr_html_()
    assert "options that fit and have a cost" in ranked._repr_html_()
    assert "Costs are absent for A100-SXM-80GB: no price was given." in ranked.notes


@pytest.mark.parametrize(
    ("settings", "bytes_a_weight"),
    [
        ({}, 4 * 5),  # the weight, its gradient, two moments, and foreach's root of the second
        ({"precision": "bf16-true"}, 2 * 5),
        ({"precision": "64-true"}, 8 * 5),
        ({"devices": 4}, 4 * 6),  # and DDP's buckets
        ({"devices": 2, "strategy": "fsdp2"}, 4 * 5 / 2),
    ],
)
def test_a_small_batchs_peak_is_the_optimizers(settings, bytes_a_weight):
    option = only(*stack(2), optimizer=torch.optim.AdamW, **settings)
    assert option.peak_bytes == pytest.approx(bytes_a_weight * WEIGHTS, rel=0.02)


def test_frozen_weights_have_no_gradient_and_no_state():
    model, x = stack(2)
    model[:-1].requires_grad_(False)
    option = only(model, x, optimizer=torch.optim.AdamW)
    assert option.peak_bytes == pytest.approx(4 * WEIGHTS * (1 + 4 / LAYERS), rel=0.03)


def test_checkpointing_trades_a_second_forward_pass_for_memory():
    with torch.device("meta"):
        model = Decoder(24, 2048, 16, 2048)
    plan = fitprof.plan(model, *model.batch(2), precision="bf16-true", checkpointing=[True, False])
    plain, recomputing = plan.options
    assert recomputing.checkpointing and recomputing.max_batch_size > 3 * plain.max_batch_size
    assert 0.55 < (recomputing.backward_ms - plain.backward_ms) / plain.forward_ms < 1
    assert "24 × DecoderBlock" in str(plan.notes) and "There is no optimizer" in str(plan.notes)


def test_accumulation_shares_the_update_and_ddps_reduction_among_its_batches():
    settings = {"optimizer": torch.optim.AdamW, "devices": 8, "accumulation": [1, 4]}
    four, one = fitprof.plan(*stack(), **settings).options
    assert four.optimizer_ms == pytest.approx(one.optimizer_ms / 4, rel=0.02)
    # A backward pass that also adds gradients up is longer, and hides a little more.
    assert 0.8 < four.communication_ms / (one.communication_ms / 4) <= 1


def test_when_nothing_fits_it_says_what_to_try():
    plan = fitprof.plan(*stack(width=4 * WIDTH), optimizer=torch.optim.AdamW, gpu="T4")
    assert (plan.recommended, plan.options[0].max_batch_size) == (None, 0)
    assert "No option fits" in str(plan) and "zero3" in str(plan)


def test_a_precision_without_a_known_rate_has_memory_and_no_time():
    plan = fitprof.plan(*stack(), gpu="V100-PCIe-32GB", precision="bf16-true")
    assert plan.options[0].peak_bytes > 4 * WEIGHTS and plan.options[0].step_ms is None
    assert "no known rate in bfloat16" in plan.notes[0]


@pytest.mark.parametrize("forks", [True, False])
def test_a_real_model_and_torch_stay_as_they_were(forks, request):
    if not forks:
        request.getfixturevalue("no_child")
    model, x = stack(4, 32, "cpu")
    optimizer = torch.optim.Adam(model.parameters())
    before, draws = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    settings = {"strategy": "fsdp", "devices": 2, "precision": "bf16-mixed", "checkpointing": True}
    on_meta = only(*stack(4, 32), optimizer=torch.optim.Adam, **settings)
    assert only(model, x, optimizer=optimizer, **settings) == on_meta
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state and all(w.grad is None for w in model.parameters())
    assert all("forward" not in vars(module) for module in model.modules())
    assert torch.equal(draws, torch.get_rng_state())
    assert torch.cuda.is_available.__module__ == "torch.cuda"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"gpu": "H101"}, "unknown GPU 'H101'.*H100-SXM-80GB"),
        ({"strategy": "zero4"}, "unknown strategy.*ddp, zero2, fsdp, fsdp2"),
        ({"precision": ["32-true", "fp8"]}, "unknown precision 'fp8'.*bf16-mixed"),
        ({"devices": 0}, "devices must be a whole number"),
        ({"accumulation": 1.5}, "accumulation must be a whole number"),
        ({"gpu": []}, "gpu is an empty list"),
        ({"samples": float("nan")}, "samples must be a number"),
        ({"price_per_hour": {"H101": 1}}, "unknown GPU"),
        ({"block": "Layer"}, "no block 'Layer'.*Linear, ReLU, Sequential"),
    ],
)
def test_a_wrong_setting_is_named_with_the_right_ones(settings, words):
    with pytest.raises(ValueError, match=words):
        fitprof.plan(*stack(), **settings)


def test_users_add_gpus_in_a_file_and_their_names_stay_text(monkeypatch):
    Path("gpus.csv").write_text(f"{COLUMNS}\n<i>,8,8.6,80,10,40,500\nfast,8,8.6,80,20,80,1000\n")
    monkeypatch.setenv("FITPROF_GPUS", "gpus.csv")
    plan = fitprof.plan(*stack(4096), gpu=["<i>", "fast"])
    assert plan.options[1].step_ms == pytest.approx(2 * plan.options[0].step_ms, rel=0.01)
    assert "<i>" not in plan._repr_html_()
    Path("gpus.csv").write_text(f"{COLUMNS}\nmine,many,8.6,80,10,40,500\n")
    with pytest.raises(ValueError, match=r"gpus\.csv.*line 2.*memory_gib"):
        fitprof.plan(*stack())
    assert gpu_table.of_device("NVIDIA H100 80GB HBM3").name == "H100-SXM-80GB"  # a run goes on


@pytest.mark.parametrize(
    ("name", "block", "count"),
    [
        ("resnet50", "Bottleneck", 16),
        ("vit_tiny_patch16_224", "Block", 12),
        ("swin_tiny_patch4_window7_224", "SwinTransformerBlock", 12),
        ("convnext_tiny", "ConvNeXtBlock", 18),
    ],
)
def test_the_repeated_block_is_found_inside_stages(name, block, count):
    with torch.device("meta"):
        model = timm.create_model(name)
    assert [type(each).__name__ for each in blocks.find(model)] == [block] * count
    assert blocks.find(model, block) == blocks.find(model)


@given(st.sampled_from(gpu_table.shipped()))
def test_a_gpus_measured_rates_are_near_or_below_its_peaks(gpu):
    assert (gpu.measured_half_tflops or 0) <= 1.1 * gpu.half_tflops  # boost clocks pass the sheet's
    assert (gpu.measured_float32_tflops or 0) <= gpu.float32_tflops <= gpu.half_tflops
    assert gpu_table.named(gpu.name.upper()) == gpu


@pytest.mark.parametrize("backward", [torch.Tensor.backward, torch.autograd.backward])
def test_a_backward_pass_that_the_step_runs_itself_is_seen(backward):
    def step(x):
        backward(model(x).sum())

    model = nn.Linear(8, 4)
    cost = fitprof.estimate(step, torch.ones(2, 8))
    assert (cost.backward_passes, cost.forward_macs, cost.backward_macs) == (1, 64, 64)


def test_ddp_has_buckets_for_all_gradients_and_communicates():
    with torch.device("meta"):
        model, x = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(4))), torch.empty(8, 4096)
    (option,) = fitprof.plan(model, x, gpu="L4", devices=8, strategy="ddp").options
    gradients = 4 * 4 * 4097 * 4096
    assert option.peak_parts["DDP buckets"] == pytest.approx(gradients, rel=0.01)
    assert option.communication_ms > 1000 * gradients / 31e9 / 2  # PCIe 4, and half may be hidden


def test_amds_convolutions_do_not_run_in_tf32(monkeypatch):
    def forward_ms(gpu, flag):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", flag)
        with torch.device("meta"):
            model, x = nn.Conv2d(512, 512, 3), torch.empty(64, 512, 64, 64)
        return fitprof.plan(model, x, gpu=gpu).options[0].forward_ms

    assert forward_ms("MI300X", False) == forward_ms("MI300X", True)
    assert forward_ms("H100-SXM-80GB", False) > 2 * forward_ms("H100-SXM-80GB", True)
    rates = limits.of_gpu("AMD Instinct MI300X", lambda _: True).flops_per_s
    assert [rates[f"{kind} float32"] / 1e12 for kind in (CONVOLUTION, MATRIX)] == pytest.approx(
        [163.4, 653.7]
    )
