"""Named ranges in a trace.

A range that opens in one trace and closes in the next makes torch write to freed memory. So the
open ones are listed, and closed before a trace stops.
"""

import torch

_PLAIN = str.maketrans('"\\', "'/")  # older versions of torch write names into JSON unescaped
_open: set[torch.profiler.record_function] = set()


def begin(name: str) -> torch.profiler.record_function:
    annotation = torch.profiler.record_function(name.translate(_PLAIN))
    annotation.__enter__()
    _open.add(annotation)
    return annotation


def end(annotation: torch.profiler.record_function | None) -> None:
    if annotation is not None and annotation in _open:
        _open.discard(annotation)
        annotation.__exit__(None, None, None)


def end_all() -> None:
    for annotation in list(_open):
        end(annotation)
