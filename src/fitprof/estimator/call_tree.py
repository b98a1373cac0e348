"""Which module's call a piece of work belongs to, in the forward pass and in the backward pass."""

from bisect import bisect_right
from collections import Counter
from typing import Any

from fitprof.private import torch_api


class Call:
    __slots__ = ("name", "parent")

    def __init__(self, name: str, parent: "Call | None") -> None:
        self.name, self.parent = name, parent


class CallTree:
    """A backward node belongs to the call that was running when autograd created it."""

    def __init__(self) -> None:
        self.root = Call("", None)
        self.stack = [self.root]
        self.calls: Counter[str] = Counter()
        self._known: dict[tuple[Call, str], Call] = {}
        self._latest: dict[str, Call] = {"": self.root}
        self._numbers: list[int] = []
        self._owners: list[Call] = []

    def enter(self, name: str) -> Call:
        parent = self.stack[-1]
        if torch_api.running_node() is not None and name in self._latest:
            call = self._latest[name]  # activation checkpointing runs it again
        else:
            call = parent if name == parent.name else self._known.get((parent, name))  # type: ignore[assignment]
            call = call or self._known.setdefault((parent, name), Call(name, parent))
            self._latest[name] = call
            self.calls[name] += 1
        self.stack.append(call)
        self._mark()
        return call

    def leave(self) -> None:
        if len(self.stack) > 1:
            self.stack.pop()
        self._mark()

    def _mark(self) -> None:
        number = torch_api.next_sequence_number()
        # Each thread counts for itself, and a device's backward pass has a thread of its own.
        if not self._numbers or number >= self._numbers[-1]:
            self._numbers.append(number)
            self._owners.append(self.stack[-1])

    def forget_nodes(self) -> None:
        self._numbers, self._owners = [], []

    def owner(self, node: Any) -> Call:
        index = bisect_right(self._numbers, torch_api.sequence_number(node))
        return self._owners[index - 1] if 0 < index < len(self._owners) else self.root

    def enclosing(self, call: Call) -> set[str]:
        """The rows that include this call: itself, its callers, and containers such as a list."""
        names: set[str] = set()
        current: Call | None = call
        while current:
            names.add(name := current.name)
            while (name := name.rpartition(".")[0]) and name not in self.calls:
                names.add(name)
            current = current.parent
        return names
