"""Gives every Hydra app the option `profiler: fitprof`, and none of fitprof-train's groups."""

from dataclasses import dataclass

from hydra.core.config_store import ConfigStore

from fitprof.settings import Settings


@dataclass
class ProfilerConfig(Settings):
    _target_: str = "fitprof.ProfilingCallback"


ConfigStore.instance().store(group="profiler", name="fitprof", node=ProfilerConfig)
