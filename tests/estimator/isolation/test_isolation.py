"""The child can change nothing outside itself. Many attempts are in C, past Python's hooks."""

import ctypes
import mmap
import multiprocessing
import os
import re
import socket
import sqlite3
import subprocess
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import fitprof
from fitprof.estimator.isolation import child, seccomp
from fitprof.estimator.isolation.child import ChildFailed, NoChild, OutOfTime, run_in_child
from tests.training import python, run

pytestmark = pytest.mark.skipif(seccomp.architecture() is None, reason="needs Linux")
libc = ctypes.CDLL(None)


def confined(work, seconds=60):
    try:
        return run_in_child(lambda: repr(work()).encode(), time.monotonic() + seconds).decode()
    except ChildFailed as failure:
        return failure


def tree():
    return {
        path: (path.read_bytes() if path.is_file() else None, path.stat()[:3], path.stat().st_mtime)
        for path in Path().rglob("*")
    }


CHANGES_TO_FILES = {
    "append": lambda: Path("kept").open("a").write("x"),  # noqa: SIM115
    "create": lambda: libc.creat(b"new", 0o644),
    "open for writing": lambda: libc.write(libc.open(b"kept", os.O_WRONLY), b"xx", 2),
    "truncate on opening": lambda: libc.open(b"kept", os.O_RDONLY | os.O_TRUNC),
    "truncate": lambda: libc.truncate(b"kept", 0),
    "unlink": lambda: libc.unlink(b"kept"),
    "rename": lambda: libc.rename(b"kept", b"moved"),
    "mkdir": lambda: libc.mkdir(b"folder", 0o755),
    "link": lambda: libc.symlink(b"kept", b"link"),
    "chmod": lambda: libc.chmod(b"kept", 0),
    "utime": lambda: os.utime("kept", (0, 0)),
    "sqlite": lambda: sqlite3.connect("new.db").execute("create table t(x)"),
    "shell": lambda: libc.system(b"touch new"),
    "subprocess": lambda: subprocess.run(["touch", "new"]),
}


@pytest.mark.parametrize("change", CHANGES_TO_FILES)
def test_no_file_changes(change):
    Path("kept").write_text("text")
    before = tree()
    confined(CHANGES_TO_FILES[change])
    assert tree() == before


def test_open_files_keep_their_content_and_their_position():
    Path("data").write_bytes(b"0123456789")
    with open("data", "rb", buffering=0) as data, open("log", "w") as log:
        data.read(2)
        log.write("buffered ")
        seen = confined(lambda: (log.write("child"), log.flush(), data.read(3))[2])
        assert (seen, data.read(3)) == ("b'234'", b"234")
    assert Path("log").read_text() == "buffered "


def test_pipes_and_sockets_lose_and_gain_nothing():
    ours, theirs = multiprocessing.Pipe()
    theirs.send("first")
    os.mkfifo("fifo")
    fifo = os.open("fifo", os.O_RDWR)
    os.write(fifo, b"item")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        assert isinstance(confined(lambda: (ours.send("child"), ours.recv())), ChildFailed)
        assert "pipe" in str(confined(Path("fifo").read_bytes))
        address = server.getsockname()
        assert "network" in str(confined(lambda: socket.create_connection(address)))
        assert confined(lambda: libc.socket(socket.AF_INET, socket.SOCK_STREAM, 0)) == "-1"
        with pytest.raises(BlockingIOError):
            server.accept()
    assert (theirs.poll(), ours.recv(), os.read(fifo, 9)) == (False, "first", b"item")
    os.close(fifo)


def test_shared_memory_keeps_its_values():
    counter, large = multiprocessing.Value("i", 7), mmap.mmap(-1, 8 << 20)
    mapped = np.memmap("mapped", np.uint8, "w+", shape=16)

    def count():
        with counter.get_lock():
            counter.value += 1
        return counter.value

    assert confined(count) == "8"
    assert "shared memory" in str(confined(lambda: large.write(b"x")))
    assert "shared memory" in str(confined(lambda: mapped.fill(1)))
    assert (counter.value, large[0], mapped.sum()) == (7, 0, 0)


def test_no_signal_or_fork_handler_runs_in_the_parent():
    script = """
        import ctypes, os, signal, time
        from fitprof.estimator.isolation.child import run_in_child

        calls, libc, parent = [], ctypes.CDLL(None), os.getpid()
        for number in (signal.SIGUSR1, signal.SIGCHLD):
            signal.signal(number, lambda *_: calls.append("signal"))
        os.register_at_fork(
            before=lambda: calls.append("before"), after_in_child=lambda: os.mkdir("made")
        )
        libc["__register_atfork"](libc.abort, libc.abort, libc.abort, None)
        work = lambda: str(libc.kill(parent, signal.SIGUSR1)).encode()
        print(run_in_child(work, time.monotonic() + 60), calls, os.listdir())
    """
    assert python("-c", textwrap.dedent(script)).stdout == "b'-1' [] []\n"


def test_the_time_limit_is_a_kill_and_leaves_no_process():
    before = psutil.Process().children()
    assert isinstance(confined(lambda: libc.sleep(1000), seconds=0.2), OutOfTime)
    assert psutil.Process().children() == before


def test_a_child_that_waits_for_a_thread_that_is_gone_is_ended_early(monkeypatch):
    monkeypatch.setattr(child, "_LONGEST_IDLE_S", 0.2)
    assert "waits for another thread" in str(confined(threading.Event().wait, seconds=200))


def without_faults(path, read=Path.read_bytes):
    """A process's figures as gVisor gives them."""
    name, _, rest = read(path).rpartition(b")")
    fields = rest.split()
    return name + b") " + b" ".join([*fields[:7], b"0", *fields[8:]])


@pytest.mark.parametrize("counts_faults", [True, False])
def test_a_child_that_takes_much_memory_is_killed(monkeypatch, counts_faults):
    monkeypatch.setattr(child, "_MOST_MEMORY_BYTES", 200 << 20)
    if not counts_faults:
        monkeypatch.setattr(Path, "read_bytes", without_faults)

    def hoard():
        kept = [b"x" * (10 << 20) for _ in range(200)]
        time.sleep(3)
        return len(kept)

    assert "more than 200" in str(confined(hoard))


@pytest.mark.parametrize("entry", [fitprof.estimate, fitprof.plan])
def test_a_step_that_was_killed_for_its_memory_is_not_run_again_here(monkeypatch, entry):
    monkeypatch.setattr(child, "_MOST_MEMORY_BYTES", 200 << 20)
    calls = []

    class Hoarding(torch.nn.Linear):
        def forward(self, x):
            calls.append([b"x" * (10 << 20) for _ in range(200)] and time.sleep(3))
            return super().forward(x)

    with pytest.raises(ValueError, match="more than 200"):
        entry(Hoarding(2, 2), torch.ones(1, 2))
    assert calls == []


@pytest.mark.parametrize("kept", ["file", "shared memory"])
def test_what_another_thread_keeps_is_dropped_only_once_the_child_is_cut_off(kept):
    local, ready, stop, shared = (
        threading.local(),
        threading.Event(),
        threading.Event(),
        mmap.mmap(-1, 8),
    )

    class Releasing:
        def __del__(self):
            shared[0] += 1

    def hold():
        with open("log", "w") as local.file:
            local.file.write("once")
            local.other = Releasing() if kept == "shared memory" else None
            ready.set(), stop.wait()

    thread = threading.Thread(target=hold)
    thread.start(), ready.wait()
    answer, meanwhile = confined(lambda: 1), shared[0]
    stop.set(), thread.join()
    assert (Path("log").read_text(), meanwhile) == ("once", 0)
    assert answer == "1" if kept == "file" else "shared memory" in str(answer)


def test_pythons_fork_handlers_reach_no_file_and_print_nothing():
    script = """
        import os, threading, time
        from fitprof.estimator.isolation.child import run_in_child

        lock, log = threading.RLock(), open("log", "wb", buffering=0)
        os.register_at_fork(before=lock.acquire, after_in_child=lock.release)  # as h5py does
        os.register_at_fork(after_in_child=lambda: (log.write(b"child"), os.write(1, b"child")))
        print(run_in_child(lambda: b"done", time.monotonic() + 60), os.path.getsize("log"))
    """
    done = python("-c", textwrap.dedent(script))
    assert (done.stdout, done.stderr) == ("b'done' 0\n", "")


def test_nothing_runs_in_a_child_that_cannot_be_confined(monkeypatch):
    monkeypatch.setattr(seccomp, "program", lambda _: b"no filter")
    with pytest.raises(NoChild, match="cannot confine"):
        confined(lambda: os.mkdir("made"))
    assert not os.listdir()


def test_mpi_forbids_the_fork_only_once_it_is_in_use():
    source = "int on; void MPI_Init() { on = 1; } void MPI_Initialized(int *flag) { *flag = on; }"
    run("cc", "-shared", "-fPIC", "-o", "libmpi.so.40", "-xc", "-", input=source)
    script = """
        import ctypes, shutil, time
        from fitprof.estimator.isolation.child import run_in_child

        mpi = ctypes.CDLL("./libmpi.so.40")
        ctypes.CDLL(shutil.copy("libmpi.so.40", "./libopen-pal.so.40"))
        for _ in range(2):
            print(run_in_child(lambda: b"forked", time.monotonic() + 60), flush=True)
            mpi.MPI_Init()
    """
    done = python("-c", textwrap.dedent(script), code=1)
    assert done.stdout == "b'forked'\n" and "makes a fork unsafe" in done.stderr


def test_it_forks_beside_busy_threads():
    stop, matrix = threading.Event(), np.ones((200, 200))

    def work():
        while not stop.is_set():
            sum(range(1000)), matrix @ matrix

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        assert [confined(lambda: 1) for _ in range(5)] == ["1"] * 5
    finally:
        stop.set()


def test_it_does_not_fork_beside_a_library_that_forbids_it():
    Path("libfabric.so.1").write_bytes(b"x")
    with (
        open("libfabric.so.1", "rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ),
        pytest.raises(NoChild, match="libfabric"),
    ):
        confined(lambda: 1)


def test_the_filters_numbers_are_the_kernels():
    headers = {0: "x86_64-linux-gnu/asm/unistd_64.h", 1: "asm-generic/unistd.h"}
    words = seccomp._ALLOWED.split()
    for column, header in headers.items():
        if not Path("/usr/include", header).exists():
            pytest.skip("needs the kernel's headers")
        text = Path("/usr/include", header).read_text()
        known = dict(re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", text))
        known.setdefault("newfstatat", known.get("fstatat"))
        ours = {name: n for name, n in zip(words[::3], words[1 + column :: 3]) if n != "-"}
        assert ours.items() <= known.items()
