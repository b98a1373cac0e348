"""Starts fitprof's helper processes, apart from the user's folder, path and start-up code."""

import os
import signal
import socket
import subprocess
import sys
import time
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

# A terminal or a scheduler sends these to a whole job, whose training still needs its helper.
_SIGNALS_FOR_THE_TRAINING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
# Python's other variables choose code to run, or how it runs.
_PYTHONS_OWN = ("HOME", "PLATLIBDIR", "UTF8", "DONTWRITEBYTECODE", "PYCACHEPREFIX", "USERBASE")
_SITES = ("site-packages", "dist-packages")
_MAIN = Path(__file__).absolute().with_name("helper_main.py")
_POLL_S, _DIES_WITHIN_S = 0.005, 5.0


def _library_path() -> list[str]:
    """The folders on this process's path that packages are installed in."""
    entries = [Path(os.path.abspath(entry)) for entry in sys.path if isinstance(entry, str)]
    return [str(e) for e in entries if e.name in _SITES or any(e.glob("*.dist-info"))]


def environment() -> dict[str, str]:
    """The variables that a helper gets. `FITPROF_HELPER_PATH` is where it imports from."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("PYTHON") or name.removeprefix("PYTHON") in _PYTHONS_OWN
    }
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    return kept | threads | {"FITPROF_HELPER_PATH": os.pathsep.join(_library_path())}


def is_alive(process: psutil.Process | int) -> bool:
    """A container may have no process that reaps orphans, so one that has ended can remain."""
    with suppress(psutil.Error):
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Helper:
    """A new interpreter that runs a module's `main`. It inherits no lock and no memory.

    It is no child of this process. It stays in its session: Linux weighs niceness only within one.
    """

    def __init__(
        self, module: str, *arguments: object, variables: dict[str, str] | None = None, **more: Any
    ) -> None:
        command = [sys.executable, "-S", str(_MAIN), module]
        with ExitStack() as undo:
            if sys.platform == "win32":
                more["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
            else:  # the helper inherits the mask
                blocked = [getattr(signal, name) for name in _SIGNALS_FOR_THE_TRAINING]
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
                undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            self._starter = subprocess.Popen(
                [*command, *map(str, arguments)],
                env=environment() | (variables or {}),
                stderr=subprocess.PIPE,
                **{"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, **more},
            )
        assert self._starter.stderr is not None
        with self._starter.stderr as said:  # the system's loader may warn there first
            pid = next((int(line) for line in said if line.strip().isdigit()), None)
        if hasattr(os, "fork"):
            self._starter.wait()
        if pid is None:
            raise OSError(f"{sys.executable} did not start fitprof's helper process")
        self.pid, self._process = pid, None
        with suppress(psutil.NoSuchProcess):  # it is done already
            self._process = psutil.Process(pid)

    def running(self) -> bool:
        if self._process is None:
            return False
        if is_alive(self._process):
            return True
        self._starter.poll()
        with suppress(psutil.Error):  # a container's first process gets its orphans back
            self._process.wait(0)
        return False

    def wait(self, timeout_s: float) -> bool:
        """Returns whether it has ended."""
        give_up_at = time.monotonic() + timeout_s
        while (running := self.running()) and time.monotonic() < give_up_at:
            time.sleep(_POLL_S)
        return not running

    def kill(self) -> None:
        with suppress(psutil.Error):
            if self._process is not None:
                self._process.kill()
        self.wait(_DIES_WITHIN_S)

    def cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            return float(sum(self._process.cpu_times()[:2])) if self._process else 0.0
        return 0.0


class Channel:
    """This process's end of a socket to a helper. It never blocks, which on Windows a pipe must."""

    def __init__(self) -> None:
        # Holding the helper's end too keeps a send from raising SIGPIPE when the helper is gone.
        self.socket, self.far_end = socket.socketpair()
        self.socket.setblocking(False)
        _channels.add(self)

    @property
    def open(self) -> bool:
        return self.socket.fileno() >= 0

    def close(self) -> None:
        for end in (self.socket, self.far_end):
            with suppress(OSError):
                end.close()


def _close_inherited_channels() -> None:
    """A forked child must neither write to its parent's helper nor keep it alive."""
    for channel in list(_channels):
        channel.close()


_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_channels)


class ListeningHelper(Helper):
    """A helper that accepts connections from this process, through its `Listener`."""

    def __init__(self, module: str, *arguments: object, variables: dict[str, str]) -> None:
        self.control = Channel()
        if sys.platform == "win32":
            super().__init__(module, *arguments, variables=variables, stdin=subprocess.PIPE)
            self._starter.stdin.write(self.control.far_end.share(self.pid))
            self._starter.stdin.close()
        else:
            super().__init__(module, *arguments, variables=variables, stdin=self.control.far_end)

    def connect(self) -> Channel:
        channel = Channel()
        if sys.platform == "win32":
            self.control.socket.sendall(channel.far_end.share(self.pid))
        else:
            socket.send_fds(self.control.socket, [b"."], [channel.far_end.fileno()])
        return channel


class Listener:
    """In a `ListeningHelper`, the source of its connections."""

    def __init__(self, timeout_s: float) -> None:
        if sys.platform == "win32":
            shared = sys.stdin.buffer.read()
            self._control, self._shared_bytes = socket.fromshare(shared), len(shared)
        else:
            self._control = socket.socket(fileno=os.dup(0))
        self._control.settimeout(timeout_s)

    def accept(self) -> socket.socket | None:
        """None if none comes in time. Raises an OSError once the other process has let go."""
        with suppress(TimeoutError):
            if sys.platform == "win32":
                shared = self._control.recv(self._shared_bytes)
                connection = socket.fromshare(shared) if shared else None
            else:
                descriptors = socket.recv_fds(self._control, 1, 1)[1]
                connection = socket.socket(fileno=descriptors[0]) if descriptors else None
            if connection is None:
                raise ConnectionResetError
            connection.setblocking(True)
            return connection
        return None
