"""Whose code a module is. A user's may be installed too, so it is told by what it is not."""

import linecache
import os
import sys

import torch

from fitprof.analysis.files import FRAMEWORKS
from fitprof.record.redact import redact_source

TRACKERS = ("mlflow.", "wandb.")
# Their lines own time only where no line of the user's has called them.
_HELPERS = (
    *("numpy.", "pandas.", "scipy.", "sklearn.", "PIL.", "cv2.", "matplotlib.", "einops."),
    *("torchmetrics.", "torchvision.transforms.", "torchvision.ops.", "albumentations.", *TRACKERS),
)
_LOOPS = ("lightning.pytorch.loops.", "pytorch_lightning.loops.", "transformers.trainer.")
WORKER = "torch.utils.data._utils.worker"
_TORCH = os.path.dirname(torch.__file__) + os.sep  # code that it generates may have no module
_STANDARD_LIBRARY = (os.path.dirname(os.__file__), "<")


def is_framework(module: str, file: str) -> bool:
    """Whether it is the code of torch, of a training loop or of Python itself."""
    if module.startswith("fitprof.app."):  # fitprof-train's models and data stand for a user's
        return False
    package = module.partition(".")[0]
    standard = package in sys.stdlib_module_names and file.startswith(_STANDARD_LIBRARY)
    generated = file.startswith(("<eval_with_key>", _TORCH)) or (file, module) == (
        "<string>",
        "None",
    )
    return standard or generated or package in FRAMEWORKS


def is_helper(module: str) -> bool:
    return f"{module}.".startswith(_HELPERS)


def is_loop(module: str) -> bool:
    return f"{module}.".startswith(_LOOPS) or module == WORKER


def is_users(module: str, file: str) -> bool:
    return not (is_framework(module, file) or is_helper(module) or is_loop(module))


def text(name: str) -> str:
    """A file's name may hold bytes that are no text."""
    return name.encode(errors="replace").decode()


def source(file: str, line: int) -> str | None:
    """A line's text, without its secrets."""
    return text(redact_source(linecache.getline(file, line).strip()[:1000])[:160]) or None
