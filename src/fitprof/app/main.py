"""`fitprof-train`: the Hydra program."""

from pathlib import Path
from typing import Any

import hydra

from fitprof.app import schema


def _config_folder() -> Path:
    """An installed package has its own copy. A checkout has it at the top."""
    packaged = Path(__file__).parent / "conf"
    return packaged if packaged.is_dir() else Path(__file__).parents[3] / "conf"


def _run(config: Any) -> None:
    from fitprof.app import job  # only now, so that --help and a wrong key need no torch

    job.run(config)


def main() -> None:
    schema.register()
    hydra.main(str(_config_folder()), "config", version_base="1.3")(_run)()


if __name__ == "__main__":
    main()
