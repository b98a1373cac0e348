"""MFU, HFU and the counts of samples and tokens that they go with."""

import bitsandbytes
import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import fitprof
from tests.loops.test_hugging_face import callback
from tests.training import Tiny, fit, has_note

PEAK, ROWS, WIDTH, BLOCKS = 1e11, 64, 128, 3
LAYER = ROWS * WIDTH**2


@torch.library.custom_op("utilization::power", mutates_args=())
def power(x: torch.Tensor, times: int) -> torch.Tensor:
    for _ in range(times):
        x = torch.tanh(x @ x.T @ x)
    return x.clone()


power.register_fake(lambda x, times: torch.empty_like(x))


class Blocks(Tiny):
    def __init__(self, call=lambda block, x: block(x)):
        super().__init__()
        layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(BLOCKS))
        self.net, self.call = nn.Sequential(*layers), call

    def training_step(self, batch, index):
        for block in self.net:
            batch = self.call(block, batch)
        return batch.square().mean()


def fitted(model, **settings):
    data = torch.utils.data.DataLoader(torch.ones(24 * ROWS, WIDTH), batch_size=ROWS)
    return fit(model, data, peak_flops=PEAK, **settings).profile


def macs_of(metrics, name):
    steps_per_s = metrics["profile/throughput/samples_per_s"] / ROWS
    return metrics[f"profile/throughput/{name}"] * PEAK / steps_per_s / 2


@pytest.mark.parametrize("from_a_trace", [False, True])
def test_mfu_leaves_out_what_checkpointing_repeats_and_hfu_counts_it(from_a_trace, request):
    if from_a_trace:
        request.getfixturevalue("no_child")
    profile = fitted(Blocks(lambda block, x: checkpoint(block, x, use_reentrant=False)))
    assert has_note(profile, "shapes in a trace") == from_a_trace
    needed = (3 * BLOCKS - 1) * LAYER  # the batch needs no gradient
    assert macs_of(profile.metrics(), "mfu") == pytest.approx(needed, rel=0.01)
    assert macs_of(profile.metrics(), "hfu") == pytest.approx(needed + BLOCKS * LAYER, rel=0.01)


def test_mfu_is_withheld_when_an_operator_without_a_rule_takes_much_of_the_time():
    profile = fitted(Blocks(lambda block, x: block(x) + power(x.detach(), 100)))
    assert not any(name.endswith(("mfu", "hfu", "tflops_per_s")) for name in profile.metrics())
    assert has_note(profile, "of the passes' time is in utilization.power")


def test_a_brief_operator_without_a_rule_leaves_mfu():
    def call(block, x):
        return block(block(block(block(x)))) + power(x.detach()[:1, :1], 0)

    metrics = fitted(Blocks(call)).metrics()
    assert macs_of(metrics, "mfu") == pytest.approx((12 * BLOCKS - 1) * LAYER, rel=0.01)


@pytest.mark.parametrize("from_a_trace", [False, True])
def test_a_4_bit_layer_has_all_its_parameters_and_macs(from_a_trace, request):
    if from_a_trace:
        request.getfixturevalue("no_child")
    model = Blocks()
    model.net[1] = bitsandbytes.nn.Linear4bit(WIDTH, WIDTH, quant_type="nf4").to("cpu")
    metrics = fitted(model).metrics()
    assert metrics["profile/estimate/parameters"] == BLOCKS * (WIDTH**2 + WIDTH)
    assert metrics["profile/estimate/forward_macs"] == BLOCKS * LAYER


def trained(collator, lengths):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, vocab_size=8)
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments("out", num_train_epochs=1, **quiet)
    texts, run = [{"input_ids": [1] * length} for length in lengths], callback()
    model = transformers.LlamaForCausalLM(config)
    transformers.Trainer(model, arguments, collator, texts, callbacks=[run]).train()
    return {k.removeprefix("profile/"): v for k, v in run.profile.metrics().items()}


def test_a_padding_free_batch_counts_its_texts_also_when_it_is_short():
    lengths = [4 + n % 9 for n in range(163)]
    metrics = trained(transformers.DataCollatorWithFlattening(), lengths)
    assert (metrics["run/samples"], metrics["run/tokens"]) == (163, sum(lengths))
    assert metrics["throughput/unpadded_tokens_per_s"] == metrics["throughput/tokens_per_s"]


def test_tokens_a_second_are_also_given_without_padding():
    def padded(texts):
        ids = torch.tensor([(text["input_ids"] + [0] * 16)[:16] for text in texts])
        return {"input_ids": ids, "labels": ids, "attention_mask": ids}

    metrics = trained(padded, [4] * 160)
    real = metrics["throughput/unpadded_tokens_per_s"] / metrics["throughput/tokens_per_s"]
    assert real == pytest.approx(4 / 16)


def test_hugging_faces_trainer_has_the_estimate_before_its_first_step():
    metrics = trained(transformers.DataCollatorWithFlattening(), [8] * 160)
    weights = 7 * 16 * 16 + 3 * 16 + 2 * 8 * 16
    assert metrics["estimate/parameters"] == weights
    assert metrics["estimate/optimizer_bytes"] == pytest.approx(8 * weights, rel=0.01)
    assert metrics["estimate/peak_bytes"] > 16 * weights


def test_fitprof_estimate_counts_what_is_recomputed():
    model = Blocks().net
    step = lambda x: checkpoint(model, x, use_reentrant=False)  # noqa: E731
    assert fitprof.estimate(step, torch.ones(ROWS, WIDTH)).recomputed_macs == BLOCKS * LAYER
