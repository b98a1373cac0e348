"""The layers that take a trial's writes in place of the user's files."""

import math
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fitprof.tune.files import mounts
from fitprof.tune.files.folders import Caches, Walk, named_by

_PROBE_S = 30.0
_WALK_S = 2.0
_MOST_OWNED_BYTES = 256 << 20
_LEAST_FREE_BYTES = 1 << 30
_LARGE_BYTES = 1 << 20
# With the path of a file in a folder, it changes both, and then writes to the working folder.
_PROBE = """
import os, shutil, sys, tempfile
open(sys.argv[1], "a").write("!")
shutil.rmtree(folder := os.path.dirname(sys.argv[1]))
os.mkdir(folder)
assert not os.listdir(folder), "a removed file comes back"
if sys.argv[2] == "True":
    tempfile.TemporaryFile(dir=".").close()
"""


class Unavailable(Exception):
    """This system gives no overlay. The message says why."""


class Overlay:
    """Runs commands on an overlay of all files, and keeps their downloads for the next one."""

    def __init__(self, command: Sequence[str], trials: Path) -> None:
        if sys.platform != "linux":
            raise Unavailable("it needs Linux")
        self._keeps_downloads, self._least_kept_bytes = True, [_LARGE_BYTES, math.inf]
        reasons = []
        # An upper layer cannot lie on a network's file system, or on another overlay.
        for parent in (tempfile.gettempdir(), "/var/tmp", trials, "/dev/shm"):
            try:
                self._open(Path(parent).resolve(), command, trials)
                return
            except subprocess.TimeoutExpired:
                raise Unavailable("mounting it hangs") from None
            except (OSError, Unavailable) as error:
                reasons.append(str(error))
        raise Unavailable(reasons[0])

    def _open(self, parent: Path, command: Sequence[str], trials: Path) -> None:
        self._store = Path(tempfile.mkdtemp(prefix="fitprof-overlay-", dir=parent))
        try:
            for name in mounts.LAYERS:
                (self._store / name).mkdir()
            self._own_foreign_paths(named_by(command), trials)
            self._probe(trials)
        except BaseException:
            self.close()
            raise
        self._least_free = min(_LEAST_FREE_BYTES, shutil.disk_usage(self._store).free // 4)

    def _probe(self, trials: Path) -> None:
        with tempfile.TemporaryDirectory(dir=trials) as name:
            file, shared = Path(name, "folder", "file"), Path(name, "shared")
            for folder in (file.parent, shared):
                folder.mkdir()
            file.write_text("kept")
            self._own(file)
            code = [sys.executable, "-ISc", _PROBE, str(file), str(os.access(".", os.W_OK))]
            done = subprocess.run(
                self.around(code, shared), capture_output=True, text=True, timeout=_PROBE_S
            )
            _remove(self._store / mounts.WRITTEN)
            _remove(self._mirrored(mounts.OWNED, Path(name)))
            if done.returncode or not file.exists() or file.read_text() != "kept":
                raise Unavailable((done.stderr.splitlines() or ["it let a write through"])[-1])

    def _own_foreign_paths(self, roots: list[Path], trials: Path) -> None:
        """In a user namespace, an overlay cannot change what has another owner or group.

        Nor anything below it. So stand-ins of the user's own go on top of such paths.
        """
        if not os.geteuid():
            return
        for folder in [
            *roots,
            *map(Path, (os.path.expanduser("~"), tempfile.gettempdir(), "/var/tmp")),
        ]:
            self._mirror(mounts.OWNED, (folder if folder.is_dir() else folder.parent).resolve())
        left_bytes = _MOST_OWNED_BYTES
        for path, found in Walk(roots, trials, _WALK_S):
            foreign = (found.st_uid, found.st_gid) != (os.geteuid(), os.getegid())
            if foreign and os.access(path, os.W_OK) and found.st_size <= left_bytes:
                left_bytes -= found.st_size
                self._own(Path(path))

    def _own(self, path: Path) -> None:
        with suppress(OSError):
            if stat.S_ISDIR(mode := path.lstat().st_mode):
                self._mirror(mounts.OWNED, path)
            elif stat.S_ISREG(mode):
                os.chown(
                    shutil.copy2(path, self._mirror(mounts.OWNED, path.parent)), -1, os.getegid()
                )

    def _mirrored(self, layer: str, path: Path) -> Path:
        return self._store / layer / path.relative_to("/")

    def _mirror(self, layer: str, folder: Path) -> Path:
        if (mirror := self._mirrored(layer, folder)).resolve() != mirror:
            raise NotADirectoryError(mirror)  # a link that a trial made leads to real files
        if not mirror.is_dir():
            self._mirror(layer, folder.parent)
            mirror.mkdir()
            with suppress(OSError):
                os.chown(mirror, -1, os.getegid())
                mirror.chmod(folder.stat().st_mode | stat.S_IRWXU)
        return mirror

    def around(self, command: Sequence[str], shared: Path) -> list[str]:
        """The command on the overlay. Only what it writes to `shared` is real."""
        return [sys.executable, "-IS", mounts.__file__, str(self._store), str(shared), *command]

    @property
    def marker(self) -> Path:
        """A file that only the processes on the overlay see."""
        return self._store / mounts.INSIDE

    def fills_the_disk(self) -> bool:
        return shutil.disk_usage(self._store).free < self._least_free

    def discard(self, set_up_until: float | None) -> None:
        """Drops a trial's writes. Given the end of its set-up, it keeps downloads and caches.

        A download is any new file of the first set-up. Later files may be checkpoints to resume.
        """
        caches = Caches()
        for written, path in self._written() if set_up_until else ():
            with suppress(OSError):
                early = written.lstat().st_ctime <= (set_up_until or 0)
                if str(path) in caches:
                    written.rename(self._mirror(mounts.CACHES, path.parent) / path.name)
                elif self._keeps_downloads and early and not os.path.lexists(path):
                    written.rename(self._mirror(mounts.DOWNLOADS, path.parent) / path.name)
        self._keeps_downloads &= not set_up_until
        _remove(self._store / mounts.WRITTEN)

    def _written(self) -> Iterator[tuple[Path, Path]]:
        """Each file that the trial wrote, and the path that it had there."""
        for link in (self._store / mounts.WRITTEN).glob(f"*/{mounts.MOUNT_POINT}"):
            for file in _files(upper := link.with_name(mounts.UPPER)):
                yield file, link.readlink() / file.relative_to(upper)

    def forget_downloads(self) -> bool:
        """For a script that refuses to find its own files: first small ones go, and then all.

        Returns whether there were any.
        """
        layer = self._store / mounts.DOWNLOADS
        while self._least_kept_bytes:
            least = self._least_kept_bytes.pop(0)
            sizes: dict[Path, int] = {}
            for file in _files(layer):
                path = "/" / file.relative_to(layer)
                new = [each for each in (path, *path.parents) if not os.path.lexists(each)]
                for top in new[-1:]:
                    sizes[top] = sizes.get(top, 0) + file.lstat().st_size
            if small := [top for top, size in sizes.items() if size < least]:
                for top in small:
                    _remove(self._mirrored(mounts.DOWNLOADS, top))
                return True
        return False

    def close(self) -> None:
        _remove(self._store)


def _files(folder: Path) -> list[Path]:
    """With links, and without the devices that stand for removed files."""
    walked = os.walk(folder)
    paths = (Path(parent, name) for parent, folders, files in walked for name in folders + files)
    return [path for path in paths if path.is_symlink() or path.is_file()]


def _remove(path: Path) -> None:
    """The kernel and scripts leave folders that even their owner may not enter."""
    with suppress(OSError):
        if path.is_symlink() or not path.is_dir():
            path.unlink()
            return
        for parent, folders, _ in os.walk(path):
            for folder in (Path(parent, name) for name in folders):
                if not folder.is_symlink():
                    folder.chmod(stat.S_IRWXU)
    shutil.rmtree(path, ignore_errors=True)
