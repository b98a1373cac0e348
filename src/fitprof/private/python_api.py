"""Every internal of CPython that fitprof needs. tests/private fails when one changes."""

import _imp
import ctypes
import gc
from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain, tee
from operator import methodcaller


def fork_with(clone: Callable[[], int], first_in_child: Iterable[Callable[[], object]]) -> int:
    """`os.fork` around a system call of the caller's, with no fork handler run in the parent.

    All the functions must be written in C and keep the interpreter lock. Until the child's
    interpreter is reset, a single bytecode could hand that lock to a thread that is gone. So
    iterators, which run no bytecode, make the call and tell the child from the parent.
    The child's garbage collector is left off.
    """
    reset = ctypes.pythonapi["PyOS_AfterFork_Child"]
    call = methodcaller("__call__")
    by_result = {0: iter([gc.disable, *first_in_child, reset])}
    results, kept = tee(map(call, [clone]))
    calls = map(call, chain.from_iterable(map(by_result.get, results, [iter(())])))
    _imp.acquire_lock()  # as `os.fork` does; the reset releases it in the child
    pid: int = -1
    try:
        deque(calls, maxlen=0)
        pid = int(next(kept))
    finally:
        if pid:
            _imp.release_lock()
    return pid
