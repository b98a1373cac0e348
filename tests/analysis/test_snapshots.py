"""`fitprof memory` on snapshots."""

import json
import os
import pickle
import random
from collections import Counter
from pathlib import Path

import pytest
from click.testing import CliRunner

from fitprof.analysis.memory import snapshot_file
from fitprof.cli.main import main
from tests.cli.test_commands import call


def read(source):
    return json.loads(call("memory", source, "--json"))


def test_the_real_snapshots(corpus):
    folder = corpus.with_name("snapshots")
    if not folder.is_dir():
        pytest.skip("there is no folder of snapshots beside the traces")
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        found = read(folder / name)
        holders = {each["where"]: each["bytes"] for each in found.pop("holders")}
        assert expected.pop("holders").items() <= holders.items()
        assert expected.items() <= found.items() and sum(holders.values()) == found["peak_bytes"]


def stack(line, inside="forward"):
    library = {
        "filename": "/env/lib/python3.12/site-packages/torch/nn/x.py",
        "line": 1,
        "name": inside,
    }
    return [library, {"filename": "/home/me/net.py", "line": line, "name": "main"}]


def simulate(seed, dropped=0):
    """A snapshot whose first events were dropped, with the bytes by line after each event."""
    chance, alive, events, moments = random.Random(seed), {}, [], []
    for _ in range(200):
        address = 4096 * chance.randrange(40)
        if address in alive:
            size, _ = alive.pop(address)
            events += [{"action": "free_completed", "addr": address, "size": size}]
        else:
            alive[address] = size, line = chance.randrange(1, 4096), chance.randrange(5)
            events += [{"action": "alloc", "addr": address, "size": size, "frames": stack(line)}]
        moments.append(Counter())
        for size, line in alive.values():
            moments[-1][f"net.py:{line}"] += size
    blocks = [{"size": 4096, "state": "inactive"} for _ in range(40)]
    for address, (size, line) in alive.items():
        blocks[address // 4096] |= {"state": "active_allocated", "requested_size": size}
        blocks[address // 4096]["frames"] = stack(line)
    segments = [{"address": 0, "total_size": 40 * 4096, "blocks": blocks}]
    return {"segments": segments, "device_traces": [events[dropped:]]}, moments[
        max(0, dropped - 1) :
    ]


def saved(content):
    Path("snapshot.pickle").write_bytes(pickle.dumps(content))
    return "snapshot.pickle"


@pytest.mark.parametrize("seed", range(8))
def test_the_peak_and_its_holders_are_a_simulations(seed):
    snapshot, moments = simulate(seed, dropped=80 * (seed % 2))
    found, peak = read(saved(snapshot)), max(moments, key=Counter.total)
    assert (found["peak_bytes"], found["reserved_bytes"]) == (peak.total(), 40 * 4096)
    if not seed % 2:
        assert {each["where"]: each["bytes"] for each in found["holders"]} == peak


def test_segments_alone_and_a_failure():
    snapshot, moments = simulate(0)
    found = read(saved(snapshot["segments"]))
    assert found["peak_bytes"] == moments[-1].total() and "no history" in found["notes"][0]
    failure = {"action": "oom", "size": 1 << 30, "device_free": 7, "frames": stack(9)}
    snapshot["device_traces"][0].append(failure)
    found = read(saved(snapshot))
    assert found["out_of_memory"]["fragmented_bytes"] == 40 * 4096 - moments[-1].total()
    assert found["peak_bytes"] > moments[-1].total()
    assert f"ran out: {moments[-1].total() / 1024:.1f} KiB in use" in call(
        "memory", "snapshot.pickle"
    )
    assert "net.py:9 asked for 1.0 GiB" in found["findings"][0]["evidence"]


def test_what_an_earlier_step_made_counts_as_kept():
    events, blocks = [], []
    for _ in range(5):
        for line, inside in ((1, "forward"), (2, "backward")):
            made = {"addr": 512 * len(blocks), "size": 512, "frames": stack(line, inside)}
            events.append({"action": "alloc"} | made)
            blocks.append({"size": 512, "state": "active_allocated"})
    segments = [{"address": 0, "total_size": 5120, "blocks": blocks}]
    kinds = read(saved({"segments": segments, "device_traces": [events]}))["kinds"]
    assert kinds == {"gradients": 5 * 512, "kept from earlier steps": 4 * 512, "activations": 512}


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pickle.dumps({"segments": [Runs()]}), "mkdir, which was not loaded"),
        (pickle.dumps(simulate(0)[0])[:-99], "truncated"),
        (pickle.dumps({"weights": [1]}), "not a torch memory snapshot"),
        (pickle.dumps({"segments": []}), "holds no memory"),
        (b"PK\x03\x04", "saved by torch.save"),
        (b"", "empty"),
        (b"\x80\x04]r\xff\xff\xff\x7f.", "snapshot.pickle is damaged"),  # a memo of 32 GiB
    ],
    ids=range(7),
)
def test_a_bad_snapshot_names_its_cause_and_runs_nothing(content, cause):
    Path("snapshot.pickle").write_bytes(content)
    assert cause in call("memory", "snapshot.pickle", code=2) and not Path("ran").exists()


def test_an_oversized_snapshot(monkeypatch):
    monkeypatch.setattr(snapshot_file, "MAX_SNAPSHOT_BYTES", 1024)
    assert "limit of 1.0 KiB" in call("memory", saved(simulate(0)[0]), code=2)


@pytest.mark.parametrize("seed", range(30))
def test_a_snapshot_with_wrong_bytes_is_read_or_refused(seed):
    chance, content = random.Random(seed), bytearray(pickle.dumps(simulate(0)[0]))
    for _ in range(2):
        content[chance.randrange(len(content))] = chance.randrange(256)
    Path("snapshot.pickle").write_bytes(content)
    assert CliRunner().invoke(
        main, ["memory", "snapshot.pickle", "--html", "a.html"]
    ).exit_code in (0, 2)
