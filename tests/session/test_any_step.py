"""Steps that are built from random kinds of state train as they do under a bare Trainer."""

import csv
import functools
import itertools
import logging
import multiprocessing
import os
import queue
import random
import signal
import sqlite3
import tempfile
import textwrap
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tests.training import Tiny, fit, loader, profiler, python, trainer

# Each kind of state is a generator. It yields a function that changes the state and gives a
# number, and then what can be seen of the state from outside.
KINDS = {}


def kind(function):
    KINDS[function.__name__] = function


@kind
def closure_counter():
    counter = itertools.count()
    yield lambda loss: next(counter)
    yield next(counter)


@kind
def global_generators():
    yield lambda loss: random.random() + np.random.rand() + float(torch.rand(()))
    yield random.random(), np.random.rand(), float(torch.rand(()))


@kind
def bound_generator():
    draw = np.random.default_rng(0).random
    yield lambda loss: draw()
    yield draw()


@kind
def cached_tensor():
    table = functools.cache(lambda: torch.rand(()))
    yield lambda loss: table()
    yield float(table())


@kind
def moving_average():
    state = {key: {"mean": torch.zeros(())} for key in range(3000)}
    yield lambda loss: state[2999]["mean"].lerp_(loss.detach(), 0.5).clone()
    yield float(state[2999]["mean"])


@kind
def data_frame():
    frame = pd.DataFrame({"n": np.zeros(2)})

    def change(loss):
        frame.loc[0, "n"] += 1
        return frame["n"].sum()

    yield change
    yield frame["n"].tolist()


@kind
def shared_counter():
    counter = multiprocessing.Value("i", 0)

    def change(loss):
        counter.value += 1
        return counter.value

    yield change
    yield counter.value


@kind
def shared_tensor():
    tensor = torch.zeros(1 << 19).share_memory_()
    yield lambda loss: float(np.add(tensor.numpy()[:1], 1, out=tensor.numpy()[:1])[0])
    yield float(tensor[0])


@kind
def mapped_file():
    mapped = np.memmap("mapped", np.float32, "w+", shape=1)
    yield lambda loss: float(np.add(mapped, 1, out=mapped)[0])
    yield Path("mapped").read_bytes()


@kind
def open_log():
    with open("log.csv", "w", buffering=1) as file:
        yield lambda loss: csv.writer(file).writerow([loss.item()]) * 0
    yield Path("log.csv").read_text()


@kind
def python_logging():
    logger = logging.Logger("step")
    with closing(logging.FileHandler("step.log")) as handler:
        logger.addHandler(handler)
        yield lambda loss: logger.warning("%.3f", loss.detach()) or 0
    yield Path("step.log").read_text()


@kind
def open_data():
    Path("data").write_bytes(bytes(range(100)))
    with open("data", "rb", buffering=0) as file:
        yield lambda loss: file.read(1)[0]
        yield file.tell()


@kind
def new_files():
    Path("out").mkdir()
    yield lambda loss: torch.save(loss.detach(), f"out/{len(os.listdir('out'))}.pt") or 0
    yield sorted(os.listdir("out"))


@kind
def database():
    with closing(sqlite3.connect("steps.db", isolation_level=None)) as connection:
        connection.execute("create table steps(x)")
        yield lambda loss: connection.execute("insert into steps values(1)").lastrowid
        yield connection.execute("select count(*) from steps").fetchone()


@kind
def pipe():
    ours, theirs = multiprocessing.Pipe()
    for number in range(50):
        theirs.send(number)
    yield lambda loss: ours.recv()
    yield ours.recv()


@kind
def producing_thread():
    items = queue.Queue()
    thread = threading.Thread(target=lambda: [items.put(number) for number in range(50)])
    thread.start()
    yield lambda loss: items.get(timeout=1)
    thread.join()
    yield items.qsize()


@kind
def environment():
    os.environ["STEPS"] = ""

    def change(loss):
        os.environ["STEPS"] += "x"
        return len(os.environ["STEPS"])

    yield change
    yield os.environ.pop("STEPS")


@kind
def own_signal():
    received = []
    with ExitStack() as undo:
        earlier = signal.signal(signal.SIGUSR2, lambda *_: received.append(1))
        undo.callback(signal.signal, signal.SIGUSR2, earlier)
        yield lambda loss: signal.raise_signal(signal.SIGUSR2) or len(received)
    yield len(received)


def outcome(kinds, callbacks):
    os.chdir(tempfile.mkdtemp(dir="."))
    lightning.seed_everything(0, verbose=False)
    states = [KINDS[name]() for name in kinds]
    changes, calls = [next(state) for state in states], []

    class Stateful(Tiny):
        def training_step(self, batch):
            calls.append(os.getpid())
            batch[0].add_(1)
            loss = self.loss(batch)
            return loss * (1 + sum(change(loss) for change in changes) / 100)

    model = Stateful()
    trainer(*callbacks).fit(model, loader(6, shuffle=True))
    seen = [list(state) for state in states]
    os.chdir("..")
    return [weight.tolist() for weight in model.parameters()], seen, len(calls)


@given(st.lists(st.sampled_from(sorted(KINDS)), min_size=1, max_size=4, unique=True))
@example(sorted(KINDS))
@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_a_step_with_any_state_trains_as_without_and_has_its_counts(kinds):
    callback = profiler(wait=2, warmup=0, active=2)
    assert outcome(kinds, [callback]) == outcome(kinds, [])
    assert callback.profile.estimate.forward_macs == 4 * 160


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_state_alone(name):
    assert outcome([name], [profiler(trace=False)]) == outcome([name], [])


def test_a_signal_during_the_estimate_reaches_its_handler_and_so_does_its_exception():
    class Preempted(Exception):
        pass

    class Slow(Tiny):
        def loss(self, batch):
            threading.Event().wait(3 * (os.getpid() != parent))
            return super().loss(batch)

    def handle(*_):
        assert type(model.net[0].weight) is torch.nn.Parameter
        raise Preempted

    class Alarm(lightning.Callback):
        def on_train_batch_start(self, *_):
            threading.Timer(0.5, os.kill, (parent, signal.SIGUSR1)).start()

    model, parent, earlier = Slow(), os.getpid(), signal.signal(signal.SIGUSR1, handle)
    try:
        with pytest.raises(Preempted):
            fit(model, others=[Alarm()], strict=False)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert model.trainer.global_step == 0


def test_the_training_process_has_only_the_watchdog_and_the_heartbeat_and_no_mlflow(store):
    script = f"""
        import os, sys, threading, lightning, pytorch_lightning

        variables = dict(os.environ)
        from tests.training import *

        seen = []
        look = At(15, lambda: seen.append(threading.active_count()))
        callback = fit(tracking_uri={store!r}, others=[look])
        print(seen, "mlflow" in sys.modules, "fitprof.collect.traces.trace_file" in sys.modules)
        print(len(callback.run_id), len(callback.profile.traces))
        print([name for name in os.environ.keys() - variables if name[:3] in ('KMP', 'KIN')])
    """
    os.environ.pop("KMP_DUPLICATE_LIB_OK", None)
    assert python("-c", textwrap.dedent(script)).stdout == "[3] False False\n32 1\n[]\n"
