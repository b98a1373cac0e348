"""Gives each block of a device an owner, while the exception still keeps the failed step alive."""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from traceback import walk_tb
from types import FrameType
from typing import Any

import torch
from msgspec.structs import replace

from fitprof.analysis.memory.origins import Origin, origin
from fitprof.collect.holders import references
from fitprof.collect.holders.references import Search, storage_of
from fitprof.collect.holders.sources import Sources
from fitprof.collect.run import RunInfo
from fitprof.private import torch_api
from fitprof.record import memory
from fitprof.record.memory import Holder

_MOST_OBJECTS, _LEAST_KEPT = 500_000, 3
_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def model_state(run: RunInfo) -> dict[int, Holder]:
    """By address: the weights, their gradients and the optimizers' state."""
    model = run.model if run.wrapper is None else run.wrapper
    weights, state = list(model.parameters()), []
    for optimizer in run.optimizers():
        weights += [weight for group in optimizer.param_groups for weight in group["params"]]
        state += torch_api.tree_leaves(list(getattr(optimizer, "state", {}).values()))
    weights = [weight for weight in weights if not torch.nn.parameter.is_lazy(weight)]
    kinds = {
        memory.OPTIMIZER_STATE: state,
        memory.GRADIENTS: [weight.grad for weight in weights if weight.is_leaf],
        memory.WEIGHTS: [*weights, *model.buffers()],
    }
    return {
        address: Holder(kind=kind, bytes=size)
        for kind, tensors in kinds.items()
        for address, size, device in filter(None, map(storage_of, _plain(tensors)))
        if device == run.device
    }


def _plain(tensors: Iterable[Any]) -> Iterator[Any]:
    """A DTensor or a quantized weight has its memory in the tensors that it wraps."""
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor) and hasattr(tensor, "__tensor_flatten__"):
            yield from _plain(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        elif isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor):
            yield (
                tensor if storage_of(tensor) else torch.no_grad()(tensor.as_subclass)(torch.Tensor)
            )


class Census:
    """What Python can see of the memory. The rest is autograd's, or a library's."""

    def __init__(self, run: RunInfo, error: BaseException) -> None:
        unwound = list(walk_tb(error.__traceback__))
        self.frames = [frame for frame, _ in unwound]  # the outermost first
        stack = [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in reversed(unwound)]
        self.origin: Origin = origin(stack, in_loop=True)
        codes = (frame.f_code for frame in self.frames)
        self._batches = {
            (c.co_name, c.co_varnames[1])
            for c in codes
            if c.co_name in _STEPS and c.co_argcount > 1
        }
        self.lasting = model_state(run)  # these two are by address
        self.in_step: dict[int, Holder] = {}
        self.graph_keeper: Holder | None = None  # whose tensors keep their graphs alive
        self._sources, self._search = Sources(), Search(run.device, _MOST_OBJECTS, _MOST_OBJECTS)
        outer = list(takewhile(lambda frame: not _runs_a_step(frame), self.frames))
        in_loop = references.users_frames(outer)[::-1] + references.running_frames()
        self._add_lasting(
            references.lasting_roots(run.model, list(dict.fromkeys(in_loop)), run.owner)
        )
        calls = filter(None, map(torch_api.module_call, self.frames))
        arguments = (each for call in calls for each in torch_api.tree_leaves(call[1:]))
        # Whether the failed pass was making a graph.
        self.has_graph = any(type(t) is torch.Tensor and t.grad_fn is not None for t in arguments)
        inner = references.users_frames(self.frames[len(outer) :])
        self._add_locals([each for frame in inner for each in references.local_variables(frame)])

    def _add_lasting(self, roots: list[Any]) -> None:
        found = sorted(self._search.held(roots).items(), key=lambda pair: -pair[1].count)
        for variable, held in found:
            many = held.count >= _LEAST_KEPT or held.bytes > sum(held.storages.values()) > 0
            keeper = self._sources.keeper(variable, memory.KEPT) if held.storages else None
            if keeper and (many or (len(variable.names) > 1 and not held.has_graph)):
                keeper.has_graph = held.has_graph
                self.graph_keeper = self.graph_keeper or (keeper if held.has_graph else None)
                self._claim(self.lasting, held.storages, keeper)
            elif variable.function or held.has_graph:
                self._add_local(variable, held)
            else:
                named = Holder(kind=memory.OTHER, bytes=0, name=".".join(variable.names))
                self._claim(self.in_step, held.storages, named)

    def _add_locals(self, roots: list[Any]) -> None:
        for variable, held in self._search.held(roots).items():
            self.has_graph |= held.has_graph and variable.names[0] != "self"
            self._add_local(variable, held, memory.ACTIVATIONS)

    def _add_local(
        self, variable: references.Variable, held: references.Held, kind: str = memory.OTHER
    ) -> None:
        if (variable.function, variable.names[0]) in self._batches and not held.has_graph:
            self._claim(
                self.in_step, held.storages, Holder(kind=memory.OTHER, bytes=0, name="batch")
            )
        kind = memory.ACTIVATIONS if held.has_graph else kind
        holder = self._sources.assignment(variable, kind) if held.storages else None
        self._claim(self.in_step, held.storages, holder or Holder(kind=kind, bytes=0))

    def _claim(self, owners: dict[int, Holder], storages: dict[int, int], holder: Holder) -> None:
        for address, size in storages.items():
            known = owners.get(address)
            better = known is None or (holder.where and not (known.where or known.name == "batch"))
            if better and address not in self.lasting:
                owners[address] = replace(holder, bytes=size)


def _runs_a_step(frame: FrameType) -> bool:
    return frame.f_code.co_name in (*_STEPS, "compute_loss", "forward", "_call_impl")
