"""Which native function a stopped frame is in. It has no frame, so this reads the bytecode."""

import builtins
import dis
import io
import re
import socket
import sys
import threading
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_ON_OPERANDS = ("BINARY_", "INPLACE_", "UNARY_", "COMPARE_OP", "STORE_SUBSCR", "STORE_SLICE")
_PYTHONS_OWN = (list, dict, set, str, io.FileIO, socket.socket, np.ndarray, type(threading.Lock()))
_FOREIGN_METHODS = {name for kind in _PYTHONS_OWN for name in dir(kind)} - set(dir(torch.Tensor))
_RANDOM = re.compile(
    r"(^|_)rand(?!om_state$)|^Rand|^(uniform|normal|bernoulli)_?$|^(choice|shuffle|_?rng|R)$|augment"
    r"|^_?(get|make)_params$"
)


class Callee(NamedTuple):
    """As the code spells it. `of_torch` also holds where that cannot be ruled out."""

    name: str
    of_torch: bool


@lru_cache(64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def callee(code: CodeType, offset: int, names: dict[str, Any]) -> Callee | None:
    """None for a frame that is running its own bytecode."""
    steps = _instructions(code)
    at = sum(step.offset <= offset for step in steps) - 1
    while 0 <= at < len(steps) - 1 and steps[at].opname in ("PRECALL", "EXTENDED_ARG"):
        at += 1
    if at < 0 or not steps[at].opname.startswith("CALL"):
        # A thread gives the interpreter up in an operator only if that is native and long.
        return Callee("", True) if at >= 0 and steps[at].opname.startswith(_ON_OPERANDS) else None
    pushed, method = 0, None
    for first in range(at, -1, -1):  # back to where the call's expression begins
        step = steps[first]
        pushed += dis.stack_effect(step.opcode, step.arg, jump=False)
        if method is None and pushed == 0 and step.opname in _ATTRIBUTE and _is_method(step):
            method = step.argval
        if pushed >= 1:
            return _named([s for s in steps[first:at] if s.opname != "PUSH_NULL"], method, names)
    return Callee("", True)


def has_drawn(code: CodeType, offset: int) -> bool:
    """Whether the code up to there names a source of random numbers."""
    names = set(filter(_RANDOM.search, (*code.co_names, *code.co_varnames)))
    earlier = (step for step in _instructions(code) if step.offset <= offset) if names else ()
    return any(isinstance(step.argval, str) and step.argval in names for step in earlier)


def _is_method(step: dis.Instruction) -> bool:
    return dis.stack_effect(step.opcode, step.arg) > 0


def _named(steps: list[dis.Instruction], method: str | None, names: dict[str, Any]) -> Callee:
    if not steps or not isinstance(root := steps[0].argval, str):
        return Callee(method or "", method not in _FOREIGN_METHODS)
    words = [root]
    for step in steps[1:]:
        if step.opname not in _ATTRIBUTE:
            break
        words.append(step.argval)
    method = method or (words[-1] if len(words) > 1 else None)
    name = ".".join(words) if method in (None, words[-1]) else f"the method {method}"
    is_global = steps[0].opname in ("LOAD_GLOBAL", "LOAD_NAME")
    found = names.get(root, vars(builtins).get(root)) if is_global else None
    found = sys.modules.get(root) if root in ("time", "gc", "os", "json") else found
    if isinstance(found, ModuleType):
        owner = found.__name__
    elif isinstance(found, type(len) | type | np.ufunc):
        bound = getattr(found, "__self__", None)
        owner = getattr(found, "__module__", None) or type(bound).__module__
    else:
        return Callee(name, method not in _FOREIGN_METHODS)
    return Callee(name, owner.startswith(("torch", "triton", "flash_attn")))
