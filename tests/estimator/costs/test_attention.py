"""Attention over a window, blocks and packed texts, against the pairs that each one visits."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fitprof
from fitprof.costs import table
from fitprof.costs.traced import TracedTensor

HEADS, WIDTH, TILE = 2, 64, 128
FORWARD = "flash_attn._flash_attn_varlen_forward"
BACKWARD = "flash_attn._flash_attn_varlen_backward"


def macs(name, *arguments, **options):
    return table.rule_for(name)(*arguments, out=None, **options)[0]


@pytest.mark.parametrize(
    "visible",
    [lambda b, h, q, k: (q >= k) & (q - k < 200), lambda b, h, q, k: q // 256 == k // 256],
    ids=["window", "documents"],
)
def test_flex_attention_counts_the_tiles_that_its_mask_leaves(visible):
    length, places = 1024, torch.arange(1024)
    mask = create_block_mask(visible, None, None, length, length, device="cpu")
    dense = visible(0, 0, places[:, None], places).view(-1, TILE, length // TILE, TILE)
    pairs = int(dense.any(3).any(1).sum()) * TILE**2
    x = torch.randn(1, HEADS, length, WIDTH)
    cost = fitprof.estimate(lambda x: flex_attention(x, x, x, block_mask=mask), x)
    assert cost.forward_macs == 2 * HEADS * WIDTH * pairs


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(1, 2000), min_size=1, max_size=20))
def test_packed_texts_attend_only_to_themselves(lengths):
    total, longest = sum(lengths), max(lengths)
    x, starts = TracedTensor((total, HEADS, WIDTH)), TracedTensor((len(lengths) + 1,), "int")
    rest = (starts, starts, longest, longest, 0.0, 0.125, True, -1, -1)
    forward = macs(FORWARD, x, x, x, *rest)
    exact = 2 * HEADS * WIDTH * sum(length**2 for length in lengths)
    assert forward == exact if len({*lengths}) == 1 else 0.6 < forward / exact < 2
    assert macs(BACKWARD, *[x] * 9, *rest) == 2 * forward


@pytest.mark.parametrize(
    ("causal", "left", "right", "keys"),
    [(True, 127, 0, 128), (True, 127, -1, 128), (False, 10, 10, 21), (True, None, None, 1024)],
)
def test_a_sliding_window_counts_its_keys(causal, left, right, keys):
    x, expected = TracedTensor((3, 1024, HEADS, WIDTH)), 2 * 3 * 1024 * HEADS * WIDTH * keys
    arguments = (x, x, x, None, None, 1024, 1024, 0.0, causal, False)
    named = {"window_size_left": left, "window_size_right": right}
    assert macs("aten._flash_attention_forward", *arguments, **named) == expected
    assert macs("aten._flash_attention_forward", *arguments, None, left, right) == expected
    assert (
        macs("flash_attn._flash_attn_forward", x, x, x, 0.0, 1.0, causal, left, right) == expected
    )
