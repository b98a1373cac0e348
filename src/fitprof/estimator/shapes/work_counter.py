"""Adds up work and activations by module and by operator."""

from collections import Counter, defaultdict
from math import prod
from typing import Any

import torch
from torch import Tensor

from fitprof.costs.matrix import VECTOR_PRODUCTS, kind
from fitprof.costs.special import in_real_terms
from fitprof.costs.table import Rule, is_users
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


class WorkCounter:
    """The work and the activations so far, by module call and by operator."""

    def __init__(self) -> None:
        self.tree = CallTree()
        self.counting = True
        self.operators: defaultdict[str, Cost] = defaultdict(Cost)
        self.macs_by_kind: Counter[str] = Counter()
        self.uncounted: set[str] = set()
        self._own: defaultdict[ModuleCall, Cost] = defaultdict(Cost)

    def count(
        self, name: str, rule: Rule | None, node: Any, args: Any, kwargs: Any, out: Any
    ) -> None:
        """`node` is the autograd node that runs the operator, or None in the forward pass."""
        if rule is None:
            self.uncounted.add(name)
            return
        work = rule(*args, **{**kwargs, "out": out})
        macs, flops = work if isinstance(work, tuple) else (work, 0)
        if node is not None and name == "aten.mul" and node.name().startswith(VECTOR_PRODUCTS):
            macs, flops = flops, 0
        if not (macs or flops):
            return
        dtype = next((arg.dtype for arg in args if hasattr(arg, "dtype")), None)
        if getattr(dtype, "is_complex", False) and not is_users(name):
            macs, flops = in_real_terms(name, (macs, flops))
        if macs:
            self.macs_by_kind[kind(name, str(dtype).removeprefix("torch."))] += int(macs)
        call = self.tree.running(node)
        self.operators[name].calls += 1
        moved = _stored_bytes(args) + _stored_bytes(out)
        for row in (self._own[call], self.operators[name]):
            row.moved_bytes += moved
            if node is None:
                row.forward_macs += int(macs)
                row.forward_flops += int(2 * macs + flops)
            else:
                row.backward_macs += int(macs)
                row.backward_flops += int(2 * macs + flops)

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
