"""Finds the weights that tensor parallelism splits, as Megatron-LM does (Shoeybi et al., 2019).

A matmul that reads the residual stream is split by its output's columns. What follows works on
each rank's own features, up to a matmul that is split by its input's rows. Such a region is given
up if it needs all features at once, and its weights then stay whole on each rank.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from fitprof.estimator.planning.layouts.part import CannotDivide, first_step
from fitprof.estimator.tape import ROOT, Event, Flow, KernelCall, Layout, Phase, Tape

COLUMNS, ROWS, VOCABULARY = "columns", "rows", "vocabulary"
MATMULS = ("aten.mm", "aten.addmm", "aten.bmm", "aten.baddbmm", "aten._grouped_mm")
EMBEDDING = "aten.embedding"
_ATTENTION = re.compile(r"aten\._(scaled_dot_product_\w+|(flash|efficient)_attention_forward)")
_OVER_FEATURES = re.compile(r"aten\.(\w*norm|_(log_|safe_)?softmax|mean|var\w*|std|topk|sort|sum)")
_ALONG_TOKENS = re.compile(r"aten\.(convolution|\w*batch_norm\w*|_thnn_fused_\w+|_fft_\w+)")
_LEAST_SPLIT = 0.5  # of the blocks' weights


class Split(NamedTuple):
    """How one weight is split."""

    way: str
    contiguous: bool  # the dimension that is split is the one whose stride is 1
    units: int  # the heads, or else the features, which ranks cannot share
    of_heads: bool = False


@dataclass(eq=False)
class _Region:
    """The matmuls between which features are split."""

    splits: dict[int, Split] = field(default_factory=dict)  # by a weight's index
    head_width: int = 0
    heads: list[int] = field(default_factory=list)
    obstacle: str | None = None
    joined: "_Region | None" = None

    def root(self) -> "_Region":
        return self.joined.root() if self.joined else self


class Weights:
    """Follows weights into their copies, such as a cast or a dequantized one."""

    def __init__(self, tape: Tape) -> None:
        self._weights = tape.weights
        self.in_slot = {w.slot: index for index, w in enumerate(tape.weights) if w.slot >= 0}

    def copies(self, call: KernelCall, flow: Flow) -> int | None:
        """The weight of which this call makes a copy, if it does."""
        if len(flow.reads) != 1 or len(flow.writes) != 1 or flow.reads[0] not in self.in_slot:
            return None
        if call.outputs[0].elements < call.inputs[0].elements:
            return None
        index = self.in_slot[flow.writes[0]] = self.in_slot[flow.reads[0]]
        return index

    def operand(self, call: KernelCall, flow: Flow) -> tuple[int, int] | None:
        """Of a matmul with a weight: the weight, and its place among the two operands."""
        if call.name in MATMULS:
            for side, place in enumerate(operands(call)):
                if flow.reads[place] in self.in_slot:
                    return self.in_slot[flow.reads[place]], side
        return None


def operands(call: KernelCall) -> tuple[int, int]:
    """The places of a matmul's two operands among its inputs."""
    return (1, 2) if call.name in ("aten.addmm", "aten.baddbmm") else (0, 1)


def summed_and_kept(layout: Layout, side: int) -> tuple[int, int]:
    """An operand's dimension over which the matmul sums, and its other one."""
    last = len(layout.shape) - 1
    return (last - 1, last) if side else (last, last - 1)


class Splits:
    """The split weights of one tape, whatever the number of ranks. Raises `CannotDivide`."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        if not any(weight.unit != ROOT for weight in tape.weights):
            raise CannotDivide("it has no repeated block; `block` names one")
        self._adapters = self._find_adapters()
        self._whole: set[int] = set()  # the weights of the regions that were given up
        self._obstacle: str | None = None
        while failed := [region for region in self._follow() if region.obstacle]:
            self._obstacle = self._obstacle or failed[0].obstacle
            self._whole |= {index for region in failed for index in region.splits}
        inner = [(n, w) for n, w in enumerate(tape.weights) if w.unit != ROOT]
        split = sum(weight.elements for n, weight in inner if n in self.of_weight)
        if self._attends_whole or split < _LEAST_SPLIT * sum(w.elements for _, w in inner):
            raise CannotDivide(self._obstacle or "its blocks have no pairs of matmuls to split")

    def check(self, ranks: int) -> None:
        for index, split in sorted(self.of_weight.items()):
            if split.way != VOCABULARY and split.units % ranks:
                name = self._tape.weights[index].name.removesuffix(".weight")
                what = f"head{'s' * (split.units > 1)}" if split.of_heads else "features"
                raise CannotDivide(f"{ranks} ranks cannot share the {split.units} {what} of {name}")

    def _find_adapters(self) -> set[int]:
        """The small matrices that train beside frozen ones, as LoRA's do. They stay whole."""
        frozen: defaultdict[int, int] = defaultdict(int)
        for weight in self._tape.weights:
            if weight.gradient is None:
                frozen[weight.unit] = max(frozen[weight.unit], weight.elements)
        weights = enumerate(self._tape.weights)
        return {n for n, w in weights if w.gradient is not None and 4 * w.elements < frozen[w.unit]}

    def _follow(self) -> list[_Region]:
        """Runs through the forward pass, and gives its regions."""
        self._weights, self._regions = Weights(self._tape), list[_Region]()
        self._features: dict[int, tuple[_Region, int]] = {}  # with the width, until heads are mixed
        self._stream: set[int] = set()  # the slots that have all features
        self._tables: dict[int, Layout] = {}  # the embeddings outside the blocks
        self._attends_whole = self.fuses_heads = False
        self.of_weight: dict[int, Split] = {}
        depth = 0
        for event, number, flow in first_step(self._tape):
            if event == Event.PHASE and number >= Phase.BACKWARD:
                break
            depth += (event == Event.UNIT_BEGINS) - (event == Event.UNIT_ENDS)
            call = self._tape.calls[number] if flow else None
            if call and flow and self._weights.copies(call, flow) is None:
                (self._in_block if depth else self._outside)(call, flow)
        regions = list(dict.fromkeys(region.root() for region in self._regions))
        for region in regions:
            self.of_weight |= {n: self._by_heads(region, s) for n, s in region.splits.items()}
        return regions

    def _by_heads(self, region: _Region, split: Split) -> Split:
        if not region.head_width or split.units % region.head_width:
            return split
        heads = split.units // region.head_width
        # A fused projection has the heads of the queries, the keys and the values.
        is_fused = split.way == COLUMNS and len(region.splits) == 2
        self.fuses_heads |= is_fused
        return split._replace(
            units=min(region.heads, default=heads) if is_fused else heads, of_heads=True
        )

    def _outside(self, call: KernelCall, flow: Flow) -> None:
        """The largest embedding is split by its tokens, and so is a head of the same shape."""
        if (
            call.name == EMBEDDING
            and (index := self._weights.in_slot.get(flow.reads[0])) is not None
        ):
            self._tables[index] = call.inputs[0]
            self.of_weight.clear()
            largest = max(self._tables, key=lambda each: self._tables[each].elements)
            self.of_weight[largest] = Split(VOCABULARY, False, self._tables[largest].shape[0])
        elif found := self._weights.operand(call, flow):
            layout = call.inputs[operands(call)[found[1]]]
            kept = summed_and_kept(layout, found[1])[1]
            tokens = {split.units for split in self.of_weight.values()}
            if self._regions and layout.shape[kept] in tokens:
                contiguous = layout.strides[kept] == 1
                self.of_weight[found[0]] = Split(VOCABULARY, contiguous, layout.shape[kept])
        self._stream.update(flow.writes if self._stream.intersection(flow.reads) else ())

    def _in_block(self, call: KernelCall, flow: Flow) -> None:
        where = flow.module or "a block"
        if _ALONG_TOKENS.fullmatch(call.name):
            kind = call.name.removeprefix("aten.").removeprefix("native_")
            raise CannotDivide(f"{where} runs {kind}, and only matmuls and attention are split")
        inputs = [self._features[slot] for slot in flow.reads if slot in self._features]
        if found := self._weights.operand(call, flow):
            self._matmul(call, flow, *found)
        elif inputs:
            region, width = self._join([region for region, _ in inputs]), inputs[0][1]
            attends = bool(_ATTENTION.fullmatch(call.name))
            if attends or (call.name in MATMULS and len(inputs) > 1):
                query, key = (
                    call.inputs[:2] if attends else [call.inputs[n] for n in operands(call)]
                )
                region.head_width, width = region.head_width or query.shape[-1], 0
                region.heads += [query.shape[1], key.shape[1]] * ("scaled" in call.name)
            elif _OVER_FEATURES.fullmatch(call.name) and call.inputs[0].shape[-1:] == (width,):
                region.obstacle = region.obstacle or f"{where} needs all features of a matmul"
            whole = (t for t, slot in zip(call.inputs, flow.reads) if slot in self._stream)
            if any(tensor.shape[-1:] > (1,) for tensor in whole):
                mixes = f"{where} mixes a matmul's result with the block's input"
                region.obstacle = region.obstacle or mixes
            self._features.update(dict.fromkeys(flow.writes, (region, width)))
            self._stream.difference_update(flow.writes)
        elif _ATTENTION.fullmatch(call.name) or call.name == "aten.bmm":
            self._attends_whole |= self._stream.issuperset(flow.reads[:2])
        elif self._stream.intersection(flow.reads):
            self._stream.update(flow.writes)

    def _matmul(self, call: KernelCall, flow: Flow, index: int, side: int) -> None:
        layout = call.inputs[operands(call)[side]]
        source = flow.reads[operands(call)[1 - side]]
        summed, kept = summed_and_kept(layout, side)
        region = self._features[source][0].root() if source in self._features else None
        if index in self._adapters:
            return  # its result fits split features and whole ones alike
        if index in self._whole:
            self._stream.update(flow.writes)
        elif region:
            region.splits[index] = Split(ROWS, layout.strides[summed] == 1, layout.shape[summed])
            self._stream.update(flow.writes)
        else:
            split = Split(COLUMNS, layout.strides[kept] == 1, layout.shape[kept])
            self._regions.append(region := _Region({index: split}))
            self._features.update(dict.fromkeys(flow.writes, (region, split.units)))
            self._stream.add(source)

    def _join(self, regions: list[_Region]) -> _Region:
        first, *others = dict.fromkeys(region.root() for region in regions)
        for other in others:
            other.joined, first.obstacle = first, first.obstacle or other.obstacle
            first.splits |= other.splits
            first.head_width, first.heads = (
                first.head_width or other.head_width,
                first.heads + other.heads,
            )
        return first
