"""The arguments of a plan, checked before any work is done."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from fitprof.estimator.devices import gpu_table
from fitprof.estimator.devices.gpu_table import Datasheet
from fitprof.estimator.planning.setting import (
    LIGHTNING,
    PRECISIONS,
    STRATEGIES,
    Sharding,
    usual_sharding,
)
from fitprof.estimator.shapes.quantized import PACKINGS

T = TypeVar("T")
AUTO = "auto"
_SHORT_PRECISIONS = {"64": "64-true", "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_SHORT_PRECISIONS |= {"fp16": "16-mixed", "fp32": "32-true"}
_OFFLOADS = ("optimizer", "all")
# Lightning's, DeepSpeed's and FSDP's names, each with its strategy and what it offloads.
_OTHER_NAMES: dict[str, tuple[str | None, str | None]] = {
    "auto|none": (None, None),
    r"ddp(_spawn|_fork|_notebook)?(_find_unused_parameters_(true|false))?": ("ddp", None),
    "no_shard|deepspeed_stage_0": ("ddp", None),
    r"(deepspeed_)?(zero_?|stage_?|zero_stage_)1": ("zero1", None),
    r"deepspeed|shard_grad_op|(deepspeed_)?(zero_?|stage_?|zero_stage_)2": ("zero2", None),
    r"(deepspeed_)?(zero_?|stage_?|zero_stage_)3": ("zero3", None),
    "deepspeed_stage_1_offload": ("zero1", "optimizer"),
    "deepspeed_stage_2_offload": ("zero2", "optimizer"),
    "deepspeed_stage_3_offload": ("zero3", "all"),
    "full_shard": ("fsdp", None),
    "fsdp_cpu_offload": ("fsdp", "all"),
    "hybrid_shard": ("hsdp", None),
    "model_parallel": ("fsdp2", None),
}


class NoSuchJob(ValueError):
    """Each argument is valid, and no combination of them is."""


class Choice(NamedTuple):
    """One combination, in the user's terms."""

    gpu: Datasheet
    devices: int
    strategy: str | None
    precision: str
    checkpointing: bool
    accumulation: int
    tensor_parallel: int
    pipeline_parallel: int
    master_weights: bool
    quantize: str | None
    offload: str | None
    by_deepspeed: bool = False
    own_sharding: Sharding | None = None  # a script's, where it is not the usual one

    @property
    def data_parallel(self) -> int:
        return self.devices // self.tensor_parallel // self.pipeline_parallel


class Request:
    """Takes the arguments of `fitprof.plan` of the same names."""

    def __init__(
        self,
        gpu: Any,
        devices: Any = 1,
        strategy: Any = None,
        precision: Any = "32-true",
        checkpointing: Any = False,
        accumulation: Any = 1,
        samples: Any = None,
        price_per_hour: Any = None,
        tensor_parallel: Any = 1,
        pipeline_parallel: Any = 1,
        master_weights: Any = False,
        quantize: Any = None,
        offload: Any = None,
        global_batch: Any = None,
        tokens: Any = None,
    ) -> None:
        self.loop = LIGHTNING
        self.refusals: list[str] = []  # why some combinations have no row
        gpus = _each("gpu", gpu, lambda _, name: gpu_table.named(name))
        combinations: Iterable[Any] = product(
            gpus,
            _each("devices", devices, _count),
            _each("strategy", strategy, _strategy),
            _each("precision", precision, _precision),
            _each("checkpointing", checkpointing, _flag),
            accumulations := _each("accumulation", accumulation, _count),
            _each("tensor_parallel", tensor_parallel, _ranks),
            _each("pipeline_parallel", pipeline_parallel, _ranks),
            _each("master_weights", master_weights, _flag),
            _each("quantize", quantize, _one_of(tuple(PACKINGS))),
            _each("offload", offload, _one_of(_OFFLOADS)),
        )
        choices = dict.fromkeys(each for values in combinations for each in self._choices(*values))
        # Without a strategy, several devices get DDP, which may have been asked for too.
        self.choices = [
            each
            for each in choices
            if each.strategy
            or each.data_parallel == 1
            or each._replace(strategy="ddp") not in choices
        ]
        if not self.choices:
            raise NoSuchJob(f"there is no such job: {self.refusals[0]}")
        self.global_batch = None if global_batch is None else _count("global_batch", global_batch)
        if self.global_batch and accumulations != [1]:
            raise ValueError("give global_batch or accumulation, not both: each sets the other")
        self.samples = None if samples is None else _amount("samples", samples)
        self.tokens = None if tokens is None else _amount("tokens", tokens)
        if self.samples is not None and self.tokens is not None:
            raise ValueError("give samples or tokens, not both: each is the length of the job")
        if isinstance(price_per_hour, Mapping):
            given = {gpu_table.named(name).name: price for name, price in price_per_hour.items()}
        else:
            given = {each.name: price_per_hour for each in gpus if price_per_hour is not None}
        self.prices = {name: _amount("price_per_hour", price) for name, price in given.items()}

    def shard_as(self, own: Mapping[str, Any]) -> None:
        """With these fields of `Sharding`."""
        for place, choice in enumerate(self.choices):
            if sharding := usual_sharding(choice.strategy, choice.precision, self.loop):
                self.choices[place] = choice._replace(own_sharding=sharding._replace(**own))

    def place_on_nodes_of(self, gpus: int) -> None:
        self.choices = [c._replace(gpu=replace(c.gpu, gpus_per_node=gpus)) for c in self.choices]

    def _choices(self, gpu: Datasheet, devices: int, named: Any, *rest: Any) -> Iterator[Choice]:
        *plain, tensor, pipeline, master_weights, quantize, offload = rest
        strategy, offloads, by_deepspeed = named
        offload = offload or offloads
        # In 16 bits, DeepSpeed keeps weights so, and a copy of them with the optimizer.
        master_weights = master_weights or (by_deepspeed and "16" in plain[0])
        strategy = strategy or ("fsdp" if offload == "all" else None)
        divisors = [n for n in range(1, devices + 1) if devices % n == 0]
        # Across nodes, a network is too slow for the collectives of every matmul.
        tensors = [n for n in divisors if n <= gpu.gpus_per_node] if tensor == AUTO else [tensor]
        for layout in product(tensors, divisors if pipeline == AUTO else [pipeline]):
            values: Any = (*plain, *layout, master_weights, quantize, offload, by_deepspeed)
            choice = Choice(gpu, devices, strategy, *values)
            given = math.prod(n for n in (tensor, pipeline) if n != AUTO)
            if devices % given == 0 and devices % math.prod(layout):
                continue  # which "auto" has made up
            if refusal := _refusal(choice):
                self.refusals.append(refusal)
            else:
                yield choice


def _refusal(choice: Choice) -> str | None:
    tensor, pipeline = choice.tensor_parallel, choice.pipeline_parallel
    if choice.devices % (tensor * pipeline):
        return (
            f"devices={choice.devices} is no multiple of tensor_parallel={tensor} × "
            f"pipeline_parallel={pipeline}, and it counts all GPUs"
        )
    if choice.master_weights and "16" not in choice.precision:
        return (
            f'master_weights needs a 16-bit precision such as "bf16-mixed", not {choice.precision}'
        )
    if choice.offload == "all" and choice.strategy in ("ddp", "zero1"):
        return (
            f'offload="all" needs a strategy that shards weights, which {choice.strategy} does not'
        )
    on_node = max(1, choice.gpu.gpus_per_node // tensor)
    if (
        choice.strategy == "hsdp"
        and choice.data_parallel > on_node
        and choice.data_parallel % on_node
    ):
        return (
            f"hsdp needs whole nodes, and a node has {choice.gpu.gpus_per_node} × {choice.gpu.name}"
        )
    return None


def _each(name: str, given: Any, check: Callable[[str, Any], T]) -> list[T]:
    several = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    values = list(given) if several and getattr(given, "ndim", 1) != 0 else [given]
    if not values:
        raise ValueError(f"{name} is an empty list")
    return list(dict.fromkeys(check(name, value) for value in values))


def _count(name: str, value: Any, or_else: str = "") -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number from 1 up{or_else}, not {value!r}")
    return int(value)


def _ranks(name: str, value: Any) -> int | str:
    return AUTO if isinstance(value, str) and value == AUTO else _count(name, value, ', or "auto"')


def _amount(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a number from 0 up, not {value!r}")
    return float(value)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        unit = "; `block` names its unit" * (name == "checkpointing")
        raise ValueError(f"{name} must be True or False, not {value!r}{unit}")
    return value


def _one_of(known: tuple[str, ...]) -> Callable[[str, Any], str | None]:
    def check(name: str, value: Any) -> str | None:
        if value is not None and value not in known:
            raise ValueError(f"{name} must be None, {' or '.join(map(repr, known))}, not {value!r}")
        return value and str(value)

    return check


def _strategy(name: str, value: Any) -> tuple[str | None, str | None, bool]:
    """With what it offloads, and whether it is DeepSpeed's."""
    if value in STRATEGIES:
        return value and str(value), None, False
    spelled = value.lower().replace("-", "_") if isinstance(value, str) else ""
    if spelled in STRATEGIES:
        return spelled, None, False
    for pattern, (strategy, offload) in _OTHER_NAMES.items():
        if re.fullmatch(pattern, spelled):
            return strategy, offload, spelled.startswith("deepspeed")
    raise ValueError(
        f"unknown {name} {value!r}; the known ones are {', '.join(map(str, STRATEGIES))}, and "
        "Lightning's names for them, such as deepspeed_stage_3"
    )


def _precision(name: str, value: Any) -> str:
    full = _SHORT_PRECISIONS.get(str(value), str(value))
    if full not in PRECISIONS:
        raise ValueError(f"unknown {name} {value!r}; the known ones are {', '.join(PRECISIONS)}")
    return full
