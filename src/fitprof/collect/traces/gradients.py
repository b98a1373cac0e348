"""Finds the nodes of a backward pass that compute gradients which no optimizer owns."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fitprof.private import autograd_api

_MOST_NODES, _WATCHED_WEIGHTS = 50_000, 4


class UnusedGradients:
    """Walks the traced steps' graphs. It keeps no reference to a node or a weight."""

    def __init__(self, optimizers: Callable[[], Sequence[Any]]) -> None:
        self._optimizers = optimizers
        self._versions: dict[int, int] = {}  # of the unowned weights, by id
        self._values: dict[int, list[torch.Tensor]] = {}  # of some, in each pass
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
        values, self._values = self._values.values(), {}
        if not all(torch.equal(each[0], each[-1]) for each in values if each[1:]):
            return {}
        # The loop may have an optimizer that fitprof was not given. The search takes about 0.1 s.
        owned = _owned(_all_optimizers()) if nodes else set()
        unused = self._versions.keys() - owned - self._by_hand
        return {number: whole for number, (key, whole) in nodes.items() if key in unused}

    def _note(self, weight: Any) -> None:
        """A weight that changes and whose gradient is cleared is trained without an optimizer.

        A change through `.data` shows only in the values, so a few of those are copied.
        """
        key, version = id(weight), autograd_api.version(weight)
        if self._versions.setdefault(key, version) != version and weight.grad is None:
            self._by_hand.add(key)
        wanted = key in self._values or len(self._values) < _WATCHED_WEIGHTS
        if (
            wanted
            and weight.grad is None
            and type(weight) is nn.Parameter
            and weight.is_contiguous()
        ):
            self._values.setdefault(key, []).append(weight.detach().view(-1)[:64].clone())


def _owned(optimizers: Sequence[Any]) -> set[int]:
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    return {id(weight) for group in groups for weight in group["params"]}


def _all_optimizers() -> list[Optimizer]:
    kinds: list[type] = [Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [each for each in gc.get_referrers(*kinds) if issubclass(type(each), Optimizer)]
