"""The tree of module calls, which gives each forward and backward operator its module."""

from bisect import bisect_right
from collections import Counter
from typing import Any

from fitprof.private import autograd_api


class ModuleCall:
    """One module, as called from one chain of callers."""

    __slots__ = ("name", "parent")

    def __init__(self, name: str, parent: "ModuleCall | None") -> None:
        self.name, self.parent = name, parent


class CallTree:
    """The tree of module calls. A backward node belongs to the call that created it."""

    def __init__(self) -> None:
        self.root = ModuleCall("", None)
        self.stack = [self.root]
        self.calls: Counter[str] = Counter()
        self._known: dict[tuple[ModuleCall, str], ModuleCall] = {}
        self._latest: dict[str, ModuleCall] = {"": self.root}
        self._numbers: list[int] = []
        self._owners: list[ModuleCall] = []

    def enter(self, name: str) -> ModuleCall:
        parent = self.stack[-1]
        if autograd_api.running_node() is not None and name in self._latest:
            call = self._latest[name]  # activation checkpointing runs it again
        else:
            call = parent if name == parent.name else self._known.get((parent, name))  # type: ignore[assignment]
            call = call or self._known.setdefault((parent, name), ModuleCall(name, parent))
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
        number = autograd_api.next_sequence_number()
        # Each thread counts for itself, and a device's backward pass has a thread of its own.
        if not self._numbers or number >= self._numbers[-1]:
            self._numbers.append(number)
            self._owners.append(self.stack[-1])

    def forget_nodes(self) -> None:
        self._numbers, self._owners = [], []

    def owner(self, node: Any) -> ModuleCall:
        index = bisect_right(self._numbers, autograd_api.sequence_number(node))
        return self._owners[index - 1] if 0 < index < len(self._owners) else self.root

    def running(self, node: Any) -> ModuleCall:
        """The call whose work is done now. `node` is the running autograd node, or None."""
        recomputing = len(self.stack) > 1
        return self.stack[-1] if node is None or recomputing else self.owner(node)

    def recomputes(self, node: Any) -> bool:
        """Whether what runs now repeats the forward pass, as under activation checkpointing."""
        return node is not None and (len(self.stack) > 1 or autograd_api.runs_forward(node))

    def enclosing(self, call: ModuleCall) -> set[str]:
        """The rows that include this call: itself, its callers, and containers such as a list."""
        names: set[str] = set()
        current: ModuleCall | None = call
        while current:
            names.add(name := current.name)
            while (name := name.rpartition(".")[0]) and name not in self.calls:
                names.add(name)
            current = current.parent
        return names
