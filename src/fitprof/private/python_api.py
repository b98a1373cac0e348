"""Every internal of CPython that fitprof needs. tests/private fails when one changes."""

import ctypes
import dis
import gc
import io
import os
import pathlib
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate, chain, pairwise, repeat, takewhile, tee
from operator import attrgetter, eq, methodcaller
from types import CodeType, FrameType
from typing import Any

from fitprof.private.names import Private

_reset_after_fork = Private("ctypes:pythonapi.PyOS_AfterFork_Child")
_lock_imports, _unlock_imports = Private("_imp:acquire_lock"), Private("_imp:release_lock")
_current_frames = Private("sys:_current_frames")
Call = Callable[[], object]
Frame = tuple[CodeType, int, dict[str, Any]]  # its code, the offset in that, and its globals
_FRAME_AND_WE = 3  # references to its dictionary, with that of the call which counts them


def fork_with(clone: Callable[[], int], first_in_child: Iterable[Call], give_up: Call) -> int:
    """`os.fork` around a system call of the caller's, with no fork handler run in the parent.

    The child's interpreter is reset only after `first_in_child`. That drops the other threads'
    objects and runs Python's fork handlers. If one of those calls returns -1, `give_up` ends it.

    All the functions must be written in C and keep the interpreter lock. Until the reset, a
    single bytecode could hand that lock to a thread that is gone. So iterators, which run no
    bytecode, make the calls and tell the child from the parent.
    The child's garbage collector is left off.
    """
    call, unlock = methodcaller("__call__"), _unlock_imports.value
    failures = filter(partial(eq, -1), map(call, [gc.disable, *first_in_child]))
    by_result = {0: chain(map({-1: give_up}.get, failures), [_reset_after_fork.value])}
    results, kept = tee(map(call, [clone]))
    calls = map(call, chain.from_iterable(map(by_result.get, results, [iter(())])))
    _lock_imports()  # as `os.fork` does; the reset releases it in the child
    pid: int = -1
    try:
        deque(calls, maxlen=0)
        pid = int(next(kept))
    finally:
        if pid:
            unlock()
    return pid


def rebind_pathlib() -> None:
    """Python 3.10's pathlib keeps its own copies of `io.open` and of functions of `os`."""
    accessor = getattr(pathlib, "_NormalAccessor", None)
    for name in vars(accessor).keys() & vars(os).keys() if accessor else ():
        if not name.startswith("_"):
            setattr(accessor, name, getattr(io if name == "open" else os, name))


def stacks_after(*first: Call) -> tuple[list[Any], dict[int, list[Frame]]]:
    """Makes the calls, and then reads the other threads' frames, each one's innermost first.

    The calls must be written in C. Iterators make them and read the frames, so no bytecode runs
    in between, at which another thread could take the interpreter and move on to another line.
    Reading a frame makes an object of it. Under Python 3.11 that can set off a collection, which
    then deadlocks, so the collector is off meanwhile.
    """
    call = methodcaller("__call__")
    ways: Any = {False: [partial(dict, _stacks(call))]}
    ways[True] = [gc.disable, *ways[False], gc.enable]
    reading = filter(None, map(call, chain.from_iterable(map(ways.get, map(call, [gc.isenabled])))))
    results: list[Any]
    *results, stacks = chain(map(call, first), reading)
    # A cycle through this very frame would keep the others' tensors alive.
    del ways, reading, stacks[threading.get_ident()]
    return results, stacks


def _stacks(call: Any) -> Any:
    threads, frames = tee(map(call, [_current_frames.value]))
    innermost: Any = zip(chain.from_iterable(map(dict.values, frames)))
    outwards: Any = map(chain, innermost, repeat(repeat("f_back")))
    callers = map(takewhile, repeat(bool), map(accumulate, outwards, repeat(getattr)))
    read: Any = map(map, repeat(attrgetter("f_code", "f_lasti", "f_globals")), callers)
    return zip(chain.from_iterable(threads), map(list, read))


def line_at(code: CodeType, offset: int) -> int:
    """A loop's jump back may have no line of its own, and then gets the one before it."""
    lines = (line for start, _, line in code.co_lines() if start <= offset and line is not None)
    return next(iter(deque(lines, maxlen=1)), code.co_firstlineno)


def _uses_locals(code: CodeType) -> bool:
    """`exec` writes to that dictionary, and `vars()` without an argument hands it out."""
    pairs = pairwise(dis.get_instructions(code)) if "vars" in code.co_names else ()
    bare = any(first.argval == "vars" and "CALL" in then.opname for first, then in pairs)
    return bare or not {"locals", "f_locals", "exec"}.isdisjoint(code.co_names)


def local_variables(frame: FrameType) -> list[tuple[str, Any]]:
    """Of a function's frame. None of them lives any longer for having been read.

    Before Python 3.13, they are copied into the dictionary that `locals()` hands out. So a function
    that uses it, or that is being traced, shows none.
    """
    if sys.version_info >= (3, 13):
        return list(frame.f_locals.items())
    if frame.f_trace is not None or _uses_locals(frame.f_code):
        return []
    values = frame.f_locals
    found = list(values.items())
    if sys.getrefcount(values) <= _FRAME_AND_WE:
        values.clear()
        # With nothing to write back, this only keeps a later trace function from filling it again.
        write_back = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int)
        write_back(("PyFrame_LocalsToFast", ctypes.pythonapi))(frame, 0)
    return found
