"""Shape inference: what an operator returns, without running it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fitprof.costs import elementwise, table
from fitprof.costs.operand import Rule
from fitprof.estimator.devices import cpu_scratch, cuda_scratch, kernels
from fitprof.estimator.devices.cpu_scratch import channels_last
from fitprof.estimator.devices.gpu import Gpu
from fitprof.estimator.errors import NeedsValues, Obstacle
from fitprof.estimator.shapes.fake_tensor import FakeTensor, TensorSpec
from fitprof.private import dispatch_api, torch_api

_LARGEST_REPLAY_BYTES = 256 << 20
_NO_KERNEL = frozenset(
    f"aten.{name}"
    for name in (
        "_unsafe_view",
        "unsafe_split",
        "unsafe_split_with_sizes",
        "empty",
        "empty_like",
        "empty_strided",
        "new_empty",
        "new_empty_strided",
    )
)
# Made of others on some devices. A build without CUDA cannot say that CUDA has a kernel for them.
_WHOLE_ON_CUDA = ("aten._fused_rms_norm", "aten.mish_backward", "aten.silu_backward")
_READS_VALUES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class Output(NamedTuple):
    """One tensor that an operator returns: new memory of `size` bytes, or an argument's."""

    spec: TensorSpec
    size: int
    shares_with: int | None  # which of the operator's tensors


class OperatorInfo:
    """What is the same for every call of one operator."""

    def __init__(
        self, operator: dispatch_api.Operator, device: torch.device, gpu: Gpu | None
    ) -> None:
        self.name = str(operator.overloadpacket)
        self.signature = dispatch_api.signature(operator)
        self.rule = table.rule_for(self.name) or _rule_by_tags(operator)
        self.scratch = cpu_scratch.CPU_SCRATCH.get(self.name) if device.type == "cpu" else None
        self.composite, self.uses_cublas = self.signature.composite, False
        if gpu is not None:
            self.scratch = cuda_scratch.rule_for(self.name, gpu)
            self.uses_cublas = self.name in cuda_scratch.USES_CUBLAS
            whole = self.name in _WHOLE_ON_CUDA or dispatch_api.has_kernel(operator, "CUDA")
            self.composite = self.composite and not whole
        self.reads_values = any(tag in operator.tags for tag in _READS_VALUES)
        self.launches = not (
            operator.is_view or torch.Tag.inplace_view in operator.tags or self.name in _NO_KERNEL
        )
        self.communicates = "c10d" in operator.namespace
        self.in_place = (
            self.signature.written[:1] == [0]
            and self.signature.returned in ([0], [])
            and torch.Tag.inplace_view not in operator.tags
            and self.name not in ("aten.set_", "aten.resize_")
        )

    def written(self, args: Any, kwargs: Any) -> list[FakeTensor]:
        names = self.signature.names
        found = [args[i] if i < len(args) else kwargs.get(names[i]) for i in self.signature.written]
        groups = (value if isinstance(value, list | tuple) else [value] for value in found)
        return [tensor for group in groups for tensor in group if tensor is not None]


def _rule_by_tags(operator: dispatch_api.Operator) -> Rule | None:
    if operator.namespace != "aten":
        return elementwise.free if operator.namespace in ("profiler", "prim") else None
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return elementwise.free
    return elementwise.each_output if torch.Tag.pointwise in operator.tags else None


def call_with(operator: Any, args: Any, kwargs: Any, convert: Callable[[FakeTensor], Any]) -> Any:
    def converted(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [converted(item) for item in value]
        return convert(value) if isinstance(value, FakeTensor) else value

    return operator(*converted(args), **{name: converted(value) for name, value in kwargs.items()})


def results(out: Any, operands: list[torch.Tensor], device: torch.device) -> Any:
    """`out` with an Output for each tensor. Meta tensors are taken to be on `device`.

    So are the host's when `device` is not the host: a modelled GPU's values are computed there.
    """
    if isinstance(out, list | tuple):
        return [results(item, operands, device) for item in out]
    if not isinstance(out, torch.Tensor):
        return out
    if out.layout != torch.strided or out.is_nested or out.is_quantized:
        raise Obstacle("the step uses sparse, nested or quantized tensors")
    storage = dispatch_api.storage_identity(out)
    same = (
        i for i, operand in enumerate(operands) if dispatch_api.storage_identity(operand) == storage
    )
    spec = TensorSpec.of(out, device if out.is_meta or out.is_cpu else out.device)
    return Output(spec, out.untyped_storage().nbytes(), next(same, None))


def infer(operator: Any, info: OperatorInfo, args: Any, kwargs: Any, device: torch.device) -> Any:
    operands: list[torch.Tensor] = []

    def on_meta(tensor: FakeTensor) -> torch.Tensor:
        operands.append(tensor.on_meta())
        return operands[-1]

    on_meta_device = (
        {**kwargs, "device": "meta"} if "device" in info.signature.names[len(args) :] else kwargs
    )
    if kwargs.get("pin_memory"):
        on_meta_device = {k: v for k, v in on_meta_device.items() if k != "pin_memory"}
    try:
        out = call_with(kernels.RESULTS.get(info.name, operator), args, on_meta_device, on_meta)
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
        if info.reads_values or isinstance(error, NotImplementedError):
            raise NeedsValues(f"{info.name} cannot run on shapes alone") from error
        _raise_the_kernels_error(operator, info, args, kwargs)
        raise
    if info.name == "aten.mkldnn_rnn_layer" and args[-1] and _records_gradients(args):
        size = cpu_scratch.lstm_workspace(args[0], hidden=args[10])
        out = (*out[:3], torch.empty(size, dtype=torch.uint8, device="meta"))
    elif info.name == "aten.convolution" and (layout := channels_last(*operands[:2])):
        out = torch.empty_like(out, memory_format=layout)
    elif info.name == "aten.convolution_backward" and (layout := channels_last(*operands[1:3])):
        *grads, bias_grad = out
        laid_out = [g if g is None else torch.empty_like(g, memory_format=layout) for g in grads]
        out = (*laid_out, bias_grad)
    elif info.name == "aten.mkldnn_rnn_layer_backward":
        out = [torch.empty_like(tensor) for tensor in out]
    return results(out, operands, device)


def selected(info: OperatorInfo, args: Any, device: torch.device) -> Any:
    """The result of selecting by masks whose values are known, or None for any other call."""
    if info.name not in ("aten.index", "aten.masked_select"):
        return None
    source, indices = args[0].on_meta(), args[1] if isinstance(args[1], list) else [args[1]]
    if any(i is not None and i.dtype == torch.bool and i.memory.values is None for i in indices):
        return None
    if info.name == "aten.masked_select":
        mask = indices[0].known().expand(torch.broadcast_shapes(source.shape, indices[0].shape))
        return results(source.new_empty(int(mask.sum())), [], device)
    positions: list[Any] = []
    for index in indices:
        if index is not None and index.dtype == torch.bool:
            positions += [each.to("meta") for each in index.known().nonzero(as_tuple=True)]
        else:
            positions.append(None if index is None else index.on_meta())
    return results(torch.ops.aten.index.Tensor(source, positions), [], device)


def _records_gradients(args: Any) -> bool:
    return any(isinstance(arg, FakeTensor) and arg.requires_grad for arg in args)


def _raise_the_kernels_error(operator: Any, info: OperatorInfo, args: Any, kwargs: Any) -> None:
    """Meta kernels word their errors differently from the real ones, which users know."""
    tensors = [
        leaf for leaf in torch_api.tree_leaves((args, kwargs)) if isinstance(leaf, FakeTensor)
    ]
    if not tensors or sum(tensor.memory.size for tensor in tensors) > _LARGEST_REPLAY_BYTES:
        return
    try:
        call_with(operator, args, kwargs, lambda t: torch.zeros(t.spec.shape, dtype=t.spec.dtype))
    except NotImplementedError:
        return
    except (RuntimeError, ValueError, IndexError) as error:
        raise error from None
    raise NeedsValues(f"{info.name} cannot run on shapes alone")
