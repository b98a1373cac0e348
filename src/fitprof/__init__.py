"""fitprof: what a Lightning step costs, where its time goes, and what to change first.

The names in `__all__` are the public API. They load on first use, so this import is instant.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

_HOMES = {
    "Estimate": "estimator.result",
    "Profile": "profile",
    "ProfilingCallback": "callback",
    "Timings": "collect.sections",
    "benchmark": "collect.benchmark",
    "estimate": "estimator.api",
    "load": "tracking.lookup",
    "profile_modules": "collect.module_decorator",
    "register_cost": "estimator.costs.registry",
    "section": "collect.sections",
    "timed": "collect.timed",
}

__all__ = [
    "Estimate",
    "Profile",
    "ProfilingCallback",
    "Timings",
    "benchmark",
    "estimate",
    "load",
    "profile_modules",
    "register_cost",
    "section",
    "timed",
]

if TYPE_CHECKING:
    from fitprof.callback import ProfilingCallback
    from fitprof.collect.benchmark import benchmark
    from fitprof.collect.module_decorator import profile_modules
    from fitprof.collect.sections import Timings, section
    from fitprof.collect.timed import timed
    from fitprof.estimator.api import estimate
    from fitprof.estimator.costs.registry import register_cost
    from fitprof.estimator.result import Estimate
    from fitprof.profile import Profile
    from fitprof.tracking.lookup import load
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'fitprof' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"fitprof.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
