"""Runs a command in a mount namespace in which no write reaches a real file.

    python -I -S mounts.py STORE SHARED COMMAND...

The new root has only overlays, read-only mounts, the kernel's own folders, and the folder SHARED.
It runs as a script, since a process with threads cannot enter a user namespace.
"""

import ctypes
import os
import re
import shutil
import signal
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

# In STORE, beneath a trial's writes. Each mirrors absolute paths.
CACHES, DOWNLOADS, OWNED = LAYERS = ("caches", "downloads", "owned")
WRITTEN = "written"  # a numbered folder for each overlay, with these two in it
UPPER, MOUNT_POINT = "upper", "mount_point"
INSIDE = "inside"  # all that the command sees of STORE
REFUSED = 125  # the exit code if the command was not started

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _RECURSIVE, _UNBINDABLE, _PRIVATE = 0x1000, 0x4000, 0x20000, 0x40000
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, _DETACH = 442, -100, 0x8000, 2
_KERNELS = ("/proc", "/sys", "/dev")
_SHARED_MEMORY = "/dev/shm"
_MOST_COPIED_BYTES = 64 << 20


def _call(name: str, *arguments: object) -> None:
    encoded = (os.fsencode(a) if isinstance(a, str | Path) else a for a in arguments)
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*encoded):
        raise OSError(number := ctypes.get_errno(), f"{name}: {os.strerror(number)}")


def _mount(source: str | Path, target: str | Path, kind: str, flags: int, options: str) -> None:
    _call("mount", source, target, kind, ctypes.c_ulong(flags), options)


def _enter_namespace() -> bool:
    """Returns whether this process has the machine's own root privileges."""
    with suppress(OSError):
        _call("unshare", _NEW_MOUNTS)
        return Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]
    (waits, entered), parent = os.pipe(), os.getpid()
    if not (mapper := os.fork()):  # only from outside can root keep its access to others' files
        try:
            os.close(entered)
            os.read(waits, 1)
            _map_ids(Path(f"/proc/{parent}"))
        finally:
            os._exit(0)
    try:
        _call("unshare", _NEW_MOUNTS | _NEW_USER)
    finally:
        os.close(entered)
        os.waitpid(mapper, 0)
    return False


def _map_ids(process: Path) -> None:
    """Each id stands for itself: all of them if that is allowed, and else the user's own."""
    for name, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        ranges = map(str.split, _lines(f"/proc/self/{name}"))
        try:
            (process / name).write_text("".join(f"{id} {id} {n}\n" for id, _, n in ranges))
        except OSError:
            if name == "gid_map":
                (process / "setgroups").write_text("deny")
            (process / name).write_text(f"{own} {own} 1")


def _lines(file: str) -> list[str]:
    return os.fsdecode(Path(file).read_bytes()).split("\n")[:-1]


def _mount_points() -> set[str]:
    escaped = (line.split(" ")[4] for line in _lines("/proc/self/mountinfo"))
    return {re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), each) for each in escaped}


def _sockets() -> set[str]:
    names = (line.split(None, 7)[7:] for line in _lines("/proc/net/unix"))
    return {os.path.realpath(name[0]) for name in names if name and name[0].startswith("/")}


def _is_below(path: str, folder: str) -> bool:
    return path != folder and path.startswith(folder.rstrip("/") + "/")


class _Root:
    """The command's file system, while it is put together."""

    def __init__(self, store: Path, privileged: bool) -> None:
        self._mounts, self._written, self._numbers = _mount_points(), store / WRITTEN, count()
        self._copied_bytes = 0
        # Only with privileges can an overlay rename a folder that was there before.
        self._options = "volatile,index=off,metacopy=off,"
        self._options += "redirect_dir=on" if privileged else "userxattr"
        self.path, self._kept, self._empty = (self._folder(n) for n in ("root", "kept", "empty"))
        _mount("none", "/", "", _RECURSIVE | _PRIVATE, "")
        _mount(self.path, self.path, "", _BIND, "")
        _mount("none", self.path, "", _UNBINDABLE, "")
        # No lower layer may lie inside another, so these become a file system of their own.
        layers = ":".join(_by_descriptor(store / name) for name in LAYERS)
        marks = "" if privileged else ",userxattr"
        _mount("overlay", self._kept, "overlay", 0, f"lowerdir={layers}{marks}")

    def _folder(self, name: str) -> str:
        (folder := self._written / name).mkdir(parents=True)
        return str(folder)

    def cover(self, path: str) -> None:
        """Shows a file or a folder, with all that is mounted below it."""
        below = {each for each in self._mounts if _is_below(each, path)}
        parts = [each for each in below if not any(_is_below(each, other) for other in below)]
        if path in _KERNELS:
            self.bind(path)
            return
        if not os.path.isdir(path):
            self._show_file(path)
        elif os.statvfs(path).f_flag & os.ST_RDONLY:
            self.bind(path, read_only=True)
        else:
            try:
                self._overlay(path, path)
            except OSError:  # without privileges, for every folder that has a mount below it
                parts = self._split(path, bool(below)) or parts
        for part in parts:
            # What cannot be shown is then empty or read-only.
            with suppress(OSError):
                self.cover(part)

    def _split(self, folder: str, has_mounts: bool) -> list[str]:
        """Returns the entries that are still to be covered."""
        try:
            entries = list(os.scandir(folder)) if has_mounts else []
        except OSError:
            entries = []
        if not (entries and os.access(folder, os.W_OK)):
            self.bind(folder, read_only=True)
            return [each.path for each in entries if each.is_dir(follow_symlinks=False)]
        self._overlay(folder, self._empty)
        for entry in entries:
            with suppress(FileExistsError):
                if entry.is_symlink():
                    os.symlink(os.readlink(entry), self.path + entry.path)
                elif entry.is_dir():
                    os.mkdir(self.path + entry.path)
                else:
                    Path(self.path + entry.path).touch()
        return [entry.path for entry in entries if not entry.is_symlink()]

    def _show_file(self, path: str) -> None:
        """An overlay takes only folders. So a small file is copied, and a large one read-only."""
        size = os.stat(path).st_size
        fits = self._copied_bytes + size <= _MOST_COPIED_BYTES
        if fits and os.path.isfile(path) and os.access(path, os.W_OK):
            with suppress(OSError):
                shutil.copy2(path, self.path + path)
                self._copied_bytes += size
                return
        self.bind(path, read_only=True)

    def _overlay(self, path: str, lower: str, layer: str | None = None) -> None:
        layer = layer or self._folder(str(next(self._numbers)))
        upper, work, found = Path(layer, UPPER), Path(layer, "work"), os.stat(path)
        upper.mkdir()
        work.mkdir()
        upper.chmod(found.st_mode | 0o700)
        with suppress(OSError):
            os.chown(upper, found.st_uid, found.st_gid)
        Path(layer, MOUNT_POINT).symlink_to(path)
        lowers = [self._kept + path] * os.path.isdir(self._kept + path) + [lower]
        options = f"lowerdir={':'.join(map(_by_descriptor, lowers))},{self._options}"
        options += f",upperdir={_by_descriptor(upper)},workdir={_by_descriptor(work)}"
        try:
            _mount("overlay", self.path + path, "overlay", 0, options)
        finally:
            for number in re.findall(r"/fd/(\d+)", options):
                os.close(int(number))

    def cover_shared_memory(self) -> None:
        """Its writes stay in memory, and within its size, since workers send batches through it."""
        layer, size = self._folder("memory"), shutil.disk_usage(_SHARED_MEMORY).free
        _mount("tmpfs", layer, "tmpfs", 0, f"size={max(size, 1 << 20)}")
        self._overlay(_SHARED_MEMORY, _SHARED_MEMORY, layer)

    def bind(self, path: str, read_only: bool = False) -> None:
        _mount(path, self.path + path, "", _BIND | _RECURSIVE, "")
        if read_only:
            attributes, target = (ctypes.c_uint64 * 4)(1), self.path + path
            size = ctypes.c_size_t(ctypes.sizeof(attributes))
            try:
                _call("syscall", _MOUNT_SETATTR, _AT_CWD, target, _AT_RECURSIVE, attributes, size)
            except OSError as error:  # it is writable now, so nothing may go on
                raise RuntimeError(f"{path} cannot be made read-only: {error.strerror}") from None


def _by_descriptor(folder: str | Path) -> str:
    """A name without the commas and colons that would end a mount's option."""
    return f"/proc/self/fd/{os.open(folder, os.O_PATH)}"


def confine(store: Path, shared: str) -> None:
    here = os.getcwd()
    root = _Root(store, _enter_namespace())
    root.cover("/")
    if os.path.isdir(_SHARED_MEMORY):
        root.cover_shared_memory()
    for socket in _sockets():  # through an overlay, no server's socket answers
        with suppress(OSError):
            if Path(socket).is_socket():
                root.bind(socket, read_only=True)
    _mount("tmpfs", root.path + str(store), "tmpfs", 0, "size=4k")
    Path(root.path + str(store), INSIDE).touch()
    root.bind(shared)
    os.chdir(root.path)
    _call("pivot_root", ".", ".")
    _call("umount2", ".", _DETACH)
    os.chdir(here)


if __name__ == "__main__":
    try:
        confine(Path(sys.argv[1]), sys.argv[2])
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python, and so by what it starts
            signal.signal(ignored, signal.SIG_DFL)
        os.execvp(sys.argv[3], sys.argv[3:])
    except (OSError, RuntimeError) as error:
        print(getattr(error, "strerror", error), file=sys.stderr)
        sys.exit(REFUSED)
