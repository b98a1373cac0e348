"""Finds the nodes of a backward pass that compute gradients which no optimizer owns."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from fitprof.private import autograd_api

_MOST_NODES = 50_000


class UnusedGradients:
    """Walks the traced steps' graphs. It keeps no reference to a node or a weight."""

    def __init__(self, optimizers: Callable[[], Sequence[Any]], own_loop: bool) -> None:
        self._optimizers, self._own_loop = optimizers, own_loop
        self._versions: dict[int, int] = {}  # of the unowned weights, by id
        self._by_hand: set[int] = set()
        self._nodes: dict[int, tuple[int, bool]] = {}  # a weight behind it, and if nothing else is
        self._walked: set[int] = set()

    def walk(self, loss: Any) -> None:
        """From a loss, or else from the node at which a backward pass has just begun."""
        root = autograd_api.running_node() if loss is None else getattr(loss, "grad_fn", None)
        if root is None or (number := autograd_api.sequence_number(root)) in self._walked:
            return
        self._walked.add(number)
        owned, found = _owned(self._optimizers()), dict[int, tuple[int, bool]]()
        # Of each node: whether a gradient behind it is needed, and an unowned weight behind it.
        seen: dict[Any, tuple[bool, int | None]] = {}
        waiting, trains = [(root, False)], False
        while waiting and len(seen) < _MOST_NODES:
            node, ready = waiting.pop()
            inputs = [each for each, _ in node.next_functions if each is not None]
            if node in seen:
                continue
            if autograd_api.accumulates_gradient(node):
                weight = node.variable
                unowned = isinstance(weight, nn.Parameter) and id(weight) not in owned
                seen[node] = (not unowned, id(weight) if unowned else None)
                trains |= id(weight) in owned
                if unowned:
                    self._note(weight)
            elif not ready:
                waiting += [(node, True), *((each, False) for each in inputs if each not in seen)]
            else:
                needed = not inputs or any(seen[each][0] for each in inputs)
                weight_id = next((seen[e][1] for e in inputs if not seen[e][0]), None)
                seen[node] = (needed, weight_id)
                if weight_id is not None:
                    found[autograd_api.sequence_number(node)] = (weight_id, not needed)
        # Sharding and master weights give the optimizer copies, and then it seems to own nothing.
        if trains and not waiting:
            self._nodes |= found

    def take(self) -> dict[int, bool]:
        """By sequence number, whether all of a node's work is unused, or only a weight's part."""
        nodes, self._nodes = self._nodes, {}
        # The loop may have an optimizer that fitprof was not given. The search takes about 0.1 s.
        owned = _owned(_all_optimizers()) if nodes else set()
        unused = self._versions.keys() - owned - self._by_hand
        return {number: whole for number, (key, whole) in nodes.items() if key in unused}

    def _note(self, weight: Any) -> None:
        """A weight whose gradient is cleared may be trained without an optimizer.

        A change through `.data` does not show in its version, and its values must not be read: a
        sharded weight may have no storage. So in a loop of the user's own, clearing is enough.
        """
        key, version = id(weight), autograd_api.version(weight)
        may_change = key in self._versions and (self._own_loop or self._versions[key] != version)
        if may_change and weight.grad is None:
            self._by_hand.add(key)
        self._versions.setdefault(key, version)


def _owned(optimizers: Sequence[Any]) -> set[int]:
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    return {id(weight) for group in groups for weight in group["params"]}


def _all_optimizers() -> list[Optimizer]:
    kinds: list[type] = [Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [each for each in gc.get_referrers(*kinds) if issubclass(type(each), Optimizer)]
