"""The FLOPs and bytes of each call in a step graph, and what some calls' inputs tell."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from fitprof.analysis.graph.host import Host
from fitprof.analysis.traces.events import OPERATOR
from fitprof.costs import matrix, traced
from fitprof.costs.traced import OperatorCall, TracedTensor

MATH_KERNEL = "aten::_scaled_dot_product_attention_math"
_BRIEF_US = 100  # a call this short is a view or the like, with or without a cost rule
_WIDEST_HEAD = 256


class CallWork:
    """By row. `kind` is a place in `kinds`, or -1 for a call without matmuls."""

    def __init__(self, host: Host, device_us: Any) -> None:
        events, self._host = host.events, host
        count, self.kinds = len(events.kind), list[str]()
        self.flops, self.bytes, self.kind = np.zeros(count), np.zeros(count), np.full(count, -1)
        counted_us, cost_of = np.zeros(count), cache(traced.built_in_cost)
        unknown = np.zeros(count, bool)
        works = host.mask & events.of_kind(OPERATOR) & events.named(traced.does_work)
        for row in host.rows[host.outermost(works)[host.rows] == host.rows].tolist():
            call, owner = self.call(row), host.call[row]
            if not call.inputs[0] or (cost := cost_of(call)) is None:
                unknown[owner] |= owner >= 0
            elif owner >= 0:
                counted_us[owner] += events.duration[row]
                self.flops[owner] += cost.flops
                self.bytes[owner] += cost.moved_bytes
                if cost.macs:
                    kind = matrix.kind(call.name, call.dtype)
                    self.kinds += [kind] * (kind not in self.kinds)
                    self.kind[owner] = self.kinds.index(kind)
        brief = (events.duration < _BRIEF_US) & (device_us == 0)
        on_device = (device_us > 0) & (self.flops > 0) & ~unknown
        self.counted = brief | on_device | (2 * counted_us > events.duration)

    def call(self, row: int) -> OperatorCall:
        events = self._host.events
        inputs = events.inputs[row] if events.inputs else (b"", b"", b"")
        return OperatorCall(events.names[events.name[row]], inputs, None, False)

    def _arguments(self, name: str) -> Iterator[tuple[int, list[Any]]]:
        host = self._host
        for row in np.flatnonzero(host.mask & host.events.named(name.__eq__)).tolist():
            with suppress(TypeError, ValueError):  # a foreign trace's inputs may be anything
                yield row, self.call(row).arguments()

    def lookups(self) -> Iterator[tuple[int, int, int, int]]:
        """Each dense gradient of a table: its row, the table's size, and the rows looked up."""
        # A table that also makes the logits needs every row's gradient.
        products = [a for n in ("aten::mm", "aten::addmm") for _, a in self._arguments(n)]
        sides = {
            s for args in products for a in args if isinstance(a, TracedTensor) for s in a.shape
        }
        for name, place in (("embedding_dense_backward", 2), ("_embedding_bag_dense_backward", 5)):
            for row, args in self._arguments(f"aten::{name}"):
                if len(args) > place and isinstance(rows := args[place], int) and rows not in sides:
                    yield row, rows, args[0].shape[-1], args[1].numel()

    def why_math_attention(self, on_device: bool) -> str | None:
        for _, args in self._arguments(MATH_KERNEL):
            if len(args) < 5 or not all(isinstance(arg, TracedTensor) for arg in args[:3]):
                return None
            query, key, value, mask, dropout = args[:5]
            reasons = (
                query.dim() != 4 and f"its inputs have {query.dim()} dimensions and not 4",
                on_device and query.dtype == "float64" and "its inputs are float64",
                not on_device and dropout and "the CPU's fused kernel has no dropout",
                query.shape[0] != key.shape[0] and "the queries and keys differ in batch size",
                on_device and query.shape[-1] % 8 and "its head size is no multiple of 8",
                on_device and query.shape[-1] > _WIDEST_HEAD and "its head size is over 256",
                query.shape[-1] != value.shape[-1] and "the values have another head size",
                query.shape[1:2] != key.shape[1:2] and "the keys have fewer heads than the queries",
                isinstance(mask, TracedTensor)
                and mask.dim() == 3
                and "its mask has 3 dimensions and not 2 or 4",
            )
            return next((str(reason) for reason in reasons if reason), None)
        return None
