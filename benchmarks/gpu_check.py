"""`make gpu-check`: holds fitprof against a real CUDA device, and runs the GPU tests.

It needs neither MLflow nor Hydra, and no install. Each check has a process of its own, since a
trace changes the one that it is made in. Whatever has not ended after 7.5 minutes counts as failed.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.common import show

ROOT = Path(__file__).parents[1]
BUDGET_S, LONGEST_CHECK_S = 450, 100
CHECKS = ("phases_and_weights", "estimate_and_plan", "after_trace", "after_trace_pinned", "nvml")


def run(arguments, timeout_s):
    """The exit code and the output. Without an ending in time, the code is None."""
    path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "src"), os.getenv("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        # A GPU's container brings pytest plugins of its own, and any of them may be broken.
        variables = {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        options = {"cwd": folder, "env": os.environ | variables, "stderr": output}
        command, code = [sys.executable, "-m", *arguments], None
        try:
            code = subprocess.run(command, stdout=output, timeout=timeout_s, **options).returncode
        except subprocess.TimeoutExpired:
            print(f"{' '.join(arguments[:2])} had not ended after {timeout_s:.0f} s")
        output.seek(0)
        return code, output.read()


def check(name):
    code, output = run(["benchmarks.gpu_jobs", name], LONGEST_CHECK_S)
    rows = [json.loads(line[4:]) for line in output.splitlines() if line.startswith("ROW ")]
    if code != 0:
        print(output[-3000:], flush=True)
        rows.append([name.replace("_", " "), "", "", "", "FAILED"])
    return rows


def tests(timeout_s):
    options = ["-q", "-p", "timeout", "-p", "no:cacheprovider", "--tb=short", "--disable-warnings"]
    code, output = run(["pytest", str(ROOT / "tests/gpu"), *options], timeout_s)
    last = output.strip().rpartition("\n")[2]
    if code != 0:
        print(output[-8000:], flush=True)
    return [
        "the GPU tests",
        last.partition(" in ")[0][:60],
        "",
        "",
        "FAILED" if code != 0 else "ok",
    ]


def main():
    if not torch.cuda.is_available():
        sys.exit(f"gpu-check needs a CUDA device, and torch {torch.__version__} sees none.")
    began, rows = time.monotonic(), []
    for name in CHECKS:
        print(f"checking {name.replace('_', ' ')}", flush=True)
        rows += check(name)
    print("running the GPU tests", flush=True)
    rows.append(tests(BUDGET_S - (time.monotonic() - began)))
    device = torch.cuda.get_device_name() + ", simulated by drygpu" * ("DRYGPU" in os.environ)
    title = f"{device}; torch {torch.__version__}; {time.monotonic() - began:.0f} s"
    show(title, ["check", "fitprof", "reference", "difference", "result"], rows)
    sys.exit(any(row[-1] in ("FAILED", "MISSED") for row in rows))


if __name__ == "__main__":
    main()
