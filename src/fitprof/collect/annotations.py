"""Named ranges in a trace.

A range that opens in one trace and closes in the next makes torch write to freed memory. So the
open ones are listed, and closed before a trace stops. If another profiler has cancelled that trace
and records, they are never closed.
"""

import torch

from fitprof.private.profiler_api import unmarked_recording

_PLAIN = str.maketrans('"\\', "'/")  # older versions of torch write names into JSON unescaped
_open: dict[torch.profiler.record_function, bool] = {}  # whether it began in a trace of ours
_stranded: list[torch.profiler.record_function] = []  # freeing one would close it


def decodable(name: str) -> str:
    """A file's name may hold bytes that are no text, and which no table or trace would take."""
    return name.encode(errors="backslashreplace").decode()


def begin(name: str) -> torch.profiler.record_function:
    annotation = torch.profiler.record_function(decodable(name).translate(_PLAIN))
    annotation.__enter__()
    _open[annotation] = not unmarked_recording()
    return annotation


def end(annotation: torch.profiler.record_function | None) -> None:
    if annotation is not None and annotation in _open:
        if _open.pop(annotation, False) and unmarked_recording():
            _stranded.append(annotation)
        else:
            annotation.__exit__(None, None, None)


def end_all() -> None:
    for annotation in list(_open):
        end(annotation)
