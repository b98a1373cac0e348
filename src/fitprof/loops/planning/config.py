"""The plan for a Hugging Face model, from its config alone."""

import inspect
from functools import partial
from importlib import import_module
from typing import Any

import torch
from lightning_utilities.core.imports import package_available
from torch import Tensor, nn

from fitprof.estimator.errors import Obstacle
from fitprof.estimator.planning import blocks
from fitprof.estimator.planning.model_step import model_step
from fitprof.estimator.planning.planner import Planner
from fitprof.estimator.planning.request import Request
from fitprof.estimator.planning.result import Plan, make_plan
from fitprof.estimator.planning.setting import HUGGING_FACE, precision_named
from fitprof.estimator.routes import MODELS_ERRORS
from fitprof.estimator.shapes import quantized
from fitprof.record.redact import describe

_SEQUENCE = 2048  # or the model's longest, if that is shorter
_ADAPTERS = ", with LoRA adapters of rank {} on each linear layer of the blocks"
_USE_A_SCRIPT = "Plan a script that trains it: fitprof plan -- python train.py"


class LoraLinear(nn.Module):
    """A frozen layer beside an adapter in float32, which computes what PEFT's does."""

    def __init__(self, base_layer: nn.Module, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.lora_A, self.lora_B = nn.Linear(inputs, rank, False), nn.Linear(rank, outputs, False)

    @property
    def weight(self) -> Any:
        return self.base_layer.weight

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.base_layer(x)
        update: Tensor = self.lora_B(self.lora_A(x.to(self.lora_A.weight.dtype)))
        return (result + update * 2).to(result.dtype)


def plan_config(
    name: str,
    sequence: int | None = None,
    batch: int = 1,
    lora: int | None = None,
    optimizer: str = "adamw",
    block: Any = None,
    **options: Any,
) -> Plan:
    """`options` are those of `fitprof.plan`. Raises ValueError."""
    request = Request(**{"precision": "bf16-mixed"} | options)
    request.loop = HUGGING_FACE
    # Nobody keeps frozen weights in float32 beside 16-bit passes.
    halves = {precision_named(each.precision) for each in request.choices}
    halves_of = [each.autocast or each.stored for each in halves]
    dtype = halves_of[0] if lora and len(set(halves_of)) == 1 else None
    factory = _optimizer(optimizer)
    with torch.device("meta"):
        model = _model(name, dtype or torch.float32)
        if lora:
            _add_adapters(model, lora, block)
        inputs = _inputs(model, batch, sequence)
    model.register_forward_hook(_only_the_loss)
    step = model_step(model, ((), inputs), None, factory, block)
    try:
        made = make_plan(Planner(step, may_copy=True), request)
    except Obstacle as obstacle:
        raise ValueError(f"there is no plan: {obstacle}") from None
    adapters = _ADAPTERS.format(lora) if lora else ""
    made.notes.insert(0, f"The step is that of Hugging Face's Trainer with {optimizer}{adapters}.")
    return made


def _model(name: str, dtype: torch.dtype) -> Any:
    if not package_available("transformers"):
        raise ValueError("a plan from a config needs transformers: install fitprof[transformers]")
    transformers = import_module("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # noqa: BLE001  # the Hub's client has errors of its own
        raise ValueError(
            f"{name} is no Hugging Face model, folder or config.json that can be read: "
            f"{describe(error)}. A command follows `--`"
        ) from None
    for each in (config, config.get_text_config()):
        each.use_cache = False
    with_head = [n for n in config.architectures or () if "For" in n or "LMHead" in n]
    kind = getattr(transformers, with_head[0], None) if with_head else None
    try:
        auto = transformers.AutoModelForCausalLM
        return (kind(config) if kind else auto.from_config(config)).to(dtype).train()
    except (*MODELS_ERRORS, ImportError, KeyError) as error:
        raise ValueError(f"{name} cannot be built: {describe(error)}. {_USE_A_SCRIPT}") from None


def _add_adapters(model: nn.Module, rank: int, block: Any) -> None:
    model.requires_grad_(False)
    for parent in [module for each in blocks.find(model, block) for module in each.modules()]:
        for name, layer in list(parent.named_children()):
            if features := quantized.features(layer):
                setattr(parent, name, LoraLinear(layer, features[1], features[0], rank))
    if not any(weight.requires_grad for weight in model.parameters()):
        raise ValueError("--lora needs linear layers in repeated blocks; --block names the block")


def _inputs(model: Any, batch: int, sequence: int | None) -> dict[str, Tensor]:
    config, kind = model.config, type(model).__name__
    ids = partial(torch.zeros, dtype=torch.long)
    takes = inspect.signature(model.forward).parameters
    if kind.endswith("ForImageClassification") and isinstance(
        getattr(config, "image_size", 0), int
    ):
        side = getattr(config, "image_size", 224)
        images = torch.empty(batch, getattr(config, "num_channels", 3), side, side)
        return {"pixel_values": images, "labels": ids(batch)}
    if model.main_input_name != "input_ids" or "labels" not in takes:
        raise ValueError(f"a config does not tell what a {kind} takes. {_USE_A_SCRIPT}")
    longest = getattr(config.get_text_config(), "max_position_embeddings", None) or _SEQUENCE
    tokens = ids(batch, sequence or min(longest, _SEQUENCE))
    if kind.endswith("ForSequenceClassification"):
        config.pad_token_id = config.pad_token_id or 0
        return {"input_ids": tokens, "labels": ids(batch)}
    return {"input_ids": tokens, "labels": tokens}


def _only_the_loss(model: nn.Module, inputs: Any, output: Any) -> Any:
    """Accelerate casts the logits to float32, and the Trainer then drops them."""
    logits = output.logits.float()
    return logits.mean() if getattr(output, "loss", None) is None else output.loss


def _optimizer(name: str) -> Any:
    """By its name in `TrainingArguments`."""
    if name == "sgd":
        return torch.optim.SGD
    if name == "adamw":
        return lambda weights: torch.optim.AdamW(_trained(weights), fused=True)
    if not package_available("bitsandbytes"):
        raise ValueError(f"--optimizer {name} needs bitsandbytes, whose update is then recorded")
    kinds = {"adamw_8bit": "AdamW8bit", "paged_adamw_8bit": "PagedAdamW8bit"}
    kind = getattr(import_module("bitsandbytes.optim"), kinds.get(name, "PagedAdamW32bit"))
    return lambda weights: kind(_trained(weights))


def _trained(weights: list[Tensor]) -> list[Tensor]:
    return [weight for weight in weights if weight.requires_grad]
