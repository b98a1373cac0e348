"""Gives each sample to a line of the user's, and says what that line was doing."""

import re
from typing import NamedTuple

from fitprof.collect.lines.ownership import TRACKERS, WORKER, is_framework, is_helper, is_loop
from fitprof.collect.lines.sampler import Sample, Site
from fitprof.record.parts import COMMUNICATES, DEBUG, GARBAGE, LOGS, OPERATORS, PYTHON, SYNC

_NO_OPERATORS = ("torch.serialization", "torch.utils.data", "torch._tensor_str", "torch.utils.tens")
_METRICS = ("torchmetrics.metric", "torchmetrics.collections")  # a function of it may be a loss
_READS = ("item", "tolist", "cpu", "numpy", "synchronize")
_COLLECTIVES = "torch.distributed.distributed_c10d"
_DDP = "torch.nn.parallel.distributed"
# These only pass a sample on, so their names would not tell a user which of their objects it is.
_CONTAINER = re.compile(
    r"_.*|Compose|Sequential|Module|OneOf|SomeOf|Random(Apply|Choice|Order)|Subset"
    r"|(Basic|Dual|ImageOnly|Map)?Transform|.*(Dataset|Folder|Loader|Fetcher)"
)
_RANDOM_CLASS = re.compile(r"Rand|Jitter|Aug|Noise|Mix[Uu]p|CutMix|Elastic|Masking")


class Booked(NamedTuple):
    """A sample's stack from inside the loop, and which of its frames owns the time."""

    stack: tuple[Site, ...]
    owner: int | None
    activity: str
    called: str | None
    through: str | None = None  # in a loader, the class of the transform that runs
    repeatable: bool = False  # it works on a sample, and has drawn no random numbers


def book(sample: Sample) -> Booked | None:
    """None for time that is fitprof's own, or that a worker spends waiting for work."""
    stack, innermost = sample.stack, sample.stack[-1]
    in_loop = [is_loop(site.module) for site in stack]
    first = max((index for index, found in enumerate(in_loop) if found), default=0)
    idle = stack[first].module == WORKER and not any(s.function == "fetch" for s in stack[first:])
    if idle or (innermost.module.startswith("fitprof.") and not is_app(innermost)):
        return None
    stack = tuple(s for s in stack[first:] if not s.module.startswith("fitprof.") or is_app(s))
    # What a tracker calls, such as its database's driver, is no code of the user's.
    last = next((i for i, site in enumerate(stack) if site.module.startswith(TRACKERS)), len(stack))
    stack = stack[: last + 1]
    outside = [i for i, s in enumerate(stack) if not is_framework(s.module, s.file)]
    outside = [index for index in outside if index or not in_loop[first]]
    users = [index for index in outside if not is_helper(stack[index].module)]
    if not outside:
        return Booked(stack, None, OPERATORS, None)
    owner = users[-1] if users else outside[0]
    below = stack[owner + 1 :]
    activity, called = _activity(sample, below), _called(sample, below)
    return Booked(stack, owner, activity, called, *_in_data_set(sample.stack))


def _in_data_set(stack: tuple[Site, ...]) -> tuple[str | None, bool]:
    fetches = [index for index, site in enumerate(stack) if site.function == "fetch"]
    inside = stack[fetches[0] + 1 :] if fetches else ()
    calls = [i for i, site in enumerate(inside) if site.function in ("__call__", "forward")]
    owners = (
        (s.owner for s in inside[calls[0] :] if not is_framework(s.module, s.file)) if calls else ()
    )
    through = next((name for name in owners if name and not _CONTAINER.fullmatch(name)), None)
    gets = any(site.function.startswith("__getitem") for site in inside)
    return through if gets else None, gets and not any(
        s.random or _RANDOM_CLASS.search(s.owner) for s in inside
    )


def is_app(site: Site) -> bool:
    """fitprof-train's models and data stand for a user's."""
    return site.module.startswith("fitprof.app.")


def _called(sample: Sample, below: tuple[Site, ...]) -> str | None:
    """The first function that says something: a wrapper's name does not."""
    if below and below[-1].module == _DDP:
        return f"{_DDP}.{below[-1].function}"
    telling = (site for site in below if not site.function.startswith(("_", "<", "wrap", "decor")))
    if site := next(telling, below[0] if below else None):
        is_log = site.function in ("log", "log_dict") and "lightning" in site.module
        return f"{'self' if is_log else site.module}.{site.function}"
    return sample.callee.name or None if sample.callee else None


def _activity(sample: Sample, below: tuple[Site, ...]) -> str:
    modules, native = [site.module for site in below], sample.callee
    if "torch.fx.traceback" in modules or ("traceback" in modules and "logging" not in modules):
        return DEBUG
    if any(m in _METRICS or ".logger_connector." in m for m in modules) or any(
        site.function in ("log", "log_dict") and "lightning" in site.module for site in below
    ):
        return LOGS
    if _COLLECTIVES in modules and _DDP not in modules:
        return COMMUNICATES
    name = below[-1].function if below else re.split("[. ]", native.name)[-1] if native else ""
    if native is not None and native.name == "gc.collect":
        return GARBAGE
    if name in _READS and (native is None or native.of_torch):
        return SYNC
    if below:
        in_torch = any(
            m == "torch" or m.startswith(("torch.", "einops.", "torchmetrics.", "triton."))
            for m in modules
        )
        return OPERATORS if in_torch and not modules[0].startswith(_NO_OPERATORS) else PYTHON
    return OPERATORS if native is not None and native.of_torch else PYTHON
