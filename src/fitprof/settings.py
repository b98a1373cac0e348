"""The callback's arguments and Hydra's schema, as one validated dataclass."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, NoReturn, ParamSpec

P = ParamSpec("P")

ACTIVITIES = ("cpu", "cuda", "xpu")
# torch's sort keys, and the column of our operator table that each one means.
SORT_COLUMNS = {
    "self_cpu_time_total": "self_us",
    "cpu_time_total": "total_us",
    "self_device_time_total": "self_device_us",
    "device_time_total": "device_us",
    "self_cuda_time_total": "self_device_us",
    "cuda_time_total": "device_us",
    "cpu_time": "mean_us",
    "self_cpu_memory_usage": "self_cpu_bytes",
    "cpu_memory_usage": "cpu_bytes",
    "self_device_memory_usage": "self_device_bytes",
    "device_memory_usage": "device_bytes",
    "self_cuda_memory_usage": "self_device_bytes",
    "cuda_memory_usage": "device_bytes",
    "count": "count",
}
_LEAST_COUNTS = {
    "skip_first": 0,
    "wait": 0,
    "warmup": 0,
    "active": 1,
    "repeat": 0,
    "table_rows": 1,
    "max_trace_steps": 1,
    "max_traces": 1,
    "max_trace_events": 1,
}


class SettingsError(ValueError, TypeError):
    """A wrong setting. Also a TypeError, which is what Python raises for an unknown keyword."""


@dataclass
class Settings:
    """Documented in docs/settings.md. `Any` marks unions, which OmegaConf cannot express."""

    enabled: bool = True
    trace: bool = True
    skip_first: int = 0
    wait: int = 5
    warmup: int = 2
    active: int = 3
    repeat: int = 1
    by_epoch: bool = False
    activities: Any = None
    record_shapes: bool = True
    profile_memory: bool = True
    with_stack: bool = False
    with_flops: bool = False
    on_trace_ready: Any = None
    table_sort_by: str | None = None
    table_rows: int = 25
    print_table: bool = False
    trace_ranks: Any = field(default_factory=lambda: [0])
    trace_on_slowdown: float | None = None
    max_trace_steps: int = 100
    max_traces: int = 10
    max_trace_events: int = 100_000
    estimate: bool = True
    estimate_timeout_s: float = 30.0
    modules: bool = True
    transforms: Any = False
    spans: Any = None
    benchmark: bool = False
    peak_flops: float | None = None
    output_dir: str | None = None
    save_every_s: float = 30.0
    mlflow: bool = True
    tracking_uri: str | None = None
    experiment: str | None = None
    verbose: bool = True
    strict: bool = False

    def __post_init__(self) -> None:
        for spec in fields(self):
            if spec.type is bool and not isinstance(getattr(self, spec.name), bool):
                _refuse(spec.name, getattr(self, spec.name), "true or false")
        for name, least in _LEAST_COUNTS.items():
            setattr(self, name, whole_number(name, getattr(self, name), least))
        self.estimate_timeout_s = _number("estimate_timeout_s", self.estimate_timeout_s, above=0)
        self.save_every_s = _number("save_every_s", self.save_every_s, above=0)
        if self.peak_flops is not None:
            self.peak_flops = _number("peak_flops", self.peak_flops, above=0)
        if self.trace_on_slowdown is not None:
            self.trace_on_slowdown = _number("trace_on_slowdown", self.trace_on_slowdown, above=1)
        if self.on_trace_ready is not None and not callable(self.on_trace_ready):
            _refuse("on_trace_ready", self.on_trace_ready, "a function that takes a torch profile")
        if not (isinstance(self.transforms, bool) or callable(self.transforms)):
            _refuse("transforms", self.transforms, "true, false, or a function of a transform")
        if self.table_sort_by is not None:
            self.table_sort_by = _choice("table_sort_by", self.table_sort_by, SORT_COLUMNS)
        self.activities = _activities(self.activities)
        self.trace_ranks = _ranks(self.trace_ranks)
        self.spans = _spans(self.spans)
        self.experiment = _text("experiment", self.experiment)
        self.tracking_uri = _text("tracking_uri", self.tracking_uri)
        self.output_dir = _text("output_dir", self.output_dir)
        if self.output_dir is not None:
            if "://" in self.output_dir:
                raise SettingsError("fitprof setting output_dir must be a local folder, not a URL")
            self.output_dir = os.path.expanduser(self.output_dir)

    def as_text(self) -> dict[str, str]:
        """Each setting as it is stored and logged. Functions go by name, which is stable."""
        values = {spec.name: getattr(self, spec.name) for spec in fields(self)}
        return {
            name: getattr(value, "__name__", type(value).__name__)
            if callable(value)
            else str(value)
            for name, value in values.items()
        }


def check_names(names: Iterable[str]) -> None:
    known = [spec.name for spec in fields(Settings)]
    for name in names:
        if name not in known:
            import difflib

            close = difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise SettingsError(
                f"fitprof has no setting {name!r}.{hint} The settings are: {', '.join(known)}"
            )


def names_checked(init: Callable[P, None]) -> Callable[P, None]:
    """Python's own error for an unknown keyword does not say what is allowed."""

    @functools.wraps(init)
    def checked(*args: P.args, **kwargs: P.kwargs) -> None:
        check_names(kwargs)
        init(*args, **kwargs)

    return checked


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        _refuse(name, value, f"a whole number, at least {least}")
    return int(value)


def _refuse(name: str, value: object, allowed: str) -> NoReturn:
    raise SettingsError(f"fitprof setting {name}={value!r} is not allowed: it must be {allowed}")


def _number(name: str, value: Any, above: float) -> float:
    # YAML 1.1 reads 312e12 as text.
    readable = isinstance(value, Real | str) and not isinstance(value, bool)
    try:
        number = float(value) if readable else math.nan
    except ValueError:
        number = math.nan
    if not above < number < math.inf:
        _refuse(name, value, f"a number above {above}")
    return number


def _text(name: str, value: object) -> str | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, str | os.PathLike | int) or value == "":
        _refuse(name, value, "text that is not empty")
    return str(value)


def _choice(name: str, value: object, choices: Iterable[str]) -> str:
    text = str(getattr(value, "name", value)).strip().lower()  # an enum goes by its name
    if text not in choices:
        _refuse(name, value, f"one of {', '.join(choices)}")
    return text


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return list(value) if isinstance(value, Iterable) else [value]


def _activities(value: object) -> list[str] | None:
    if value is None:
        return None
    names = [_choice("activities", item, ACTIVITIES) for item in _as_list(value)]
    if not names:
        _refuse("activities", value, f"one or more of {', '.join(ACTIVITIES)}")
    return list(dict.fromkeys(names))


def _ranks(value: object) -> list[int] | str:
    items = _as_list(value)
    if [str(item).lower() for item in items] == ["all"]:
        return "all"
    if not all(str(item).isdecimal() for item in items):
        _refuse("trace_ranks", value, "ranks, counted from 0, or 'all'")
    return sorted({int(item) for item in items})


def _spans(value: object) -> dict[str, list[str]] | None:
    if value is None:
        return None
    allowed = "a mapping from a name to two hook names, where the span starts and ends"
    if not isinstance(value, Mapping):
        _refuse("spans", value, allowed)
    spans = {str(name): [str(hook) for hook in _as_list(ends)] for name, ends in value.items()}
    if any(len(ends) != 2 for ends in spans.values()):
        _refuse("spans", value, allowed)
    return spans
