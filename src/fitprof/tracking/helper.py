"""The helper process that talks to MLflow. It serves each run of one training process on a thread.

It ends when that process has ended or has let go of it, after delivering what it has.
"""

import gc
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from socket import socket
from typing import NoReturn

import msgspec
import psutil

from fitprof import helpers
from fitprof.tracking import mlflow_internals, startup
from fitprof.tracking.delivery import Delivery
from fitprof.tracking.messages import Open, Request

_POLL_S = 0.5
_IDLE_AS_CHILD_S = 10.0


class HelperProcess:
    """The runs that this process is delivering."""

    def __init__(self, training: psutil.Process) -> None:
        self._training = training
        self._deliveries: list[Delivery] = []
        self._lock = threading.Lock()  # over starting, and over what the runs share
        self._reusable = True
        self._idle_since = time.monotonic()

    def serve(self) -> None:
        listener, runs = helpers.Listener(_POLL_S), list[threading.Thread]()
        with suppress(OSError):  # the training process has let go
            while helpers.is_alive(self._training):
                connection = listener.accept()
                runs = [run for run in runs if run.is_alive()]
                if not runs and self._should_end():
                    break  # a run that has just connected starts another helper
                if connection is not None:
                    runs.append(threading.Thread(target=self._serve_run, args=(connection,)))
                    runs[-1].start()
        since = time.monotonic()
        while not all(delivery.is_stuck(since) for delivery in list(self._deliveries)):
            time.sleep(0.05)

    def _should_end(self) -> bool:
        # A container's first process inherits every orphan, and it may wait for all its children.
        is_child = hasattr(os, "fork") and os.getppid() == self._training.pid
        idle_s = time.monotonic() - self._idle_since
        return not self._reusable or (is_child and idle_s > _IDLE_AS_CHILD_S)

    def _serve_run(self, connection: socket) -> None:
        requests = _requests(connection)
        if not isinstance(opening := next(requests, None), Open):
            return
        delivery = Delivery(opening, connection, self._training)
        threading.Thread(target=delivery.receive, args=(requests,)).start()
        with self._lock:
            _adopt_surroundings(opening)
            # A starved thread would hold up the other runs, and the stores that they have locked.
            startup.start(opening.destination.uri, opening.low_priority and not self._deliveries)
            self._deliveries.append(delivery)
        try:
            delivery.run()
        finally:
            self._release(delivery, opening.destination.uri)
            delivery.report_end()
            connection.close()
            gc.collect()

    def _release(self, delivery: Delivery, uri: str) -> None:
        """Once a run has ended, the user may delete or replace its store and its folder."""
        with self._lock:
            try:
                mlflow_internals.close_databases()
                if self._deliveries == [delivery]:
                    mlflow_internals.forget_stores(uri)
                    os.chdir(os.path.abspath(os.sep))
            except Exception:  # noqa: BLE001  # in another MLflow, only ending releases them
                self._reusable = False
            self._idle_since = time.monotonic()
            self._deliveries.remove(delivery)


def _requests(connection: socket) -> Iterator[Request]:
    decoder = msgspec.json.Decoder(Request)
    with suppress(OSError), connection.makefile("rb") as lines:
        yield from (decoder.decode(text) for text in lines if text.endswith(b"\n"))


def _adopt_surroundings(opening: Open) -> None:
    """The training's working folder and variables, as they are when a run begins."""
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in opening.variables}
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables.items() - os.environ.items())
    with suppress(OSError):
        os.chdir(opening.folder)


def main(training_pid: str) -> NoReturn:
    try:
        HelperProcess(psutil.Process(int(training_pid))).serve()
    finally:
        os._exit(0)  # no thread, and no library's exit handler, may keep it alive
