"""The settings. Each one's name, type, default and help stand here and nowhere else."""

import ast
import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cache, wraps
from numbers import Integral, Real
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

P = ParamSpec("P")
C = TypeVar("C", bound=type[Any])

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
_MAY_BE_ZERO = ("skip_first", "wait", "warmup", "repeat")


class SettingsError(ValueError, TypeError):
    """A wrong setting. Also a TypeError, which is what Python raises for an unknown keyword."""


@dataclass(kw_only=True)
class Settings:
    """The keywords of every way into fitprof, checked and brought into one form."""

    enabled: bool = True
    """False switches fitprof off."""
    trace: bool = True
    """Record torch.profiler traces."""
    skip_first: int = 0
    """Steps before the first trace cycle."""
    wait: int = 5
    """Untraced steps in each cycle."""
    warmup: int = 2
    """Profiler warm-up steps in each cycle."""
    active: int = 3
    """Traced steps in each cycle."""
    repeat: int = 1
    """Number of cycles; 0 repeats up to `max_traces`."""
    by_epoch: bool = False
    """Count the cycles in epochs, not steps."""
    activities: list[str] | str | None = None
    """Any of "cpu", "cuda", "xpu". Default: the CPU and the run's accelerator."""
    record_shapes: bool = True
    """Record operators' input shapes."""
    profile_memory: bool = True
    """Record allocations. A CPU's peak memory needs this, and a GPU's memory by line."""
    with_stack: bool = False
    """Record Python stacks."""
    with_flops: bool = False
    """Have torch estimate operators' FLOPs."""
    on_trace_ready: Callable[[Any], Any] | None = None
    """Called with each finished torch profile. Its errors become warnings."""
    table_sort_by: str | None = None
    """torch's sort key for the operator table. Default: self time."""
    table_rows: int = 25
    """Rows in the operator table."""
    print_table: bool = False
    """Also print each trace's operator table."""
    trace_ranks: int | Sequence[int] | str = (0,)
    """The ranks that trace, or "all"."""
    trace_on_slowdown: float | None = None
    """Also trace, up to three times, when steps become this many times slower."""
    max_trace_steps: int = 100
    """Maximum steps in a trace."""
    max_traces: int = 10
    """Maximum scheduled traces with `repeat=0`, and maximum traces for `fitprof capture`."""
    max_trace_events: int = 100_000
    """Approximate maximum events in a trace. Each briefly takes 4 KB."""
    estimate: bool = True
    """Estimate FLOPs and memory before the first step."""
    estimate_timeout_s: float = 30.0
    """Time limit for the estimate."""
    modules: bool = True
    """Time each module for a few steps."""
    lines: bool = True
    """Sample Python stacks to find slow lines."""
    transforms: bool | Callable[[Any], bool] = False
    """Time the training set's transforms: all, or those that a function accepts."""
    spans: Mapping[str, Sequence[str]] | None = None
    """Time from one Lightning hook to another: `{name: (start, end)}`."""
    benchmark: bool = False
    """Time the model and data loader separately before training. This calls your code."""
    count_samples: Callable[[Any], int] | None = None
    """A function from a batch to its number of samples."""
    peak_flops: float | None = None
    """The device's peak FLOP/s, for MFU."""
    output_dir: str | os.PathLike[str] | None = None
    """Parent of the run folders. Default: Hydra's output folder, or `fitprof_logs`."""
    save_every_s: float = 30.0
    """Interval between saves during a run; shorter at first."""
    hang_after_s: float | None = None
    """Write all stacks to `hang.txt` after this long without progress. Default: automatic."""
    mlflow: bool = True
    """Log to MLflow."""
    tracking_uri: str | None = None
    """MLflow's tracking URI, if fitprof starts the run."""
    experiment: str | None = None
    """MLflow's experiment, if fitprof starts the run."""
    loggers: bool = False
    """Also log to Lightning's other loggers. One that raises is dropped, with a warning."""
    store_config: bool = True
    """Store Hydra's config and overrides, and the model's hyperparameters."""
    secret_keys: list[str] | str | None = None
    """More keys whose values are redacted."""
    verbose: bool = True
    """Print the estimate and the summary."""
    strict: bool = False
    """Raise fitprof's own errors instead of warning."""

    def __post_init__(self) -> None:
        for spec in fields(Settings):
            name, value = spec.name, getattr(self, spec.name)
            if spec.default is None:
                setattr(self, name, unless_none(value))
            if spec.type is bool and not isinstance(value, bool):
                _refuse(name, value, "true or false")
            if spec.type is int:
                setattr(self, name, whole_number(name, value, int(name not in _MAY_BE_ZERO)))
        self.estimate_timeout_s = _number("estimate_timeout_s", self.estimate_timeout_s, above=0)
        self.save_every_s = _number("save_every_s", self.save_every_s, above=0)
        if self.hang_after_s is not None:
            self.hang_after_s = _number("hang_after_s", self.hang_after_s, above=0)
        if self.peak_flops is not None:
            self.peak_flops = _number("peak_flops", self.peak_flops, above=0)
        if self.trace_on_slowdown is not None:
            self.trace_on_slowdown = _number("trace_on_slowdown", self.trace_on_slowdown, above=1)
        if self.on_trace_ready is not None and not callable(self.on_trace_ready):
            _refuse("on_trace_ready", self.on_trace_ready, "a function that takes a torch profile")
        if self.count_samples is not None and not callable(self.count_samples):
            _refuse("count_samples", self.count_samples, "a function that takes a batch")
        if self.secret_keys is not None:
            keys = _as_list(self.secret_keys)
            if not all(key and isinstance(key, str) for key in keys):
                _refuse("secret_keys", self.secret_keys, "a list of names")
            self.secret_keys = keys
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

    def traces_rank(self, rank: int) -> bool:
        return not isinstance(self.trace_ranks, list) or rank in self.trace_ranks

    def as_text(self) -> dict[str, str]:
        """Each setting as it is stored and logged. Functions go by name, which is stable."""
        values = {spec.name: getattr(self, spec.name) for spec in fields(self)}
        return {
            name: getattr(value, "__name__", type(value).__name__)
            if callable(value)
            else str(value)
            for name, value in values.items()
        }


def unless_none(value: Any) -> Any:
    """YAML and Hydra take Python's spelling of None for a word."""
    return None if isinstance(value, str) and value in ("None", "null") else value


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


@cache
def help_texts() -> dict[str, str]:
    """Each setting's help, which editors read from the source too. None without the source."""
    with suppress(OSError):
        body: Any = ast.parse(inspect.getsource(Settings)).body[0]
        pairs = zip(body.body[1::2], body.body[2::2])
        return {a.target.id: b.value.value for a, b in pairs if hasattr(a, "target")}
    return {}


def typed_as(_: Callable[P, Any]) -> Callable[[Any], Callable[Concatenate[Any, P], None]]:
    """Has editors and type checkers take a method's parameters for those of another callable."""
    return lambda method: method


def takes_settings(kind: C) -> C:
    """Lists the settings in a class's signature and docstring, for `help` and LightningCLI."""
    plain = kind.__init__
    init: Any = wraps(plain)(lambda self, *args, **settings: plain(self, *args, **settings))
    own = list(inspect.signature(plain).parameters.values())[:-1]
    init.__signature__ = inspect.Signature([*own, *inspect.signature(Settings).parameters.values()])
    rows = "".join(f"\n    {name}: {text}" for name, text in help_texts().items())
    kind.__init__, kind.__doc__ = init, f"{inspect.getdoc(kind)}\n\nArgs:{rows}"
    return kind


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
