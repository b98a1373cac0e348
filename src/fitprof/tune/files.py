"""Keeps a trial from changing the files that were there before the tuning.

A write to such a file goes to a copy in the trial's scratch folder, and later reads find the
copy. A removal only hides it. New files are made as asked, so that a download or a cache serves
the next trial. An audit hook refuses what gets past the replaced functions.
"""

import builtins
import errno
import hashlib
import io
import os
import shutil
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

from fitprof.private.python_api import rebind_pathlib

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_APPEND
_SYSTEM = ("/dev/", "/proc/", "/sys/")
_MOST_COPIED_BYTES = 1 << 30
_open, _lstat, _remove = open, os.lstat, os.remove


def _key(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:32]


def created_paths(records: Path) -> list[Path]:
    """What the trials have made, and is still there."""
    paths = (Path(os.fsdecode(record.read_bytes())) for record in records.iterdir())
    return sorted(path for path in paths if path.is_absolute() and os.path.lexists(path))


def _mode(path: str) -> int:
    """0 for what does not exist."""
    try:
        return _lstat(path).st_mode
    except (OSError, ValueError):
        return 0


def _absolute(path: Any) -> str | None:
    """None for a descriptor or a stream."""
    named = isinstance(path, str | bytes | os.PathLike)
    return os.path.abspath(os.fsdecode(path)) if named else None


class Overlay:
    """The trial's view of the files."""

    def __init__(self, scratch: Path, records: Path) -> None:
        self._scratch, self._records = str(scratch), str(records)
        self._free = (*_SYSTEM, os.path.realpath(records.parent) + os.sep)
        self._moved: dict[str, str] = {}
        self.training = False

    def install(self) -> None:
        """For a trial only: nothing puts these back."""
        builtins.open = io.open = _replacement(_open, self._open)
        os.open = _replacement(os.open, self._open_descriptor)
        os.mkdir = _replacement(os.mkdir, self._make_folder)
        shutil.rmtree = _replacement(shutil.rmtree, self._remove)
        for names, method in (
            (("stat", "lstat", "access"), self._look),
            (("truncate", "chmod", "utime"), self._alter),
            (("remove", "unlink", "rmdir"), self._remove),
            (("rename", "replace"), self._rename),
            (("symlink", "link"), self._link),
        ):
            for name in names:
                setattr(os, name, _replacement(getattr(os, name), method))
        rebind_pathlib()
        sys.addaudithook(self._refuse)

    def divert_saves(self, name: str, keyword: str, module: Any) -> None:
        """For a function that writes weights from native code, to its second argument."""
        original = getattr(module, name)

        def save(weights: Any, *rest: Any, **options: Any) -> Any:
            target = rest[0] if rest else options.pop(keyword)
            # Whatever is saved during the fit is a checkpoint.
            diverted = self._divert(target) if self.training else self._for_writing(target, False)
            return original(weights, diverted, *rest[1:], **options)

        setattr(module, name, update_wrapper(save, original))

    def _is_users(self, path: str) -> bool:
        """Whether this very entry was there before. A link is not followed."""
        mode = _mode(path)
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode)):
            return False
        return not path.startswith(self._free) and not _mode(self._record(path))

    def _record(self, path: str) -> str:
        return os.path.join(self._records, _key(_entry(path)))

    def _claim(self, path: str) -> None:
        if not _mode(path) and not path.startswith(self._free):
            with suppress(OSError), _open(self._record(path), "wb") as record:
                record.write(os.fsencode(_entry(path)))

    def _seen(self, path: Any) -> Any:
        return self._moved.get(_absolute(path) or "", path) if self._moved else path

    def _divert(self, path: Any) -> Any:
        if (name := _absolute(path)) is None:
            return path
        copy = os.path.join(self._scratch, f"{_key(name)}{os.path.splitext(name)[1]}")
        return self._moved.setdefault(name, copy)

    def _for_writing(self, path: Any, keeps_content: bool, appends: bool = False) -> Any:
        name = _absolute(path)
        if name is None or name in self._moved or name.startswith(self._free):
            return self._seen(path)
        real = os.path.realpath(name)
        if not (stat.S_ISREG(_mode(real)) and self._is_users(real)):
            self._claim(real)
            return path
        large = _lstat(real).st_size > _MOST_COPIED_BYTES
        if keeps_content and large and not appends:
            reason = (
                "a trial may not change this file, and it is too large to copy. Open it to read"
            )
            raise PermissionError(errno.EACCES, reason, name)
        with _open(real, "rb") as source, _open(self._divert(name), "wb") as copy:
            if keeps_content and not large:
                shutil.copyfileobj(source, copy)
        return self._divert(name)

    def _open(self, original: Any, /, file: Any, mode: str = "r", *rest: Any, **more: Any) -> Any:
        if more.get("opener") is None:  # an opener goes through os.open
            writes = any(letter in mode for letter in "wax+")
            keeps = "w" not in mode and "x" not in mode
            file = self._for_writing(file, keeps, "a" in mode) if writes else self._seen(file)
        return original(file, mode, *rest, **more)

    def _open_descriptor(
        self, original: Any, /, path: Any, flags: int, *rest: Any, **more: Any
    ) -> Any:
        if more.get("dir_fd") is None:
            keeps, appends = not flags & os.O_TRUNC, bool(flags & os.O_APPEND)
            writes = flags & (_WRITES | os.O_CREAT)
            path = self._for_writing(path, keeps, appends) if writes else self._seen(path)
        return original(path, flags, *rest, **more)

    def _look(self, original: Any, /, path: Any, *rest: Any, **more: Any) -> Any:
        return original(self._seen(path) if more.get("dir_fd") is None else path, *rest, **more)

    def _alter(self, original: Any, /, path: Any, *rest: Any, **more: Any) -> Any:
        return original(self._for_writing(path, True), *rest, **more)

    def _make_folder(self, original: Any, /, path: Any, *rest: Any, **more: Any) -> None:
        if more.get("dir_fd") is None and (name := _absolute(path)):
            hidden = self._moved.pop(name, None) if stat.S_ISDIR(_mode(name)) else None
            if hidden or (stat.S_ISDIR(_mode(name)) and _mode(self._record(name))):
                return  # the script has not seen this folder, or an earlier trial made it
            self._claim(name)
        original(path, *rest, **more)

    def _link(self, original: Any, /, src: Any, dst: Any, *rest: Any, **more: Any) -> None:
        if original.__name__ == "symlink":  # a hard link is the user's file by another name
            self._claim(_absolute(dst) or "")
        original(src, self._seen(dst), *rest, **more)

    def _remove(self, original: Any, /, path: Any, *rest: Any, **more: Any) -> None:
        name = _absolute(path) if more.get("dir_fd") is None else None
        if name and name not in self._moved and self._is_users(name):
            self._divert(name)
        else:
            original(self._seen(path) if name else path, *rest, **more)

    def _rename(self, original: Any, /, src: Any, dst: Any, **more: Any) -> None:
        source, target = _absolute(src), _absolute(dst)
        if not source or not target or any(value is not None for value in more.values()):
            original(src, dst, **more)
        elif source not in self._moved and self._is_users(source):
            self._divert(source)
            with suppress(FileNotFoundError):
                _remove(self._divert(target))
            if stat.S_ISREG(_mode(source)) and _lstat(source).st_size <= _MOST_COPIED_BYTES:
                with _open(source, "rb") as old, _open(self._divert(target), "wb") as new:
                    shutil.copyfileobj(old, new)
        elif source in self._moved or target in self._moved or self._is_users(target):
            if stat.S_ISDIR(_mode(target)) and target not in self._moved:
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), target)
            try:
                original(self._seen(source), self._divert(target))
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                shutil.copyfile(source, self._divert(target))
                os.remove(source)
        else:
            self._claim(target)
            original(src, dst)

    def _refuse(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            name = _absolute(arguments[0]) if arguments[2] & _WRITES else None
            real = os.path.realpath(name) if name and not name.startswith(self._free) else ""
            paths = [real] if stat.S_ISREG(_mode(real)) else []
        elif event == "os.remove" and arguments[1] in (None, -1):
            paths = [_absolute(arguments[0]) or ""]
        elif event == "os.rename" and arguments[2] in (None, -1):
            paths = [_absolute(path) or "" for path in arguments[:2]]
        else:
            return
        for path in paths:
            if "__pycache__" not in path and self._is_users(path):
                raise PermissionError(errno.EACCES, "a trial may not change this file", path)


def _entry(path: str) -> str:
    """One name for an entry, by whichever linked folders it is reached."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


def _replacement(original: Any, method: Callable[..., Any]) -> Any:
    """Like a built-in function, a partial one does not bind when a class holds it."""
    replacement = update_wrapper(partial(method, original), original)
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in able:
            able.add(replacement)
    return replacement
