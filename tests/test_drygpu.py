"""Runs `make gpu-check`, and with it the tests of tests/gpu, on a simulated device."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch

from tests.training import run

ROOT = Path(__file__).parents[1]


@pytest.mark.timeout(600)
@pytest.mark.skipif(torch.cuda.is_available(), reason="they run on this machine's device")
@pytest.mark.usefixtures("on_drygpu")
def test_the_gpu_check_passes_on_drygpu_without_mlflow_and_hydra():
    for name in ("mlflow", "hydra", "omegaconf"):
        Path(f"{name}.py").write_text(f"raise ModuleNotFoundError('No module', name={name!r})")
    os.environ.update(PYTHONPATH=f"{Path.cwd()}:{ROOT / 'tests/startup'}", COLUMNS="200")
    python = f"PYTHON=tests/drygpu/run {sys.executable}"
    table = run("make", "-C", ROOT, "gpu-check", python).stdout
    assert "simulated by drygpu" in table
    assert re.search(r"the GPU tests +\d\d passed(, \d+ warnings?)? +ok", table)
    results = re.findall(r"^ +(\w+) .* (ok|not judged) *$", table, re.MULTILINE)
    judged = [check for check, result in results if result == "ok"]
    assert judged == ["forward", "backward", "optimizer", *["estimate"] * 3, "the"]
    assert len(results) == len(judged) + 6  # the weights, three plans, and two traces
