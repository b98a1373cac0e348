"""Counts against closed formulas."""

from math import prod

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fitprof
from fitprof import estimate

size, flag = st.integers(2, 6), st.booleans()


@pytest.fixture(autouse=True, scope="module")
def _on_copies():
    """The rules are the same in a child, and hundreds of forks would take a minute."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("platform.machine", lambda: "riscv64")
        yield


def x(*shape, grad=False):
    return torch.empty(shape, device="meta", requires_grad=grad)


def macs(*args, **kwargs):
    result = estimate(*args, **kwargs)
    assert (result.uncounted, result.route) == ([], "shapes")
    return result.forward_macs, result.backward_macs


def test_relu():
    result = estimate(F.relu, x(100, 100, 100, 100))
    assert (result.forward_flops, result.forward_macs, result.activation_bytes) == (
        10**8,
        0,
        4 * 10**8,
    )
    assert estimate(F.relu, x(100, 100), kwargs={"inplace": True}).activation_bytes == 0


def test_a_convolutions_bias_is_flops_and_no_macs():
    result = estimate(nn.Conv2d(3, 128, 3), x(4, 3, 224, 224))
    assert (result.forward_macs, result.forward_flops) == (681_302_016, 1_387_837_440)
    assert (result.activation_bytes, result.parameter_bytes) == (100_933_632, 14_336)


@given(st.lists(size, max_size=3), size, size, flag, flag, flag)
def test_linear(leading, width, out, bias, input_grad, trained):
    layer = nn.Linear(width, out, bias).requires_grad_(trained)
    forward = prod(leading) * width * out
    assert macs(layer, x(*leading, width, grad=input_grad)) == (
        forward,
        forward * (input_grad + trained),
    )


PRODUCTS = {
    "mm": (torch.mm, "ik kj"),
    "bmm": (torch.bmm, "bik bkj"),
    "mv": (torch.mv, "ik k"),
    "dot": (torch.dot, "k k"),
    "broadcast matmul": (torch.matmul, "bik kj"),
    "vector matmul": (torch.matmul, "k kj"),
    "einsum": (lambda a, b: torch.einsum("bik,bjk->bij", a, b), "bik bjk"),
    "tensordot": (lambda a, b: torch.tensordot(a, b, 2), "ibk bkj"),
    "baddbmm": (lambda a, b: torch.baddbmm(torch.zeros(()), a, b), "bik bkj"),
    "addbmm": (lambda a, b: torch.addbmm(torch.zeros(()), a, b), "bik bkj"),
    "addmv": (lambda a, b: torch.addmv(torch.zeros(len(a)), a, b), "ik k"),
    "addr": (lambda a, b: torch.addr(torch.zeros(()), a, b), "i j"),
}


@pytest.mark.parametrize("name", PRODUCTS)
@given(sizes=st.fixed_dictionaries(dict.fromkeys("bijk", size)), first=flag, second=flag)
def test_products(name, sizes, first, second):
    function, letters = PRODUCTS[name]
    operands = [
        x(*map(sizes.get, dims), grad=g) for dims, g in zip(letters.split(), (first, second))
    ]
    forward = prod(sizes[letter] for letter in set(letters) - {" "})
    assert macs(function, *operands) == (forward, forward * (first + second))


@given(size, size, size, size)
def test_bilinear(batch, left, right, out):
    forward, _ = macs(nn.Bilinear(left, right, out), x(batch, left), x(batch, right))
    assert forward == batch * out * right * (left + 1)


@given(st.integers(1, 3), flag, *[st.integers(1, 3)] * 6, flag)
def test_convolutions(
    dims, transposed, groups, per_group, out, kernel, stride, dilation, input_grad
):
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{dims}d")
    layer = kind(groups * per_group, groups * out, kernel, stride, groups=groups, dilation=dilation)
    side = 9 if transposed else (9 - dilation * (kernel - 1) - 1) // stride + 1
    forward = 2 * side**dims * groups * per_group * out * kernel**dims
    given_input = x(2, groups * per_group, *[9] * dims, grad=input_grad)
    assert macs(layer, given_input) == (forward, forward * (1 + input_grad))


@given(
    size,
    size,
    size,
    size,
    st.tuples(flag, flag, flag),
    st.sampled_from(["FLASH_ATTENTION", "MATH"]),
)
def test_attention_fused_or_not(heads, queries, keys, width, grads, kernel):
    q, k, v = (x(2, heads, n, width, grad=g) for n, g in zip((queries, keys, keys), grads))
    one = 2 * heads * queries * keys * width
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        counted = macs(F.scaled_dot_product_attention, q, k, v)
    assert counted == (2 * one, one * (sum(grads) + any(grads[:2])))


@given(
    st.sampled_from([("LSTM", 4), ("GRU", 3), ("RNN", 1)]),
    size,
    size,
    size,
    size,
    st.integers(1, 2),
    flag,
    flag,
)
def test_recurrent_layers(kind, length, batch, width, hidden, layers, both_ways, input_grad):
    (name, gates), ways = kind, 1 + both_ways
    layer = getattr(nn, name)(width, hidden, layers, bidirectional=both_ways)
    cell = ways * batch * gates * hidden
    widths = [width] + [ways * hidden] * (layers - 1)
    forward = sum(length * cell * (w + hidden) for w in widths)
    unneeded = layers * cell * hidden + (not input_grad) * length * cell * width
    assert macs(layer, x(length, batch, width, grad=input_grad)) == (
        forward,
        2 * forward - unneeded,
    )


def test_packed_sequences_count_their_real_lengths():
    layer = nn.LSTM(8, 16)

    def run(padded, lengths):
        return pad_packed_sequence(
            layer(pack_padded_sequence(padded, lengths, enforce_sorted=False))[0]
        )[0]

    assert macs(run, x(5, 3, 8, grad=True), torch.tensor([2, 5, 3]))[0] == 10 * 4 * 16 * 24


@pytest.mark.parametrize("state", ["training", "eval", "frozen", "inference"])
def test_a_transformer_layer_on_any_path(state):
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).train(state == "training")
    layer.requires_grad_(state != "frozen")
    run = torch.inference_mode()(layer) if state == "inference" else layer
    assert macs(run, x(2, 32, 64))[0] == 2_359_296


def test_the_fused_encoder_kernel_itself():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).requires_grad_(False)
    attention = layer.self_attn
    weights = [attention.in_proj_weight, attention.in_proj_bias, *attention.out_proj.parameters()]
    rest = [
        p
        for part in (layer.norm1, layer.norm2, layer.linear1, layer.linear2)
        for p in part.parameters()
    ]

    def run(t):
        return torch._transformer_encoder_layer_fwd(t, 64, 4, *weights, False, False, 1e-5, *rest)

    assert estimate(run, torch.randn(2, 32, 64)).forward_macs == 2_359_296


def test_backward_counts_only_the_gradients_that_are_needed():
    model = nn.Sequential(nn.Linear(16, 32).requires_grad_(False), nn.Linear(32, 4))
    assert macs(model, x(8, 16)) == (5120, 1024)


def test_shared_modules_count_work_each_call_and_parameters_once():
    layer, tied = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
    tied.weight = layer.weight
    model = nn.Sequential(layer, nn.Sequential(layer, tied))
    result = estimate(model, x(2, 4))
    assert (result.forward_macs, result.parameters) == (96, 16)
    assert (result.modules["0"].calls, result.modules["0"].forward_macs) == (2, 64)
    assert (result.modules["1"].forward_macs, result.modules["1"].backward_macs) == (64, 128)
    assert result.operators["aten.mm"].forward_macs == 96
    assert estimate(model, x(2, 4)) == result


@pytest.mark.parametrize(
    ("name", "gmacs", "gflops", "parameters_mib", "gpu_mib", "cpu_mib"),
    [
        ("densenet121", 2.834, 5.717, 30.437, 156.183, 154.51),
        ("densenet161", 7.728, 15.546, 109.409, 349.309, 341.20),
        ("densenet169", 3.360, 6.778, 53.976, 209.491, 204.03),
        ("densenet201", 4.291, 8.659, 76.347, 277.507, 270.22),
    ],
)
def test_colossal_ais_published_table(name, gmacs, gflops, parameters_mib, gpu_mib, cpu_mib):
    with torch.device("meta"):
        model = torchvision.models.get_model(name)
    result = estimate(model, x(1, 3, 224, 224))
    memory_mib = (result.parameter_bytes + result.activation_bytes) / 2**20
    assert round(result.forward_macs / 1e9, 3) == gmacs
    assert round(result.parameter_bytes / 2**20, 3) == parameters_mib
    assert result.forward_flops / 1e9 == pytest.approx(gflops, rel=0.02)
    assert memory_mib == pytest.approx(gpu_mib, rel=0.03)
    assert memory_mib == pytest.approx(cpu_mib, rel=0.01)


def test_an_operator_without_a_rule_is_listed_until_it_gets_one():
    @torch.library.custom_op("fitprof_tests::gram", mutates_args=())
    def gram(a: torch.Tensor) -> torch.Tensor:
        return a @ a.T

    gram.register_fake(lambda a: a.new_empty(len(a), len(a)))
    result = estimate(gram, x(3, 5))
    assert result.uncounted == ["fitprof_tests.gram"]
    assert "fitprof_tests.gram" in str(result)
    fitprof.register_cost(torch.ops.fitprof_tests.gram)(lambda a, out: out.numel() * a.shape[1])
    assert macs(gram, x(3, 5)) == (45, 0)
