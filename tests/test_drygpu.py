"""Runs `make gpu-check`, and with it the tests of tests/gpu, on a simulated device."""

import os
import re
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

from tests.training import run

ROOT = Path(__file__).parents[1]


def python_without(*packages):
    """A Python with all else that is installed. Lightning asks their metadata, so that goes too."""
    folder = Path("environment").resolve()
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(packages):
            (site / entry.name).symlink_to(entry)
    return folder / "bin/python"


@pytest.mark.timeout(600)
@pytest.mark.skipif(torch.cuda.is_available(), reason="they run on this machine's device")
@pytest.mark.usefixtures("on_drygpu")
def test_the_gpu_check_passes_on_drygpu_without_mlflow_and_hydra():
    python = python_without("mlflow", "hydra", "omegaconf", "torch_tb_profiler")
    os.environ.update(PYTHONPATH=str(ROOT / "tests/startup"), COLUMNS="200")
    table = run("make", "-C", ROOT, "gpu-check", f"PYTHON=tests/drygpu/run {python}").stdout
    assert "simulated by drygpu" in table
    assert re.search(r"the GPU tests +\d\d passed(, \d+ warnings?)? +ok", table)
    results = re.findall(r"^ +(\w+) .* (ok|not judged) *$", table, re.MULTILINE)
    judged = [check for check, result in results if result == "ok"]
    assert judged == [
        "forward",
        "backward",
        "optimizer",
        *["estimate"] * 3,
        "utilization",
        "power",
        "the",
    ]
    assert len(results) == len(judged) + 7  # the weights, three plans, two traces, and the energy
