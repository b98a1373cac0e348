"""torchvision, which is optional."""

from typing import Any


def torchvision() -> Any:
    try:
        import torchvision as library
    except ImportError:
        raise ValueError(
            "this model or dataset needs torchvision: pip install 'fitprof[vision]'"
        ) from None
    return library
