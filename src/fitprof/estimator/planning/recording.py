"""Applies a precision, sharding and checkpointing to a trial, as they would to the real step."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fitprof.estimator.api import constants_of
from fitprof.estimator.devices.gpu import Gpu, copy_to_host
from fitprof.estimator.planning.blocks import find as find_blocks
from fitprof.estimator.planning.setting import Setting, precision_named
from fitprof.estimator.routes import EstimateJob
from fitprof.estimator.shapes import quantized
from fitprof.estimator.shapes.inputs import tensors_in
from fitprof.estimator.shapes.trial import Trial
from fitprof.estimator.tape import INPUTS, ROOT
from fitprof.private import autograd_api, fsdp_api, torch_api

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class Recipe(NamedTuple):
    """The settings that change what one device computes. Those that agree here share a tape."""

    precision: str
    checkpointing: bool
    gathered: torch.dtype | None  # the type in which a sharded model's passes see its weights
    flat: bool
    as_wrapped: bool = False
    quantize: str | None = None
    upcasts: bool = False


class PrecisionWrapper(NamedTuple):
    """Runs a step's functions in a recipe's precision."""

    name: str  # of the precision
    gathered: torch.dtype | None
    device_type: str

    def forward(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self.loss(
            partial(with_inputs_in, self.gathered, function) if self.gathered else function
        )

    def loss(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return partial(self._call, function)

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as undo:
            stored, autocast = precision_named(self.name)
            if autocast:
                undo.enter_context(torch.autocast(self.device_type, autocast))
            if stored:
                undo.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(stored)
            return function(*args, **kwargs)


class TrialModel(NamedTuple):
    """A trial's own model, unsharded, and how to start its step."""

    model: nn.Module
    units: list[nn.Module]  # that a running job has sharded
    blocks: list[nn.Module]  # that repeat
    start: Callable[[PrecisionWrapper], Callable[[Any], None]]


@dataclass
class PlannedStep:
    """A training step that can be recorded by any recipe. `model` is only read."""

    model: nn.Module
    inputs: Any
    opened: Callable[[Trial], TrialModel]
    device: torch.device = field(default_factory=lambda: torch.device("cuda", 0))
    host_copies: dict[int, tuple[Tensor, Tensor]] | None = None
    block: Any = None  # the user's name for the repeated block
    samples: int | None = None  # in the batch, where its first dimension does not count them

    def recipe(self, setting: Setting) -> Recipe:
        sharding = setting.sharding
        gathered = sharding.gathered if sharding and not setting.master_weights else None
        matters = gathered or not all(weight.requires_grad for weight in self.model.parameters())
        return Recipe(
            setting.computed_in,
            setting.checkpointing,
            gathered,
            bool(sharding and sharding.flat and matters and not self.is_quantized(setting)),
            bool(sharding and sharding.as_wrapped),
            setting.quantize,
            bool(sharding and sharding.upcasts),
        )

    @property
    def batch_size(self) -> int | None:
        sizes = (len(tensor) for tensor in tensors_in(self.inputs) if tensor.dim())
        return self.samples or next(sizes, None)

    @cached_property
    def can_be_quantized(self) -> bool:
        return bool(frozen_layers(find_blocks(self.model, self.block) or [self.model]))

    @cached_property
    def share_left_unquantized(self) -> float:
        blocks = find_blocks(self.model, self.block) or [self.model]
        frozen = {w for block in blocks for w in block.parameters() if not w.requires_grad}
        left = frozen - {w for layer in frozen_layers(blocks) for w in layer.parameters()}
        return sum(w.numel() for w in left) / max(1, sum(w.numel() for w in frozen))

    def is_quantized(self, setting: Setting) -> bool:
        return bool(setting.quantize or self.own_quantization)

    @cached_property
    def own_quantization(self) -> str | None:
        packing = next(filter(None, map(quantized.packing_of, self.model.modules())), None)
        return packing and f"{packing.bits}bit"

    def copy_constants(self) -> dict[int, tuple[Tensor, Tensor]]:
        if self.host_copies is None:
            self.host_copies = copy_to_host(constants_of(self.model, self.inputs))
        return self.host_copies

    def job(self, recipe: Recipe, gpu: Gpu | None) -> EstimateJob:
        torch_api.load_compiler()
        prepare = partial(self._prepare, recipe)
        return EstimateJob(
            prepare, self.inputs, self.device, gpu, self.copy_constants(), steps=1, records=True
        )

    def _prepare(self, recipe: Recipe, trial: Trial) -> Callable[[Any], None]:
        model, units, blocks, start = self.opened(trial)
        precision, gathered = precision_named(recipe.precision), recipe.gathered
        units = units if recipe.as_wrapped else blocks
        kinds = Counter(map(fsdp_api.class_name, blocks))
        trial.recorder.blocks = ", ".join(f"{count} × {kind}" for kind, count in kinds.items())
        kept = batch_norms(model) if gathered and recipe.flat else []
        _place(trial, precision.stored, gathered, kept)
        if recipe.quantize:
            layers = frozen_layers(blocks or [model])
            trial.sandbox.packings = dict.fromkeys(layers, quantized.PACKINGS[recipe.quantize])
        masters = list(model.parameters()) if gathered and not precision.stored else []
        trial.sandbox.add_model(model)
        adopted = (
            (trial.sandbox.adopt(w), 4 if recipe.upcasts and w.requires_grad else w.itemsize)
            for w in masters
        )
        trial.recorder.master_itemsizes = {id(w): n for w, n in adopted if w.is_floating_point()}
        trial.recorder.weight_names = {
            id(weight): torch_api.plain_name(name) for name, weight in model.named_parameters()
        }
        _move_devices(model, self.device)
        follow_units(trial, model, [*units, *(norm for norm in kept if norm not in units)])
        for norm in kept:
            wrap_forward(norm, _in_float32)
        if gathered and not recipe.flat:
            for unit in units:
                wrap_forward(unit, partial(with_inputs_in, gathered))
        if recipe.checkpointing:
            checkpoint_blocks(model, blocks)
        if recipe.flat:
            unfreeze_flat_units(trial)
        return start(PrecisionWrapper(recipe.precision, gathered, self.device.type))


def frozen_layers(blocks: list[nn.Module]) -> list[nn.Module]:
    """The linear ones, which bitsandbytes quantizes. It leaves embeddings and the head alone."""
    layers: list[Any] = [m for block in blocks for m in block.modules() if quantized.features(m)]
    return [layer for layer in layers if not layer.weight.requires_grad]


def _move_devices(model: nn.Module, device: torch.device) -> None:
    """A module that remembers its device, as a LightningModule does, is told of the new one."""
    for attributes in map(vars, model.modules()):
        attributes.update({k: device for k, v in attributes.items() if isinstance(v, torch.device)})


def batch_norms(model: nn.Module) -> list[nn.Module]:
    """FSDP makes each a unit of its own, which stays in float32."""
    return [module for module in model.modules() if isinstance(module, _BATCH_NORMS)]


def _place(
    trial: Trial, stored: torch.dtype | None, gathered: torch.dtype | None, kept: list[nn.Module]
) -> None:
    as_they_are = {id(t) for module in kept for t in (*module.parameters(), *module.buffers())}

    def dtype(real: Tensor, kind: str) -> torch.dtype:
        if not real.is_floating_point() or id(real) in as_they_are:
            return real.dtype
        return stored or (gathered if kind != INPUTS else None) or real.dtype

    trial.sandbox.placed_as = dtype


def follow_units(trial: Trial, model: nn.Module, units: list[nn.Module]) -> None:
    """A weight belongs to the innermost unit around it. One that units share is the root's."""
    numbers = {unit: number for number, unit in enumerate(units, ROOT + 1)}
    trial.recorder.units = {trial.sandbox.names[unit]: n for unit, n in numbers.items()}
    unit_of = trial.recorder.unit_of

    def assign(module: nn.Module, unit: int) -> None:
        unit = numbers.get(module, unit)
        for weight in module.parameters(recurse=False):
            unit_of[id(weight)] = unit if unit_of.get(id(weight), unit) == unit else ROOT
        for child in module.children():
            assign(child, unit)

    assign(model, ROOT)


def unfreeze_flat_units(trial: Trial) -> None:
    """FSDP computes the gradient of a whole unit, frozen weights too, if any of it trains."""
    weights, unit_of = trial.sandbox.parameters, trial.recorder.unit_of
    training = {unit_of.get(id(weight), ROOT) for weight in weights if weight.requires_grad}
    for weight in weights:
        frozen = weight.is_floating_point() and not weight.requires_grad
        if frozen and unit_of.get(id(weight), ROOT) in training:
            trial.never_updated.append(weight.requires_grad_())


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    vars(module)["forward"] = partial(wrapper, module.forward)


def with_inputs_in(
    dtype: torch.dtype, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    args, kwargs = torch_api.tree_map_only(Tensor, cast, (args, kwargs))
    return forward(*args, **kwargs)


def _in_float32(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return forward(x.float()).to(x.dtype)


def checkpoint_blocks(model: nn.Module, blocks: list[nn.Module]) -> None:
    for module in model.modules():
        # Hugging Face's cache of keys and values would grow again when a block is recomputed.
        if getattr(getattr(module, "config", None), "use_cache", False):
            module.config.use_cache = False  # type: ignore[union-attr]
    for block in blocks:
        wrap_forward(block, partial(_checkpointed, []))


def _checkpointed(
    by_the_model: list[bool], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """A block that the model checkpoints by itself is left to it, as its first call shows."""
    if not by_the_model:
        by_the_model.append(autograd_api.is_checkpointed())
    if by_the_model[0]:
        return forward(*args, **kwargs)
    return checkpoint(
        partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False
    )
