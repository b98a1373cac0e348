"""One helper process serves all the runs of a training process, and ends with it."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from sqlite3 import connect

import psutil
import pytest
from mlflow import MlflowClient
from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_MAX_RETRIES

from fitprof.helpers import is_alive
from fitprof.tracking import startup
from fitprof.tracking.destination import Destination
from fitprof.tracking.errors import StoreError
from fitprof.tracking.sender import Sender
from fitprof.tracking.store import Store
from tests.records import simulated
from tests.servers import Gateway, mlflow_helpers, running, wait_for
from tests.training import At, Tiny, fit, loader, ours, profiler, trainer

QUICK = {"trace": False, "estimate": False, "modules": False, "lines": False}
LIVE = "profile/live/process_memory_bytes"
# It imports no torch, which would take most of these tests' time.
JOB = """
import os, sys, time
from fitprof.record.parts import Record
from fitprof.tracking.destination import Destination
from fitprof.tracking.sender import Sender
record = Record(id="job", name="job", status="finished", started_at=time.time())
sender = Sender(Destination(sys.argv[1]), record, None)
sender.wait_until_open(str)
"""


def begin(uri):
    record = simulated()
    record.id = os.urandom(8).hex()
    sender = Sender(Destination(uri), record, None)
    sender.wait_until_open(str)
    return sender, record


def deliver(uri):
    sender, record = begin(uri)
    assert sender.close(record, None, str), sender.status.problem
    return sender.status.tracking.run_id


def helper():
    return mlflow_helpers()[0]


def statuses(database):
    """Past MLflow's client, which would keep a replaced file open."""
    with closing(connect(database)) as connection:
        return [status for (status,) in connection.execute("select status from runs")]


def test_later_stages_stores_and_folders_start_no_process(store, server, empty_store):
    callback = fit(tracking_uri=store, **QUICK)
    first = helper()
    trainer(callback).test(Tiny(), loader(), verbose=False)
    assert MlflowClient(store).get_run(callback.run_id).data.metrics["profile/test/run/steps"] == 20
    os.environ.update(MLFLOW_TRACKING_URI=server, PL_GLOBAL_SEED="1")
    assert MlflowClient(server).get_run(fit(mlflow=True, **QUICK).run_id).info.status == "FINISHED"
    Path("other").mkdir()
    os.chdir("other")
    shutil.copy(empty_store, "own.db")
    fit(tracking_uri="sqlite:///own.db", **QUICK)
    assert statuses("own.db") == ["FINISHED"]
    assert helper() == first


def test_a_relative_file_store_follows_the_working_folder(tmp_path):
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    seen = set()
    for folder in (tmp_path / "a", tmp_path / "b"):
        folder.mkdir()
        os.chdir(folder)
        assert list(folder.glob(f"runs/*/{deliver('runs')}"))
        seen.add(helper())
    assert len(seen) == 1


def test_two_fits_at_once_share_it(store, server, recwarn):
    together, seen = threading.Barrier(2, timeout=120), set()

    def train(uri):
        callback = profiler(tracking_uri=uri, **QUICK)
        meet = At(5, lambda: (callback.run_id, together.wait(), seen.add(helper())))
        trainer(callback, meet, log_every_n_steps=1).fit(Tiny(), loader())
        return sorted(m.step for m in MlflowClient(uri).get_metric_history(callback.run_id, LIVE))

    deliver(store)
    first = helper()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(train, [store, server])) == [list(range(20))] * 2
    assert (seen, ours(recwarn)) == ({first}, [])


def test_a_run_on_a_silent_server_holds_up_no_other(store, server):
    deliver(store)
    with Gateway(server, "silent") as gateway:
        stuck = Sender(Destination(gateway.uri), simulated(), None)
        wait_for(lambda: gateway.faults)
        first, (sender, record) = helper(), begin(store)
        stuck.end()
        assert sender.close(record, None, str)
        assert not is_alive(first)  # with its thread that still waits for an answer


def test_each_run_has_the_credentials_of_its_start(server):
    with Gateway(server) as gateway:
        for token in ("first", "second", None):
            os.environ.pop("MLFLOW_TRACKING_TOKEN", None)
            os.environ.update({"MLFLOW_TRACKING_TOKEN": token} if token else {})
            gateway.authorizations.clear()
            deliver(gateway.uri)
            assert gateway.authorizations == {token and f"Bearer {token}"}
        first = helper()
        Path("netrc").write_text("machine 127.0.0.1 login a password b")
        os.environ["NETRC"] = "netrc"
        deliver(gateway.uri)
        assert (gateway.authorizations, helper()) == ({None, "Basic YTpi"}, first)
    wait_for(lambda: mlflow_helpers() == [first])


def test_one_that_died_or_froze_between_runs_is_replaced(store):
    deliver(store)
    for harm in (psutil.Process.kill, psutil.Process.suspend):
        harm(earlier := helper())
        deliver(store)
        assert not is_alive(earlier)
    assert statuses("store.db") == ["FINISHED"] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
def test_it_starts_on_idle_cores_and_writes_at_the_trainings_priority(store, tmp_path):
    def policies():
        with suppress(ProcessLookupError):  # of a thread that has just ended
            return {os.sched_getscheduler(thread.id) for thread in helper().threads()}
        return set()

    os.environ["MLFLOW_NEW_HELPER"] = "idle"
    for uri in (store, f"sqlite:///{tmp_path}/new.db"):  # it imports MLflow, then creates a store
        sender = Sender(Destination(uri), record := simulated(), None)
        wait_for(lambda: os.SCHED_IDLE in policies())
        sender.wait_until_open(str)
        assert policies() == {os.sched_getscheduler(0)}
        assert sender.close(record, None, str)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
def test_only_a_store_that_must_be_created_waits_for_idle_cores(store, tmp_path, monkeypatch):
    lowered = []
    monkeypatch.setattr("fitprof.processes.give_way", lambda *_: lowered.append(uri))
    monkeypatch.setattr("os.sched_setscheduler", lambda *_: None)
    for uri in (store, new := f"sqlite:///{tmp_path}/new.db", new):
        startup.start(uri, low_priority=True)
    assert lowered == [new]


def test_mlflows_telemetry_is_off_in_it_without_a_change_to_the_users_variables(store):
    del os.environ["MLFLOW_DISABLE_TELEMETRY"]
    os.environ.update(DO_NOT_TRACK="true", MLFLOW_NEW_HELPER="quiet")  # in case this test fails
    deliver(store)
    assert helper().environ()["MLFLOW_DISABLE_TELEMETRY"] == "true"
    assert "MLFLOW_DISABLE_TELEMETRY" not in os.environ


def test_one_that_gets_no_core_is_replaced_while_the_training_goes_on(store, monkeypatch):
    os.environ["MLFLOW_NEW_HELPER"] = "starved"
    sender = Sender(Destination(store), record := simulated(), None)
    wait_for(lambda: len(mlflow_helpers()) == 1)
    (starved := helper()).suspend()
    sender.log({"early": 1}, 0)
    sender.exchange()
    assert is_alive(starved)
    monkeypatch.setattr("fitprof.tracking.sender._START_ON_IDLE_CORES_S", 0)
    wait_for(lambda: sender.exchange() and sender.status.tried)
    assert not is_alive(starved)
    assert sender.close(record, None, str)
    assert MlflowClient(store).get_run(sender.status.tracking.run_id).data.metrics["early"] == 1


def test_a_store_may_be_deleted_or_replaced_between_runs(store, empty_store, tmp_path, monkeypatch):
    # On busy cores, a helper that creates a store at its low priority starves, and is replaced.
    connect = Sender._connect
    monkeypatch.setattr(Sender, "_connect", lambda sender, first: connect(sender, first=False))
    deliver(store)
    first = helper()
    held = [first.cwd(), *(file.path for file in first.open_files())]
    assert not [path for path in held if path.startswith(str(tmp_path))]
    os.replace(shutil.copy(empty_store, "copy.db"), "store.db")
    deliver(store)
    assert statuses("store.db") == ["FINISHED"]
    os.remove("store.db")
    deliver(store)
    assert (statuses("store.db"), helper()) == (["FINISHED"], first)


def test_it_does_not_grow_from_run_to_run(empty_store):
    def after(numbers):
        for number in numbers:
            deliver(f"sqlite:///{shutil.copy(empty_store, os.path.abspath(f'{number}.db'))}")
        wait_for(lambda: helper().num_threads() == 1)
        return helper(), helper().num_fds(), helper().memory_info().rss, psutil.Process().num_fds()

    first, descriptors, size, own_descriptors = after(range(5))
    later = after(range(5, 30))
    assert later[:2] == (first, descriptors)
    assert later[2] < size + (10 << 20)  # SQLAlchemy has a bounded cache of queries
    assert later[3] <= own_descriptors


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_neither_uses_nor_keeps_its_parents(store):
    script = f"""{JOB}
if os.fork() == 0:
    sender.log({{"from/child": 1}}, 0)
    arrived = sender.close(record, None, str)
    sender.end()
    record.id = "child"
    own = Sender(Destination(sys.argv[1]), record, None)
    print(arrived, own.close(record, None, str), os.getpid(), flush=True)
    sys.stdin.read()
    os._exit(0)
os.read(int(sys.argv[2]), 1)
print(sender.close(record, None, str), flush=True)
os.execv(sys.executable, ["python", "-c", "input()"])  # it lives on, and only its sockets close
"""
    wait, go = os.pipe()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [wait], "text": True}
    with running([sys.executable, "-c", script, store, str(wait)], **pipes) as job:
        *arrived, child = job.stdout.readline().split()
        (parents,), (childs,) = mlflow_helpers(job.pid), mlflow_helpers(child)
        os.write(go, b".")
        assert [*arrived, job.stdout.readline()] == ["False", "True", "True\n"]
        wait_for(lambda: not is_alive(parents))
        assert is_alive(childs)
    os.close(wait), os.close(go)
    runs = MlflowClient(store).search_runs(["1"])
    assert ["from/child" in run.data.metrics for run in runs] == [False, False]


def test_after_sigkill_it_delivers_what_it_has_and_ends(store):
    script = f"{JOB}sender.log({{'last': 1}}, 0); sender.exchange(); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running([sys.executable, "-c", script, store], **pipes) as job:
        job.stdout.readline()
        (its,) = mlflow_helpers(job.pid)
        job.send_signal(signal.SIGKILL)
        wait_for(lambda: not is_alive(its))
    assert [run.data.metrics for run in MlflowClient(store).search_runs(["1"])] == [{"last": 1}]


def test_a_frozen_helper_holds_up_neither_the_exit_nor_a_pipe(store):
    script = f"{JOB}print(sender.close(record, None, str), flush=True); input()"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with running([sys.executable, "-X", "dev", "-c", script, store], **pipes) as job:
        assert job.stdout.readline() == b"True\n"
        (its,) = mlflow_helpers(job.pid)
        its.suspend()
        try:
            assert job.communicate(b"\n", timeout=60) == (b"", b"")
        finally:
            its.resume()
        wait_for(lambda: not is_alive(its))


def test_fitprofs_limits_leave_the_users_calls_alone(server):
    seen, retries = [], MLFLOW_HTTP_REQUEST_MAX_RETRIES.get()
    with Gateway(server) as gateway:
        gateway.rule = lambda *_: seen.append(MLFLOW_HTTP_REQUEST_MAX_RETRIES.get()) or (503, {})
        with pytest.raises(StoreError) as raised:
            Store(gateway.uri).get_run("0" * 32)
    assert raised.value.transient
    assert seen == [retries] == [MLFLOW_HTTP_REQUEST_MAX_RETRIES.get()] != [0]


def test_a_trace_is_uploaded_before_the_run_ends(store, monkeypatch):
    monkeypatch.setattr("fitprof.collect.traces.analysis_queue._DELAY_S", 0)
    callback, client = profiler(tracking_uri=store, estimate=False), MlflowClient(store)

    class UntilUploaded(Tiny):
        def on_train_batch_end(self, *_):
            self.early = [file.path for file in client.list_artifacts(callback.run_id, "profile")]
            self.trainer.should_stop |= bool(self.early)

    fitter = trainer(callback, max_epochs=-1, max_time={"seconds": 120}, min_epochs=0)
    fitter.fit(model := UntilUploaded(), loader(1000))
    assert model.early == ["profile/traces"]


def test_files_asked_for_while_the_helper_is_busy_are_uploaded_later(store, tmp_path):
    (tmp_path / "run/traces").mkdir(parents=True)
    (tmp_path / "run/traces/first.gz").write_bytes(b"trace")
    sender, client = Sender(Destination(store), record := simulated(), None), MlflowClient(store)
    sender.send_params(record)
    sender.send_files(tmp_path / "run", "traces/*")
    sender.wait_until_open(str)
    sender.exchange()
    run_id = sender.status.tracking.run_id
    (file,) = wait_for(lambda: client.list_artifacts(run_id, "profile/traces"), 30)
    assert file.path == "profile/traces/first.gz"
    assert sender.close(record, None, str)
