"""The folders that a script is likely to write to, and those that hold only caches."""

import os
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME"),
    *("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"),
    "PYTHONPYCACHEPREFIX",
)
_CACHES_AT_HOME = (".cache", ".triton", ".nv", "Library/Caches")


class Caches:
    """Holds the paths that lie in a library's cache."""

    def __init__(self) -> None:
        folders = [os.environ[name] for name in _CACHE_VARIABLES if os.environ.get(name)]
        folders += [os.path.expanduser(f"~/{name}") for name in _CACHES_AT_HOME]
        here, real = os.getcwd() + os.sep, (os.path.realpath(each) + os.sep for each in folders)
        # A project that lies in such a folder is no cache.
        self._starts = [each for each in real if not here.startswith(each)]
        self._starts.append(os.path.join(os.path.realpath(tempfile.gettempdir()), "torchinductor_"))

    def __contains__(self, path: str) -> bool:
        return "__pycache__" in path or (path + os.sep).startswith(tuple(self._starts))


def named_by(command: Sequence[str]) -> list[Path]:
    """The working folder, and the paths outside it that the command's arguments name."""
    found = [Path.cwd().resolve()]
    for word in command[1:]:
        path = Path(os.path.realpath(os.path.expanduser(word.rpartition("=")[2])))
        if (
            os.path.exists(path)
            and path != path.parent
            and not any(map(path.is_relative_to, found))
        ):
            found.append(path)
    return found


class Walk:
    """The entries in some folders, the shallowest first, for as long as a time limit allows."""

    def __init__(self, roots: Sequence[Path], skipped: Path, most_s: float) -> None:
        self._roots, self._skipped, self._most_s = roots, str(skipped), most_s
        self.complete = False

    def __iter__(self) -> Iterator[tuple[str, os.stat_result]]:
        deadline, caches = time.monotonic() + self._most_s, Caches()
        waiting = deque(map(str, self._roots))
        while waiting and time.monotonic() < deadline:
            path = waiting.popleft()
            with suppress(OSError):
                if path != self._skipped and path not in caches:
                    yield path, os.lstat(path)
                    # An environment has more files than all the rest, and none of them is data.
                    if not (os.path.islink(path) or os.path.basename(path) == "site-packages"):
                        waiting += (os.path.join(path, name) for name in os.listdir(path))
        self.complete = not waiting
