"""Builds the stand-in for NVML, and sets what its GPU reports."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

# From NVML's nvmlClocksEventReasons.
IDLE, FIXED_CLOCKS, POWER_CAP, HARDWARE, THERMAL = 0x1, 0x2, 0x4, 0x8, 0x20


@functools.cache
def _library():
    folder = tempfile.TemporaryDirectory(prefix="nvml-")
    source, target = Path(__file__).with_name("nvml.c"), f"{folder.name}/libnvidia-ml.so.1"
    subprocess.run(["gcc", "-w", "-shared", "-fPIC", source, "-o", target], check=True)
    return folder


def report(utilization=90, watts=400, limit_w=700, mhz=1980, celsius=60, reasons=0):
    """The processes that start from now on load the stand-in."""
    state = Path("nvml_state").absolute()
    os.environ.update(LD_LIBRARY_PATH=_library().name, NVML_STATE=str(state))
    new = state.with_suffix(".new")
    new.write_text(f"{utilization} {1000 * watts} {1000 * limit_w} {mhz} {celsius} {reasons}")
    new.replace(state)
