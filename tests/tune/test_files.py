"""What a trial may do to files, on an overlay and without one. These scripts need no torch."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import textwrap
from contextlib import closing
from pathlib import Path

import pytest

import fitprof
from fitprof.tune.files import overlay, protection
from tests.tune.scripts import files_here, runner

# It stands for a fit: the set-up has ended, and the trial has its figures.
TRAINS = """
from fitprof.record.parts import Setup
from fitprof.tune.inside import running_trial
from fitprof.tune.protocol import FitFacts, Measurement
import time
time.sleep(0.02); running_trial().training_begins(); time.sleep(0.02)
{during}
figures = dict.fromkeys(["training_s", "step_s", "first_s", "batches", "samples", "wait_share"], 1)
running_trial().report(Measurement(workload=FitFacts(setup=Setup()), length="", **figures))
"""
OPERATIONS = """
import ctypes, io, logging, mmap, os, shutil, sqlite3, subprocess, tempfile
from pathlib import Path
assert Path("b").read_text() == "mine" and os.path.exists("c")
Path("a").write_text("new")
with open("b", "a") as file:
    file.write("+")
os.remove("c")
with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
    file.write("moved")
os.replace(file.name, "d")
os.rename("e", "e.bak")
shutil.copy2("a", "f")
assert ctypes.CDLL(None).truncate(b"g", 1) == 0
logging.FileHandler("link", "w").close()
shutil.rmtree("out")
os.makedirs("out/deep")
Path("out/i").write_text("again")
Path("old").rename("older")
subprocess.run("echo -n shell > k; rm ../$OUTSIDE", shell=True, check=True)
with open("m", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
    memory[:1] = b"w"
with sqlite3.connect("scores.db") as db:
    db.execute("delete from scores")
Path("/dev/shm", os.environ["OUTSIDE"]).write_text("x")
names = ["a", "b", "d", "e.bak", "f", "g", "h", "out/i", "older/j", "k", "m"]
print(*(Path(name).read_text() for name in names), os.path.exists("c"), Path("e").exists())
"""


def python(code, during=""):
    return [sys.executable, "-c", textwrap.dedent(code) + TRAINS.format(during=during)]


@pytest.fixture(params=["as it is", "in a user namespace"])
def privileges(request, monkeypatch):
    if request.param != "as it is" and os.geteuid() == 0:
        around = overlay.Overlay.around
        without = ["setpriv", "--bounding-set=-sys_admin"]
        monkeypatch.setattr(overlay.Overlay, "around", lambda *given: without + around(*given))


@pytest.fixture
def no_overlay(monkeypatch):
    def refuse(*_):
        raise overlay.Unavailable("refused")

    monkeypatch.setattr(protection, "Overlay", refuse)


def test_no_file_changes_and_each_trial_sees_its_own_writes(privileges, tmp_path):
    for folder in ("out/deep", "old"):
        os.makedirs(folder)
    os.environ["OUTSIDE"] = name = f"{tmp_path.name}-{os.getpid()}"
    for each in (*"abcdefghkm", "out/i", "old/j", f"../{name}"):
        Path(each).write_text("mine")
    Path("link").symlink_to("h")
    with closing(sqlite3.connect("scores.db")) as db:
        db.executescript("create table scores(x); insert into scores values (1)")
    before = files_here()
    with runner(python(OPERATIONS), needs_overlay=True) as run:
        for attempt in (run(), run(), run()):
            said = "new mine+ moved mine new m  again mine shell wine False False"
            assert (attempt.status, attempt.last_lines) == ("measured", [said])
    assert files_here() == before and Path("..", name).exists() and Path("out/deep").is_dir()
    assert not Path("/dev/shm", name).exists()


def test_downloads_and_caches_serve_the_next_trial_and_checkpoints_do_not(privileges, tmp_path):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    code = """
        import os
        print([os.path.exists(name) for name in ("data/set", "cache/kernel", "last.ckpt")])
        os.makedirs("data", exist_ok=True)
        os.makedirs("empty")
        open("data/set", "a").close()
        """
    during = (
        "os.makedirs('cache', exist_ok=True); open('cache/kernel', 'w'); open('last.ckpt', 'w')"
    )
    with runner(python(code, during), needs_overlay=True) as run:
        seen = [run().last_lines for _ in range(3)]
        store = Path(run.files.marker).parent
    assert seen == [["[False, False, False]"], ["[True, True, False]"], ["[True, True, False]"]]
    assert os.listdir() == ["tuning"] and not store.exists()


def test_a_script_that_refuses_its_own_output_still_finds_its_download():
    code = """
        import os
        os.makedirs("run")
        open("run/config", "w").close()
        print(os.path.exists("data"))
        open("data", "wb").write(bytes(2 << 20))
        """
    with runner(python(code), needs_overlay=True) as run:
        assert [run().last_lines for _ in range(3)] == [["False"], ["True"], ["True"]]


def test_a_link_that_one_trial_left_leads_no_later_file_out(tmp_path):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    os.mkdir("mine")
    code = """
        import os
        if os.path.islink("cache/x"):
            os.remove("cache/x"), os.mkdir("cache/x"), open("cache/x/file", "w")
        else:
            os.mkdir("cache"), os.symlink(os.path.abspath("mine"), "cache/x")
        """
    with runner(python(code), needs_overlay=True) as run:
        assert [run().status, run().status] == ["measured"] * 2
    assert os.listdir("mine") == []


def test_a_trial_is_stopped_before_its_writes_fill_the_disk(monkeypatch):
    with runner([sys.executable, "-c", "import time; time.sleep(99)"], True) as run:
        usage = shutil.disk_usage(".")._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
        assert "filled the disk" in run().reason


ORDINARY_USER = """
import subprocess, sys
from pathlib import Path
from fitprof.tune.files.overlay import Overlay
shared = Path("trials/1").resolve()
shared.mkdir(parents=True)
files = Overlay(["sh"], shared.parent)
code = "id -u; echo new > theirs/file; echo new > theirs/more; echo new > ../beside; cat theirs/*"
subprocess.run(files.around(["sh", "-ec", code], shared), check=True)
files.close()
"""


@pytest.mark.skipif(
    os.geteuid() != 0 or not os.path.exists("/usr/bin/python3"), reason="needs to change its user"
)
def test_an_ordinary_user_works_in_a_folder_of_another_owner_and_group():
    with runner(["true"], needs_overlay=True), tempfile.TemporaryDirectory() as name:
        shutil.copytree(Path(fitprof.__file__).parent / "tune", Path(name, "fitprof/tune"))
        (theirs := Path(name, "project/theirs")).mkdir(parents=True)
        (theirs / "file").write_text("old")
        for path in (Path(name), theirs.parent, theirs, theirs / "file"):
            os.chown(path, 4321, 99)
            path.chmod(0o775)
        done = subprocess.run(
            ["/usr/bin/python3", "-Bc", ORDINARY_USER],
            cwd=theirs.parent,
            env={"PYTHONPATH": name, "PATH": os.defpath},
            user=1234,
            group=1234,
            extra_groups=[99],
            capture_output=True,
            text=True,
        )
        assert done.stdout.split() == ["1234", "new", "new"], done.stderr
        assert [each.read_text() for each in theirs.iterdir()] == ["old"]
        assert not Path(name, "beside").exists()


def test_a_python_that_starts_outside_the_overlay_is_guarded_and_the_user_is_told(monkeypatch):
    Path("mine").write_text("kept")
    with runner(python("open('mine', 'w')"), needs_overlay=True) as run:
        monkeypatch.setattr(overlay.Overlay, "around", lambda _, command, __: command)
        assert run().status == "changes files" and "starts Python outside" in run.said[0]
    assert Path("mine").read_text() == "kept"


@pytest.mark.parametrize(
    "code",
    [
        "open('out/mine', 'w')",
        "pathlib.Path('out/mine').write_text('')",
        "os.remove('out/mine')",
        "open('new', 'w'); os.replace('new', 'out/mine')",
        "os.rename('out', 'old')",
        "shutil.rmtree('out', ignore_errors=True)",
        "os.truncate('out/mine', 0)",
    ],
)
def test_without_an_overlay_python_is_stopped_before_its_change(code, no_overlay):
    os.mkdir("out")
    Path("out/mine").write_text("kept")
    with runner(python(f"import os, pathlib, shutil; {code}")) as run:
        attempt = run()
    assert attempt.status == "changes files" and attempt.reason.endswith(("out/mine", "/out"))
    assert Path("out/mine").read_text() == "kept"


def test_without_an_overlay_new_files_are_the_trials_own_and_are_listed(no_overlay):
    os.mkdir("empty")
    Path("mine").write_text("kept")
    code = "import os; open('mine', 'r+').read(); open('log', 'a').write('x')"
    with runner(python(code)) as run:
        assert [run().status, run().status] == ["measured"] * 2
        note = run.files.note()
    assert "the 1 file in" in note and "none differs" in note and "left in place: log." in note


def test_where_the_kernel_refuses_tune_says_so_first_and_stops_at_the_first_change():
    refusing = ["unshare", "-Ur", "sh", "-c"]
    refusing += ['echo 0 > /proc/sys/user/max_mnt_namespaces && exec "$@" 2> said', "sh"]
    if subprocess.run([*refusing, "true"]).returncode:
        refusing = ["sh", "-c", 'exec "$@" 2> said', "sh"]
    with closing(sqlite3.connect("scores.db")) as db:
        db.executescript("create table scores(x); insert into scores values (1)")
    code = "import sqlite3; sqlite3.connect('scores.db').executescript('delete from scores')"
    options = ["--json", "--tracking-uri", "nowhere://"]
    done = subprocess.run(
        [*refusing, "fitprof", "tune", *options, "--", *python(code)], stdout=subprocess.PIPE
    )
    result, said = json.loads(done.stdout), Path("said").read_text()
    assert said.index("no overlay") < said.index("trial 1") and done.returncode == 2
    assert (result["status"], len(result["trials"]), result["overlay"]) == ("unconfirmed", 1, False)
    assert result["changed_files"] == [os.path.abspath("scores.db")]
    assert "scores.db changed" in result["reason"] and "scores.db changed" in result["notes"][-1]
