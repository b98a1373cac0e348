"""Forks the confined child, watches its time and memory, and collects its answer.

The fork is the bare system call. `os.fork` would run every library's fork handlers in the
training process, and those can abort it (libfabric) or deadlock it (OpenBLAS beside a thread).
The child also has no exit signal, so that the user's SIGCHLD handler and `os.wait` never see it.
"""

import ctypes
import mmap
import os
import random
import select
import signal
import struct
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from fitprof import host
from fitprof.analysis.units import size
from fitprof.estimator.isolation import confinement, seccomp
from fitprof.estimator.isolation.confinement import Confinement
from fitprof.private.names import Unsupported
from fitprof.private.python_api import fork_with
from fitprof.record.redact import describe

# Their network cards write to registered memory, which a fork would take from under them.
_FABRICS, _MPI = ("libfabric", "libpsm"), ("libmpi", "libopen-pal")
_NOT_CONFINED = 97  # the exit code of a child that could not be cut off
_LONGEST_IDLE_S = 5.0
_MOST_MEMORY_BYTES = 4 << 30
_POLL_S = 0.02
_REAP_S = 5.0
_ANY_CHILD = 0x40000000  # __WALL: also one without an exit signal
_HEADER = struct.Struct("?Q")  # whether the work succeeded, and the length of what follows


class NoChild(RuntimeError):
    """No child can be started here. The message says why."""


class ChildFailed(RuntimeError):
    """The child gave no answer. The message says why."""


class OutOfTime(ChildFailed):
    """The child was killed at its deadline."""


class KilledForMemory(ChildFailed):
    """The child was killed for its memory, so its work must not be tried in this process."""


def run_in_child(work: Callable[[], bytes], deadline: float) -> bytes:
    """What `work` returns in a confined child. `deadline` is by `time.monotonic`."""
    architecture = seccomp.architecture()
    if architecture is None:
        raise NoChild("fitprof can confine a child process only on Linux, on x86-64 or ARM64")
    if library := _library_against_forking():
        raise NoChild(f"the library {library} is loaded, which makes a fork unsafe")
    with ExitStack() as undo:
        null, (reading, writing) = os.open(os.devnull, os.O_RDWR), os.pipe()
        for descriptor in (null, reading, writing):
            undo.callback(os.close, descriptor)
        confining = Confinement(architecture, null, writing)
        serve = partial(_serve, work, confining, writing, random.getstate())
        # In the child they stay blocked, so no handler of the user's ever runs there.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            pid = _fork(architecture, confining)
            if not pid:
                serve()
            child = _Child(pid, reading)
            undo.callback(child.end)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return child.answer(deadline)


def _library_against_forking() -> str | None:
    """MPI counts only once it is in use: NVIDIA's builds of torch load it in any case."""
    paths = {mapping.path.rpartition("/")[2]: mapping.path for mapping in confinement.mappings()}
    in_use = {_mpi_in_use(path) for name, path in paths.items() if name.startswith("libmpi")}
    against = _FABRICS if in_use - {None} == {False} else _FABRICS + _MPI
    return next((name for name in paths if name.startswith(against)), None)


def _mpi_in_use(path: str) -> bool | None:
    """None if that library cannot tell."""
    with suppress(OSError, AttributeError):
        flag = ctypes.c_int()
        ctypes.CDLL(path, os.RTLD_NOLOAD).MPI_Initialized(ctypes.byref(flag))
        return bool(flag.value)
    return None


def _fork(architecture: seccomp.Architecture, confining: Confinement) -> int:
    libc = ctypes.PyDLL(None, use_errno=True)
    clone = map(ctypes.c_long, [seccomp.CLONE[architecture.column], 0, 0, 0, 0, 0])
    give_up = partial(libc["_exit"], _NOT_CONFINED)
    try:
        pid = fork_with(partial(libc.syscall, *clone), confining.cuts(libc), give_up)
    except Unsupported as error:
        raise NoChild(f"fitprof cannot fork on this Python: {error}") from None
    if pid < 0:
        raise NoChild(f"the system refused a fork ({os.strerror(ctypes.get_errno())})")
    return pid


def _serve(
    work: Callable[[], bytes], confining: Confinement, answers: int, state: tuple[object, ...]
) -> NoReturn:
    """The child's whole life. It must never return into the training loop."""
    try:
        succeeded, answer = False, b""
        try:
            confining.complete()
            random.setstate(state)  # Python seeds it anew in a child
            succeeded, answer = True, work()
        except confinement.AccessDenied as reach:
            answer = f"the step {reach}".encode()
        except BaseException as error:  # noqa: BLE001  # also the user's `sys.exit`
            answer = f"the child process failed with {describe(error)}".encode(errors="replace")
        with open(answers, "wb") as pipe:
            pipe.write(_HEADER.pack(succeeded, len(answer)) + answer)
    finally:
        os._exit(0)


class _Child:
    """A running child, as its parent sees it."""

    def __init__(self, pid: int, answers: int) -> None:
        self._pid, self._answers = pid, answers
        self._status: int | None = None
        self._ticks, self._worked_at = -1, time.monotonic()
        self._resident_at_first: int | None = None

    def answer(self, deadline: float) -> bytes:
        received, poller = bytearray(), select.poll()
        poller.register(self._answers, select.POLLIN)
        free_at_first = host.free_memory_bytes()
        while True:
            ended = self._ended()
            while poller.poll(0 if ended else 1000 * _POLL_S):
                received += os.read(self._answers, 1 << 20)
                if len(received) >= _HEADER.size:
                    succeeded, length = _HEADER.unpack_from(received)
                    if len(body := received[_HEADER.size :]) >= length:
                        if succeeded:
                            return bytes(body)
                        raise ChildFailed(body.decode())
            if ended:
                raise self._cause_of_death()
            if time.monotonic() > deadline:
                raise OutOfTime("it passed its time limit")
            self._check_use(free_at_first)

    def _check_use(self, free_at_first: int) -> None:
        fields = Path(f"/proc/{self._pid}/stat").read_bytes().rpartition(b")")[2].split()
        state, faults, ticks = fields[0], int(fields[7]), int(fields[11]) + int(fields[12])
        if state != b"S" or ticks != self._ticks:
            self._ticks, self._worked_at = ticks, time.monotonic()
        elif time.monotonic() - self._worked_at > _LONGEST_IDLE_S:
            raise ChildFailed("the step waits for another thread or process")
        self._resident_at_first = self._resident_at_first or int(fields[21])
        # Copying a page of the parent's shows only as a fault, and gVisor counts no faults.
        pages = max(faults, int(fields[21]) - self._resident_at_first)
        # That may overstate the child's memory, and so may what the host has lost.
        allowed = min(free_at_first // 2, _MOST_MEMORY_BYTES)
        if pages * mmap.PAGESIZE > allowed and free_at_first - host.free_memory_bytes() > allowed:
            raise KilledForMemory(f"the step took more than {size(allowed)} of the host's memory")

    def _ended(self) -> bool:
        if self._status is None:
            pid, status = os.waitpid(self._pid, os.WNOHANG | _ANY_CHILD)
            self._status = status if pid else None
        return self._status is not None

    def _cause_of_death(self) -> Exception:
        code = os.waitstatus_to_exitcode(self._status or 0)
        if code == _NOT_CONFINED:
            return NoChild("this system cannot confine a child process with a seccomp filter")
        if code == -signal.SIGKILL:
            return KilledForMemory(
                "the system killed the step's process, as it does for its memory"
            )
        if code == -signal.SIGSEGV:
            why = "the step writes to shared memory, or its native code cannot run in a child"
        else:
            why = f"the child process ended early ({signal.strsignal(-code) if code < 0 else code})"
        return ChildFailed(why)

    def end(self) -> None:
        with suppress(ChildProcessError):
            if not self._ended():
                os.kill(self._pid, signal.SIGKILL)
            give_up_at = time.monotonic() + _REAP_S  # a dead file system can hold up even a kill
            while not self._ended() and time.monotonic() < give_up_at:
                time.sleep(0.002)
