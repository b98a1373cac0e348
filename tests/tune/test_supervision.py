"""Trials of scripts that need no torch: what they may do to files, and how they end."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil
import pytest

from fitprof.record.storage import InputError
from fitprof.tune import runner
from fitprof.tune.protocol import TrialConfig
from fitprof.tune.runner import Overrides, Runner
from tests.tune.scripts import files_here, survivors


def trial(code, limit_s=60, times=1, flags=()):
    command = [sys.executable, *flags, "-c", textwrap.dedent(code)]
    run = Runner(command, Path("tuning").resolve(), threading.Event())
    return [run(number, TrialConfig(), Overrides(), limit_s, 100) for number in range(times)][-1]


def test_no_file_that_was_there_changes_and_the_script_sees_its_own_writes():
    Path("out").mkdir()
    for name in ("a", "b", "c", "d", "e", "f", "g", "h", "out/i"):
        Path(name).write_text("mine")
    Path("link").symlink_to("h")
    before = files_here()
    attempt = trial(
        """
        import io, logging, os, shutil
        from pathlib import Path
        Path("a").write_text("new")
        with open("b", "a") as file:
            file.write("+")
        os.remove("c")
        Path("part").write_text("moved")
        os.replace("part", "d")
        os.rename("e", "e.bak")
        shutil.copy2("a", "f")
        os.close(os.open("g", os.O_WRONLY | os.O_TRUNC))
        logging.FileHandler("link", "w").close()
        shutil.rmtree("out")
        os.makedirs("out")
        Path("out/i").write_text("again")
        try:
            io.FileIO("h", "w")
        except PermissionError as error:
            print(error.strerror)
        names = ["a", "b", "d", "e.bak", "f", "g", "link", "out/i"]
        print([Path(name).read_text() for name in names], os.path.exists("c"), Path("e").exists())
        """,
        times=2,
    )
    assert attempt.last_lines == [
        "a trial may not change this file",
        "['new', 'mine+', 'moved', 'mine', 'new', '', '', 'again'] False False",
    ]
    assert files_here() == before


def test_a_download_serves_the_next_trial_and_its_folder_may_be_made_again():
    code = """
        import os
        os.makedirs("data/raw")
        print(os.path.exists("data/raw/set"))
        open("data/raw/part", "w").close()
        os.replace("data/raw/part", "data/raw/set")
        """
    assert trial(code, times=2).last_lines == ["True"]
    assert os.listdir("data/raw") == ["set"]


def test_a_huge_file_is_refused_for_writing_rather_than_copied():
    with open("huge", "wb") as file:
        file.truncate(2 << 30)
    assert "too large to copy" in trial("open('huge', 'r+b')").reason


@pytest.mark.parametrize(
    ("code", "status", "reason"),
    [
        ("raise KeyError('x')", "crashed", "it exited with code 1: KeyError: 'x'"),
        ("import os; os.abort()", "crashed", "it was ended by signal 6"),
        ("import os; os.kill(os.getpid(), 9)", "out of memory", "it was killed"),
        ("pass", "crashed", "it ended without calling"),
    ],
)
def test_an_ending_has_its_reason(code, status, reason):
    attempt = trial(code)
    assert attempt.status == status and attempt.reason.startswith(reason)


def test_a_hang_is_ended_with_all_that_it_started(monkeypatch, tmp_path):
    monkeypatch.setattr(runner, "_HUNG_AFTER_S", 1)
    code = """
        import signal, subprocess, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.run("setsid sleep 100 & env -i sleep 100 &", shell=True)
        print("started")
        time.sleep(100)
        """
    attempt = trial(code, limit_s=4)
    assert (attempt.status, attempt.last_lines) == ("hung", ["started"])
    assert survivors(tmp_path) == []


def test_a_trial_is_stopped_before_the_machine_runs_out_of_memory(monkeypatch):
    free = iter([8 << 30, 8 << 30, 1 << 20])
    monkeypatch.setattr("fitprof.host.free_memory_bytes", lambda: next(free))
    assert trial("import time; time.sleep(100)").status == "out of memory"


def test_a_python_without_fitprof_is_stopped_before_it_trains(tmp_path):
    Path("libtorch.so").write_text("x")
    code = "import mmap, time; f = open('libtorch.so', 'r+b'); m = mmap.mmap(f.fileno(), 1)"
    with pytest.raises(InputError, match="fitprof is not installed"):
        trial(f"{code}; time.sleep(100)", flags=["-S"])
    assert survivors(tmp_path) == []


def test_a_trial_ends_itself_when_fitprof_is_killed(tmp_path):
    code = "from fitprof.tune.inside import running_trial as t; open('up', 'w'); t().end('', None)"
    tuner = subprocess.Popen(["fitprof", "tune", "--", sys.executable, "-c", code])
    while not Path("up").exists():
        assert tuner.poll() is None
        time.sleep(0.05)
    [child] = psutil.Process(tuner.pid).children()
    tuner.send_signal(signal.SIGKILL)
    tuner.wait()
    deadline = time.monotonic() + 30
    while child in survivors(tmp_path):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--", sys.executable, "-c", "print('one'); 1/0"], "  one\n"),
        (["--", sys.executable, "-c", "print('token=abc')"], "without calling a Lightning"),
        (["--budget", "1", "--", "sleep", "100"], "budget ran out before Trainer.fit was called"),
        (["--", "no-such-program"], "cannot run no-such-program"),
        (["--budget", "soon", "--", "true"], "--budget takes a time"),
        (["--allow", "all", "--", "true"], "'rounding', 'batch'"),
        ([], "Missing argument"),
    ],
)
def test_a_command_that_cannot_be_tuned_exits_with_2(arguments, said):
    done = subprocess.run(["fitprof", "tune", *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr and "token=abc" not in done.stderr
