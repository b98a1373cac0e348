"""Gives each sample to a line of the user's, and says what that line was doing."""

import os
import re
import sys
from typing import NamedTuple

from fitprof.collect.lines.sampler import Sample, Site
from fitprof.record.parts import DEBUG, GARBAGE, LOGS, OPERATORS, PYTHON, SYNC

# A user's code may be installed like any library, so it is told by what it is not.
_FRAMEWORKS = {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"}
_FRAMEWORKS |= {"accelerate", "fitprof", "typing_extensions", "tqdm", "rich", "hydra", "triton"}
_FRAMEWORKS |= {"deepspeed"}
_TRACKERS = ("mlflow.", "wandb.")
# Their lines own time only where no line of the user's has called them.
_HELPERS = (
    *("numpy.", "pandas.", "scipy.", "sklearn.", "PIL.", "cv2.", "matplotlib.", "einops."),
    *("torchmetrics.", "torchvision.transforms.", "albumentations.", *_TRACKERS),
)
_LOOPS = ("lightning.pytorch.loops.", "pytorch_lightning.loops.", "transformers.trainer.")
_WORKER = "torch.utils.data._utils.worker"
_NO_OPERATORS = ("torch.serialization", "torch.utils.data", "torch._tensor_str", "torch.utils.tens")
_METRICS = ("torchmetrics.metric", "torchmetrics.collections")  # a function of it may be a loss
_READS = ("item", "tolist", "cpu", "numpy", "synchronize")
_STANDARD_LIBRARY = (os.path.dirname(os.__file__), "<")


class Booked(NamedTuple):
    """A sample's stack from inside the loop, and which of its frames owns the time."""

    stack: tuple[Site, ...]
    owner: int | None
    activity: str
    called: str | None


def is_framework(module: str, file: str) -> bool:
    """Whether it is the code of torch, of a training loop or of Python itself."""
    package = module.partition(".")[0]
    standard = package in sys.stdlib_module_names and file.startswith(_STANDARD_LIBRARY)
    generated = file.startswith("<eval_with_key>") or (file, module) == ("<string>", "None")
    return standard or generated or package in _FRAMEWORKS


def is_helper(module: str) -> bool:
    return f"{module}.".startswith(_HELPERS)


def book(sample: Sample) -> Booked | None:
    """None for time that is fitprof's own, or that a worker spends waiting for work."""
    stack, innermost = sample.stack, sample.stack[-1]
    in_loop = [f"{site.module}.".startswith(_LOOPS) or site.module == _WORKER for site in stack]
    first = max((index for index, found in enumerate(in_loop) if found), default=0)
    idle = stack[first].module == _WORKER and not any(s.function == "fetch" for s in stack[first:])
    if idle or (innermost.module.startswith("fitprof.") and not is_app(innermost)):
        return None
    stack = tuple(s for s in stack[first:] if not s.module.startswith("fitprof.") or is_app(s))
    # What a tracker calls, such as its database's driver, is no code of the user's.
    last = next(
        (i for i, site in enumerate(stack) if site.module.startswith(_TRACKERS)), len(stack)
    )
    stack = stack[: last + 1]
    outside = [i for i, s in enumerate(stack) if is_app(s) or not is_framework(s.module, s.file)]
    outside = [index for index in outside if index or not in_loop[first]]
    users = [index for index in outside if not is_helper(stack[index].module)]
    if not outside:
        return Booked(stack, None, OPERATORS, None)
    owner = users[-1] if users else outside[0]
    below = stack[owner + 1 :]
    return Booked(stack, owner, _activity(sample, below), _called(sample, below))


def is_app(site: Site) -> bool:
    """fitprof-train's models and data stand for a user's."""
    return site.module.startswith("fitprof.app.")


def _called(sample: Sample, below: tuple[Site, ...]) -> str | None:
    """The first function that says something: a wrapper's name does not."""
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
