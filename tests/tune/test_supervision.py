"""How trials end, of scripts that need no torch."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from fitprof.record.storage import InputError
from fitprof.tune import process_tree, runner
from tests.tune import scripts
from tests.tune.scripts import survivors


def trial(code, limit_s=60, flags=()):
    with scripts.runner([sys.executable, *flags, "-c", textwrap.dedent(code)]) as run:
        return run(limit_s=limit_s)


@pytest.mark.parametrize(
    ("code", "status", "reason"),
    [
        ("raise KeyError('x')", "crashed", "it exited with code 1: KeyError: 'x'"),
        ("import os; os.abort()", "crashed", "it was ended by signal 6"),
        ("import os; os.kill(os.getpid(), 9)", "out of memory", "it was killed"),
        ("pass", "crashed", "it ended without training"),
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


def test_a_slow_listing_of_processes_is_not_taken_for_a_missing_fitprof(monkeypatch):
    def slowly(root, folder):
        while not (folder / "attached").exists():
            time.sleep(0.01)
        return True

    monkeypatch.setattr(process_tree, "has_loaded_torch", slowly)
    with scripts.runner(["sh", "-c", f"sleep 0.5; {sys.executable} -c pass"]) as run:
        assert run().reason == "it ended without training"


def test_a_trial_ends_itself_when_fitprof_is_killed(tmp_path):
    code = "from fitprof.tune.inside import running_trial as t; t().heartbeat(1); t().report(None)"
    command = ["fitprof", "tune", "--", sys.executable, "-c", code]
    tuner = subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)})
    while not list(Path().glob("fitprof_logs/*/trials/01/heartbeat")):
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
        (["--", sys.executable, "-c", "print('token=abc')"], "without training"),
        (["--budget", "1", "--", "sleep", "100"], "budget ran out before the training began"),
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
