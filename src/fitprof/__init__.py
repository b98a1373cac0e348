"""fitprof: what a training step costs, where its time goes, and what to change first.

The names in `__all__` are the public API. They load on first use, so this import is instant.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

_HOMES = {
    "Estimate": "estimator.result",
    "HuggingFaceCallback": "loops.hugging_face",
    "Plan": "estimator.planning.result",
    "Profiler": "loops.plain",
    "Profile": "profile",
    "ProfilingCallback": "loops.lightning.callback",
    "Timings": "collect.sections.timings",
    "benchmark": "loops.benchmark",
    "compare": "tracking.comparing",
    "estimate": "estimator.api",
    "load": "tracking.lookup",
    "plan": "loops.planning.api",
    "profile_modules": "collect.modules.decorator",
    "register_cost": "costs.users",
    "section": "collect.sections.timings",
    "timed": "collect.sections.timed",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from fitprof.collect.modules.decorator import profile_modules as profile_modules
    from fitprof.collect.sections.timed import timed as timed
    from fitprof.collect.sections.timings import Timings as Timings
    from fitprof.collect.sections.timings import section as section
    from fitprof.costs.users import register_cost as register_cost
    from fitprof.estimator.api import estimate as estimate
    from fitprof.estimator.planning.result import Plan as Plan
    from fitprof.estimator.result import Estimate as Estimate
    from fitprof.loops.benchmark import benchmark as benchmark
    from fitprof.loops.hugging_face import HuggingFaceCallback as HuggingFaceCallback
    from fitprof.loops.lightning.callback import ProfilingCallback as ProfilingCallback
    from fitprof.loops.plain import Profiler as Profiler
    from fitprof.loops.planning.api import plan as plan
    from fitprof.profile import Profile as Profile
    from fitprof.tracking.comparing import compare as compare
    from fitprof.tracking.lookup import load as load
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'fitprof' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"fitprof.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
