"""Whose code a file is, by its path alone, which is all that a trace or a snapshot has."""

import re
import sys

FRAMEWORKS = {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"}
FRAMEWORKS |= {"accelerate", "fitprof", "typing_extensions", "tqdm", "rich", "hydra", "triton"}
FRAMEWORKS |= {"deepspeed"}
_INSTALLED = re.compile(r".*(?:site|dist)-packages/")
_PYTHONS_OWN = re.compile(r"(^|/)(lib(64)?/python\d[\w.]*|Lib)/")
_GENERATED = re.compile(r"^<(?!ipython|stdin)|torchinductor_")
_TORCH_CHECKOUT = re.compile(r"/pytorch[^/]*/torch/")  # of a build from source
_OWN = re.compile(r".*/src/(?=fitprof/(?!app/))")  # an editable install


def package(file: str) -> str | None:
    """The installed package that it belongs to."""
    path = file.replace("\\", "/")
    found = _INSTALLED.match(path) or _OWN.match(path)
    return _top(path[found.end() :]) if found else None


def is_framework(file: str) -> bool:
    """Whether it is the code of torch, of a training loop or of Python itself."""
    path = file.replace("\\", "/")
    if installed := package(path):
        return installed in FRAMEWORKS
    # A trace gives paths from the folder that they were imported from.
    imported = _top(path) in FRAMEWORKS or _top(path) in sys.stdlib_module_names
    return imported or any(p.search(path) for p in (_PYTHONS_OWN, _GENERATED, _TORCH_CHECKOUT))


def _top(path: str) -> str:
    return path.partition("/")[0].removesuffix(".py")
