import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests import fake_time, servers

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["KINETO_LOG_LEVEL"] = "6"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["COLUMNS"] = "100"
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
TESTS = Path(__file__).parent
_PATH = (TESTS.parent, TESTS / "startup", os.environ.get("PYTHONPATH"))
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, _PATH)))
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    # It takes minutes, and as the last test it would leave the other core idle.
    items.sort(key=lambda item: item.path.name != "test_drygpu.py")


def pytest_collection_finish():
    gc.freeze()  # each search for other profilers would go through all that is imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _own_folder_and_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    yield
    if "mlflow" in sys.modules:
        sys.modules["mlflow"].set_tracking_uri(None)
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def no_child(monkeypatch):
    """As on a system where the estimator cannot fork."""
    monkeypatch.setattr("platform.machine", lambda: "riscv64")


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only when a test says so."""
    clock = fake_time.Clock()
    for module in fake_time.READERS:
        monkeypatch.setattr(f"{module}.time", clock)
    # A real wait for a core is no part of that time.
    monkeypatch.setattr("fitprof.collect.cores.CoreCollector.steps_timed", lambda *_: None)
    return clock


@pytest.fixture(scope="session")
def corpus():
    folder = os.environ.get("FITPROF_TRACE_CORPUS")
    if not folder:
        pytest.skip("FITPROF_TRACE_CORPUS names no folder of real traces")
    return Path(folder)


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    from mlflow import MlflowClient

    file = tmp_path_factory.mktemp("store") / "mlflow.db"
    MlflowClient(f"sqlite:///{file}").search_experiments()
    return file


@pytest.fixture
def store(empty_store, tmp_path):
    """The URI of a real SQLite store. Copying one is much quicker than creating one."""
    file = tmp_path / "store.db"
    file.write_bytes(empty_store.read_bytes())
    return f"sqlite:///{file}"


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with servers.mlflow_server(tmp_path_factory.mktemp("server")) as uri:
        yield uri


@pytest.fixture(scope="module")
def browser():
    with servers.chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    page = browser.new_page(has_touch=True)
    yield page
    page.close()


@pytest.fixture(scope="session")
def on_drygpu():
    from tests.training import run

    launcher = TESTS / "drygpu/run"
    probe = subprocess.run([launcher, sys.executable, "-c", ""], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"drygpu cannot be built: {probe.stderr[-200:]}")
    return lambda *arguments: run(launcher, sys.executable, *arguments).stdout
