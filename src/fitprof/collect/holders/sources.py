"""Finds the line that fills a variable. The allocator knows only who made a tensor."""

import ast
import linecache
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from fitprof.collect.holders.references import Variable
from fitprof.collect.lines import ownership
from fitprof.record.graph import is_installed
from fitprof.record.memory import Holder

_ADDING = {"append", "appendleft", "extend", "add", "insert", "update", "setdefault", "put", "push"}


class _Write(NamedTuple):
    """A statement that puts something into a variable."""

    names: tuple[str, ...]
    line: int
    function: str
    adds: bool  # to what is there, which it does not replace
    only_calls: bool = False  # it, as one does a metric


class Sources:
    """Parses each file once."""

    def __init__(self) -> None:
        self._writes: dict[str, list[_Write]] = {}

    def keeper(self, variable: Variable, kind: str) -> Holder | None:
        """With the line that adds to it. One of the user's is better than a library's."""
        names, found = variable.names, []
        for file in variable.files:
            for write in (each for each in self._of(file) if each.adds):
                last = write.names[-1]
                if last in names[len(names) > 1 :] and not (write.only_calls and last == names[-1]):
                    shared, here = (
                        len({*write.names} & {*names}),
                        write.function == variable.function,
                    )
                    score = (
                        not is_installed(file),
                        not write.only_calls,
                        last == names[-1],
                        shared,
                        here,
                    )
                    found.append((score, -write.line, file, write))
        return _holder(*max(found)[2:], names, kind) if found else None

    def assignment(self, variable: Variable, kind: str) -> Holder | None:
        """With the last line before the function's present one that sets this local variable."""
        file = variable.files[-1]
        writes = (w for w in self._of(file) if w.names == variable.names[:1] and not w.only_calls)
        earlier = [w for w in writes if w.function == variable.function and w.line <= variable.line]
        last = max(
            earlier, key=lambda write: (write.line < variable.line, write.line), default=None
        )
        return _holder(file, last, (), kind) if last else None

    def _of(self, file: str) -> list[_Write]:
        if file not in self._writes:
            self._writes[file] = []
            with suppress(SyntaxError, ValueError, RecursionError):  # it was edited meanwhile
                tree = ast.parse("".join(linecache.getlines(file)))
                self._writes[file] = [each for each in _writes(tree, "<module>") if each.names]
        return self._writes[file]


def _holder(file: str, write: _Write, names: tuple[str, ...], kind: str) -> Holder:
    """It has the name that the line uses."""
    return Holder(
        kind=kind,
        bytes=0,
        where=f"{ownership.text(file)}:{write.line}",
        function=write.function,
        source=ownership.source(file, write.line),
        name=".".join(write.names) if names else None,
    )


def _writes(tree: ast.AST, function: str) -> Iterator[_Write]:
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Call) and isinstance(called := node.func, ast.Attribute | ast.Name):
            adds = isinstance(called, ast.Attribute) and called.attr in _ADDING
            target = called.value if isinstance(called, ast.Attribute) and adds else called
            yield _Write(_names(target), node.lineno, function, True, not adds)
        elif isinstance(node, ast.AugAssign):
            yield _Write(_names(node.target), node.lineno, function, True)
        elif isinstance(node, ast.Assign):
            read = {_names(each) for each in ast.walk(node.value)}
            for target in (t for each in node.targets for t in getattr(each, "elts", [each])):
                adds = isinstance(target, ast.Subscript) or _names(target) in read
                yield _Write(_names(target), node.lineno, function, adds)
        yield from _writes(node, node.name if isinstance(node, ast.FunctionDef) else function)


def _names(node: ast.AST) -> tuple[str, ...]:
    """Those in `self.history["loss"][epoch]` are self, history and loss."""
    if isinstance(node, ast.Attribute):
        return (*_names(node.value), node.attr)
    if isinstance(node, ast.Subscript):
        key = getattr(node.slice, "value", None)
        return (*_names(node.value), key) if isinstance(key, str) else _names(node.value)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):  # as of setdefault
        return _names(node.func.value)
    return (node.id,) if isinstance(node, ast.Name) else ()
