"""What a trial's own Python does about files, on an overlay and without one."""

import errno
import os
import shutil
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from fitprof.imports import after_import
from fitprof.private.python_api import rebind_pathlib
from fitprof.tune.files.folders import Caches

# Functions that write weights from native code: the module, the name, and the path's keyword.
_SAVES = (
    ("torch", "save", "f"),
    ("torch.jit", "save", "f"),
    ("safetensors.torch", "save_file", "filename"),
)
_PATHS = {"os.remove": 1, "os.rename": 2, "os.truncate": 1, "shutil.rmtree": 1}  # how many


def rename_by_copying() -> None:
    """Without privileges, an overlay renames no folder that was there, and nothing into another."""

    def rename(original: Any, /, src: Any, dst: Any, **folders: Any) -> None:
        try:
            original(src, dst, **folders)
        except OSError as error:
            if error.errno != errno.EXDEV or folders:
                raise
            if os.path.isdir(src) and not os.path.islink(src):
                with suppress(FileNotFoundError):
                    os.rmdir(dst)
                shutil.copytree(src, dst, symlinks=True)
                shutil.rmtree(src)
            else:
                with suppress(FileNotFoundError):
                    os.remove(dst)
                shutil.copy2(src, dst, follow_symlinks=False)
                os.remove(src)

    for name in ("rename", "replace"):  # like a built-in function, a partial one does not bind
        setattr(os, name, wraps(original := getattr(os, name))(partial(rename, original)))
    rebind_pathlib()


class WriteGuard:
    """Without an overlay, it ends the trial just before Python would change a user's file.

    It cannot see native code or other programs. The comparison after the trial finds those.
    """

    def __init__(self, began: float, scratch: str, stop: Callable[[str], None]) -> None:
        self._began, self._scratch, self._stop, self._caches = began, scratch, stop, Caches()
        self.training = False

    def install(self) -> None:
        sys.addaudithook(self._hear)
        for module, name, keyword in _SAVES:
            after_import(module, partial(self._guard_saves, name, keyword))

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND):
                self._check(arguments[0])
        elif event in _PATHS:
            for path in arguments[: _PATHS[event]]:
                # A path beside a folder's descriptor is one of rmtree's, which was heard.
                if event == "os.truncate" or arguments[-1] in (None, -1) or len(arguments) == 1:
                    self._check(path)

    def _check(self, path: Any) -> None:
        if self._is_users(path):
            self._stop(os.fsdecode(os.path.realpath(path)))

    def _is_users(self, path: Any) -> bool:
        """Whether it is, or holds, a file with content from before the tuning."""
        if not isinstance(path, str | bytes | os.PathLike):
            return False
        with suppress(OSError, ValueError):
            found, real = os.stat(path), os.fsdecode(os.path.realpath(path))
            if stat.S_ISDIR(found.st_mode):
                return any(not e.is_symlink() and self._is_users(e.path) for e in os.scandir(real))
            is_old = found.st_size > 0 and found.st_ctime < self._began
            return stat.S_ISREG(found.st_mode) and is_old and real not in self._caches
        return False

    def _guard_saves(self, name: str, keyword: str, module: Any) -> None:
        original = getattr(module, name)

        @wraps(original)
        def save(weights: Any, *rest: Any, **options: Any) -> Any:
            target = rest[0] if rest else options.pop(keyword)
            # A trial's short epochs bring a checkpoint about, which must not replace the user's.
            if self.training and self._is_users(target):
                target = os.path.join(self._scratch, os.path.basename(os.fsdecode(target)))
            self._check(target)
            return original(weights, target, *rest[1:], **options)

        setattr(module, name, save)
