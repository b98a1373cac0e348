"""Adds up work and activations by module and by operator."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import torch
from torch import Tensor

from fitprof.costs import table
from fitprof.costs.matrix import kind
from fitprof.costs.operand import Rule, Work
from fitprof.estimator.call_tree import CallTree, ModuleCall
from fitprof.estimator.shapes.allocations import Entry
from fitprof.record.parts import Cost

_ADDED = ("forward_macs", "backward_macs", "forward_flops", "backward_flops")
_BYTES = ("activation_bytes", "moved_bytes")


def _stored_bytes(value: Any) -> int:
    """A broadcast dimension is read once."""
    if isinstance(value, list | tuple):
        return sum(map(_stored_bytes, value))
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested:
        return 0
    return prod(size for size, step in zip(value.shape, value.stride()) if step) * value.itemsize


def _dtype(args: Any) -> str:
    return str(next((a.dtype for a in args if hasattr(a, "dtype")), None)).removeprefix("torch.")


class WorkCounter:
    """The work and the activations so far, by module call and by operator."""

    def __init__(self) -> None:
        self.tree = CallTree()
        self.counting = True
        self.operators: defaultdict[str, Cost] = defaultdict(Cost)
        self.macs_by_kind: Counter[str] = Counter()
        self.recomputed_macs = 0
        self.uncounted: set[str] = set()
        self.failed_rules: dict[str, str] = {}  # a note, by the operator's name
        self._own: defaultdict[ModuleCall, Cost] = defaultdict(Cost)

    @contextmanager
    def paused(self) -> Iterator[None]:
        counting, self.counting = self.counting, False
        try:
            yield
        finally:
            self.counting = counting

    def work(
        self, name: str, rule: Rule | None, node: Any, args: Any, kwargs: Any, out: Any
    ) -> Work | None:
        """None if it cannot be counted. `node` is the running autograd node, or None."""
        if rule is None:
            return None
        made_by = "" if node is None else node.name()
        try:
            return table.apply(name, rule, args, {**kwargs, "out": out}, _dtype(args), made_by)
        except table.RuleFailed as failure:
            self.failed_rules[name] = str(failure)
            return None

    def count(self, name: str, work: Work | None, node: Any, args: Any, out: Any) -> None:
        if work is None:
            self.uncounted.add(name)
            return
        macs, flops = work
        if not (macs or flops):
            return
        if macs:
            self.macs_by_kind[kind(name, _dtype(args))] += macs
            self.recomputed_macs += macs * self.tree.recomputes(node)
        call = self.tree.running(node)
        self.operators[name].calls += 1
        moved = _stored_bytes(args) + _stored_bytes(out)
        for row in (self._own[call], self.operators[name]):
            row.moved_bytes += moved
            if node is None:
                row.forward_macs += macs
                row.forward_flops += 2 * macs + flops
            else:
                row.backward_macs += macs
                row.backward_flops += 2 * macs + flops

    def add_activation(self, entry: Entry) -> None:
        call, operator = entry.origin
        self._own[call].activation_bytes += entry.size
        self.operators[operator].activation_bytes += entry.size

    def modules(self) -> defaultdict[str, Cost]:
        rows: defaultdict[str, Cost] = defaultdict(Cost)
        for call, own in self._own.items():
            for name in self.tree.enclosing(call):
                for field in (*_ADDED, *_BYTES):
                    setattr(rows[name], field, getattr(rows[name], field) + getattr(own, field))
        return rows
