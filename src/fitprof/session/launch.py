"""Hydra's job and MLflow's active run, which a spawned rank must get from its launcher."""

import os
import shutil
import sys
from dataclasses import dataclass, field
from itertools import islice
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

from fitprof.record.redact import redact_command, redact_override
from fitprof.session import config
from fitprof.session.repeats import is_repeat
from fitprof.tracking.destination import Destination, active_run

_MOST_KEYS = 500
_run_at_fork: Destination | None = None


@dataclass
class HydraJob:
    """The Hydra job that a run is part of."""

    output_dir: str
    overrides: list[str] = field(default_factory=list)
    config: str | None = None  # resolved YAML, without secrets
    flat: dict[str, str] = field(default_factory=dict)  # the same by dotted key, and its choices
    sweeps_here: bool = False  # it is one of a sweep's jobs, which all run in this process


@dataclass
class Launch:
    """The Hydra job and the active MLflow run around a run."""

    hydra: HydraJob | None = None
    run: Destination | None = None
    repeats: bool = False  # it is a later run of a study or a sweep

    @classmethod
    def here(cls) -> "Launch":
        return cls(hydra_job(), active_run() or _run_at_fork, is_repeat())

    @classmethod
    def for_child(cls) -> "Launch | None":
        """None for a copy that is not on its way to a new process: it will look for itself."""
        return cls.here() if get_spawning_popen() is not None else None


def _before_fork() -> None:
    global _run_at_fork
    _run_at_fork = active_run() or _run_at_fork


def _after_fork_in_parent() -> None:
    global _run_at_fork
    _run_at_fork = None


if hasattr(os, "register_at_fork"):  # MLflow forgets its active run in a forked child
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent)


def own_command() -> str | None:
    """The command that started this script, without secrets. None in a notebook or a shell."""
    main = sys.modules.get("__main__")
    if not getattr(main, "__file__", None) or not sys.argv:
        return None
    module, script = getattr(getattr(main, "__spec__", None), "name", "__main__"), sys.argv[0]
    if module != "__main__":
        start = ["python", "-m", module.removesuffix(".__main__")]
    elif script.endswith(".py"):
        start = ["python", os.path.relpath(script) if script.startswith(os.getcwd()) else script]
    else:
        start = [name if shutil.which(name := Path(script).name) == script else script]
    return redact_command([*start, *sys.argv[1:]])


def hydra_job() -> HydraJob | None:
    if "hydra" not in sys.modules:
        return None
    from hydra.core.hydra_config import HydraConfig
    from omegaconf import OmegaConf

    if not HydraConfig.initialized():
        return None
    hydra: Any = HydraConfig.get()
    if OmegaConf.is_missing(hydra.runtime, "output_dir"):  # composed, and not run by Hydra
        return None
    written: Any = OmegaConf.to_container(hydra.overrides.task)
    overrides = [redact_override(override) for override in written]
    job = HydraJob(hydra.runtime.output_dir, overrides)
    launcher = OmegaConf.select(hydra, "launcher._target_", default="")
    job.sweeps_here = getattr(hydra.mode, "name", "") == "MULTIRUN" and "BasicLauncher" in launcher
    stored = Path(job.output_dir, hydra.output_subdir or "", "config.yaml")
    if hydra.output_subdir and stored.is_file():
        values = config.resolved(OmegaConf.to_container(OmegaConf.load(stored)))
        choices = {k: str(v) for k, v in hydra.runtime.choices.items() if "hydra" not in k}
        job.config = OmegaConf.to_yaml(values)
        job.flat = dict(islice(config.leaves(values, ""), _MOST_KEYS)) | choices
    return job
