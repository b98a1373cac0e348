"""The arguments of a plan, checked before any work is done."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import product
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeVar

from fitprof.estimator.devices import gpu_table
from fitprof.estimator.devices.gpu_table import Datasheet
from fitprof.estimator.planning.setting import PRECISIONS, STRATEGIES

T = TypeVar("T")
_SHORT_PRECISIONS = {"64": "64-true", "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}


class Choice(NamedTuple):
    """One combination, in the user's terms."""

    gpu: Datasheet
    devices: int
    strategy: str | None
    precision: str
    checkpointing: bool
    accumulation: int


class Request:
    """Takes the arguments of `fitprof.plan` of the same names."""

    def __init__(
        self,
        gpu: Any,
        devices: Any,
        strategy: Any,
        precision: Any,
        checkpointing: Any,
        accumulation: Any,
        samples: Any,
        price_per_hour: Any,
    ) -> None:
        gpus = _each("gpu", gpu, lambda _, name: gpu_table.named(name))
        self.choices = [
            Choice(*values)
            for values in product(
                gpus,
                _each("devices", devices, _count),
                _each("strategy", strategy, _strategy),
                _each("precision", precision, _precision),
                _each("checkpointing", checkpointing, _flag),
                _each("accumulation", accumulation, _count),
            )
        ]
        for choice in [each for each in self.choices if each.strategy is None and each.devices > 1]:
            if choice._replace(strategy="ddp") in self.choices:  # which it would repeat
                self.choices.remove(choice)
        self.samples = None if samples is None else _amount("samples", samples)
        if isinstance(price_per_hour, Mapping):
            given = {gpu_table.named(name).name: price for name, price in price_per_hour.items()}
        else:
            given = {each.name: price_per_hour for each in gpus if price_per_hour is not None}
        self.prices = {name: _amount("price_per_hour", price) for name, price in given.items()}


def _each(name: str, given: Any, check: Callable[[str, Any], T]) -> list[T]:
    several = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    values = list(given) if several and getattr(given, "ndim", 1) != 0 else [given]
    if not values:
        raise ValueError(f"{name} is an empty list")
    return list(dict.fromkeys(check(name, value) for value in values))


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number from 1 up, not {value!r}")
    return int(value)


def _amount(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a number from 0 up, not {value!r}")
    return float(value)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}; `block` names its unit")
    return value


def _strategy(name: str, value: Any) -> str | None:
    if value not in STRATEGIES:
        raise ValueError(
            f"unknown {name} {value!r}; the known ones are {', '.join(map(str, STRATEGIES))}"
        )
    return value and str(value)


def _precision(name: str, value: Any) -> str:
    full = _SHORT_PRECISIONS.get(str(value), str(value))
    if full not in PRECISIONS:
        raise ValueError(f"unknown {name} {value!r}; the known ones are {', '.join(PRECISIONS)}")
    return full
