"""Real DeepSpeed. It has a folder of its own, since other libraries import it wherever it is."""

import json
import os
import sys
from pathlib import Path

import pytest

import fitprof
from tests.training import python

FOLDER = Path(sys.prefix, "deepspeed")
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
pytestmark = pytest.mark.skipif(not FOLDER.exists(), reason="`make test-all` installs DeepSpeed")


def check(output, runs, ranks):
    results = [json.loads(line[7:]) for line in output.splitlines() if line.startswith("RESULT ")]
    assert [same for same, _ in results] == [True] * runs
    for profile in (fitprof.load(folder) for _, folder in results):
        cost, phases = profile.estimate, profile.steps.phases_ms
        assert (cost.parameters, cost.forward_macs, cost.backward_macs) == (178, 640, 768)
        assert profile.metrics()["profile/run/samples"] == 64 * ranks
        assert profile.setup.model in ("Tiny", "Model") and "net.0" in profile.modules
        assert phases["optimizer"] >= 29  # of which the update sleeps for 30


@pytest.fixture(autouse=True)
def _importable():
    os.environ["PYTHONPATH"] += f"{os.pathsep}{FOLDER}"


def test_one_rank_under_hugging_face_trains_the_same_weights():
    os.environ["DS_ACCELERATOR"] = "cpu"
    check(python(*TORCHRUN, "-m", "tests.deepspeed_jobs", "hugging_face").stdout, 3, ranks=1)


def test_two_simulated_gpus_under_both_trainers(on_drygpu):
    os.environ["DRYGPU_COUNT"] = "2"
    jobs = ("-m", "tests.deepspeed_jobs", "lightning", "hugging_face")
    check(on_drygpu(*TORCHRUN, "--nproc-per-node=2", *jobs), 6, ranks=2)
