"""Plans for models as their libraries make them, with their defaults."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import fitprof
from fitprof.estimator.planning import blocks

SMALL = {"vocab_size": 1000, "hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2}
EXPERTS = {"intermediate_size": 256, "num_key_value_heads": 2, "num_local_experts": 4}


def language_model(config):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
        ids = torch.zeros(2, 64, dtype=torch.long)
    return model, {"input_ids": ids, "labels": ids}


@pytest.mark.parametrize(
    ("config", "precisions"),
    [
        (transformers.OPTConfig(**SMALL), ["32-true", "bf16-mixed"]),
        (transformers.MixtralConfig(**SMALL, **EXPERTS), ["bf16-mixed"]),
    ],
    ids=["opt", "mixtral"],
)
def test_a_language_model_is_planned_in_each_precision_with_checkpointing(config, precisions):
    model, inputs = language_model(config)
    settings = {"precision": precisions, "checkpointing": True}
    if config.model_type == "mixtral" and transformers.__version__[0] == "4":
        with pytest.raises(ValueError, match="nonzero cannot run on shapes"):  # it routes by values
            fitprof.plan(model, kwargs=inputs, **settings)
        return
    plan = fitprof.plan(model, kwargs=inputs, optimizer=torch.optim.AdamW, **settings)
    weights = sum(weight.numel() for weight in model.parameters())
    assert len(plan.options) == len(precisions)
    assert all(o.peak_bytes > 16 * weights and o.step_ms > 0 for o in plan.options)


def test_a_large_vocabulary_does_not_hide_an_encoders_blocks():
    with torch.device("meta"):
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(num_layers=2))
    assert [type(each).__name__ for each in blocks.find(model)] == ["T5Block"] * 4


def test_a_recurrent_layers_weights_are_cast_once_and_its_time_is_called_unchecked():
    with torch.device("meta"):
        model, x = nn.LSTM(1024, 1024, batch_first=True), torch.ones(2, 64, 1024)
    plan = fitprof.plan(model, x, loss=lambda out: out[0].sum(), precision="bf16-mixed")
    cast_bytes = 2 * 8 * 1024 * 1024
    assert plan.options[0].peak_parts["activations"] < 4 * cast_bytes  # and not 64 times
    assert "recurrent layers" in " ".join(plan.notes)


def test_the_search_for_a_batch_ends_when_the_step_loops_over_the_first_dimension():
    plan = fitprof.plan(nn.LSTM(8, 8), torch.ones(8, 2, 8), loss=lambda out: out[0].sum())
    assert plan.options[0].max_batch_size is None and "batch_first" in " ".join(plan.notes)


def test_any_collection_lists_values_and_no_row_is_repeated():
    model, x = nn.Linear(8, 8), torch.ones(2, 8)
    plan = fitprof.plan(model, x, devices=np.array([1, 2]), strategy={None, "ddp"})
    rows = {(option.devices, option.strategy) for option in plan.options}
    assert len(plan.options) == 3 and rows == {(1, None), (1, "ddp"), (2, "ddp")}
