"""The code that runs a job as a row plans it, in the words of the user's loop."""

import re
from collections import Counter
from collections.abc import Iterator
from textwrap import indent

from fitprof.estimator.devices.gpu_table import Datasheet
from fitprof.estimator.planning import blocks
from fitprof.estimator.planning.layouts import styles
from fitprof.estimator.planning.rank import PlannedRank
from fitprof.estimator.planning.recording import PlannedStep
from fitprof.estimator.planning.setting import HUGGING_FACE, precision_named
from fitprof.private import fsdp_api, torch_api
from fitprof.record.plan import Option

_CHECKPOINTING = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
NO_MASTER_WEIGHTS = "Megatron-LM and nanotron need more memory: plan them with master weights"
_ZERO_STAGES = {None: 1, "ddp": 1, "zero1": 1, "zero2": 2}


def of(option: Option, rank: PlannedRank, step: PlannedStep, sheet: Datasheet) -> str:
    lines = "\n".join(_Setup(option, rank, step, sheet).lines()).split("\n")
    imports = sorted({line for line in lines if line.startswith("from ")})
    code = "\n".join(line for line in lines if line not in imports).strip("\n")
    imports[:0] = ["import torch"] * bool(re.search(r"^[^#]*\btorch\.", code, re.MULTILINE))
    text = re.sub(r"\n{3,}", "\n\n", "\n".join([*imports, "", code])).strip("\n")
    # Lightning's two packages do not mix.
    packages = {kind.__module__.partition(".")[0] for kind in type(step.model).__mro__}
    if "pytorch_lightning" in packages:
        return text.replace("from lightning.pytorch", "from pytorch_lightning")
    return text


def _call(function: str, **arguments: object) -> str:
    """Arguments that are None are left out."""
    given = [f"{name}={value}" for name, value in arguments.items() if value is not None]
    line = f"{function}({', '.join(given)})"
    return line if len(line) < 80 else f"{function}(\n{indent(_listed(given), '    ')})"


def _listed(items: list[str]) -> str:
    return "".join(f"{item},\n" for item in items)


class _Setup:
    """One row's."""

    def __init__(
        self, option: Option, rank: PlannedRank, step: PlannedStep, sheet: Datasheet
    ) -> None:
        self._option, self._rank, self._step = option, rank, step
        self._setting, self._sharding = rank.setting, rank.setting.sharding
        self._nodes = -(-option.devices // sheet.gpus_per_node)
        self._nodes = next(
            n for n in range(self._nodes, option.devices + 1) if not option.devices % n
        )
        self._blocks = blocks.find(step.model, step.block)
        self._checkpoints = self._setting.checkpointing and bool(self._blocks)
        self._is_lightning_module = hasattr(step.model, "manual_backward")

    def lines(self) -> Iterator[str]:
        option, setting, sharding = self._option, self._setting, self._sharding
        if setting.quantize and not self._step.own_quantization:
            yield from self._quantization()
        divided = option.tensor_parallel > 1
        if option.pipeline_parallel > 1 or (
            divided and (setting.master_weights or setting.replicated)
        ):
            yield from self._megatron()
        elif (
            (option.by_deepspeed and not divided)
            or option.offload == "optimizer"
            or (option.master_weights and not sharding)
        ):
            yield from self._deepspeed()
        elif setting.loop == HUGGING_FACE and not divided and option.strategy != "hsdp":
            yield from self._deepspeed() if setting.shards_state else self._training_arguments()
        elif divided or (sharding and not sharding.flat):
            yield from self._parallelize()
        else:
            yield from self._lightning_strategy()

    @property
    def _half(self) -> str:
        stored, autocast = precision_named(self._option.precision)
        return str(autocast or stored or "torch.float32")

    def _quantization(self) -> Iterator[str]:
        yield "# Give this to from_pretrained as quantization_config, before you add the adapters."
        yield "from transformers import BitsAndBytesConfig"
        if self._option.quantize == "8bit":
            yield "quantization = BitsAndBytesConfig(load_in_8bit=True)\n"
            return
        settings = {"bnb_4bit_quant_type": '"nf4"', "bnb_4bit_use_double_quant": True}
        settings |= {"bnb_4bit_compute_dtype": self._half}
        settings |= {"bnb_4bit_quant_storage": self._half if self._sharding else None}
        yield f"quantization = {_call('BitsAndBytesConfig', load_in_4bit=True, **settings)}\n"

    def _find_blocks(self, model: str) -> str:
        """By their class if that tells them apart, and else by their names."""
        kinds = sorted({fsdp_api.class_name(block) for block in self._blocks})
        named = dict(self._step.model.named_modules())
        if sum(fsdp_api.class_name(m) in kinds for m in named.values()) == len(self._blocks):
            return f"blocks = [m for m in {model}.modules() if type(m).__name__ in {kinds}]"
        names = [torch_api.plain_name(n) for n, module in named.items() if module in self._blocks]
        return f"blocks = [{model}.get_submodule(name) for name in {names}]"

    def _in_lightning(self, strategy: str | None) -> str:
        option = self._option
        precision = (
            option.precision.replace("true", "mixed") if option.master_weights else option.precision
        )
        return "from lightning.pytorch import Trainer\ntrainer = " + _call(
            "Trainer",
            accelerator='"gpu"',
            devices=option.devices // self._nodes,
            num_nodes=self._nodes if self._nodes > 1 else None,
            strategy=strategy,
            precision=f'"{precision}"',
            accumulate_grad_batches=option.accumulation if option.accumulation > 1 else None,
        )

    def _lightning_strategy(self) -> Iterator[str]:
        sharding, setting = self._sharding, self._setting
        if sharding is None:
            if self._checkpoints:
                yield f"from {_CHECKPOINTING} import apply_activation_checkpointing\n"
                yield self._find_blocks("model")
                yield "apply_activation_checkpointing(model, check_fn=lambda m: m in blocks)"
            if setting.shards_state:
                yield "from torch.distributed.optim import ZeroRedundancyOptimizer\n"
                yield "def shard(kind, weights, **settings):  # in configure_optimizers"
                yield "    return ZeroRedundancyOptimizer(weights, kind, **settings)\n"
            yield self._in_lightning('"ddp"' if setting.replicated else None)
            return
        in_blocks = sharding.in_blocks and self._blocks
        yield "from lightning.pytorch.strategies import FSDPStrategy"
        yield from ["from torch.distributed.fsdp import MixedPrecision"] * bool(sharding.gathered)
        if in_blocks or self._checkpoints:
            yield "from torch.distributed.fsdp.wrap import CustomPolicy\n"
            yield self._find_blocks("model")
        policy, types = "CustomPolicy(lambda m: m in blocks)", ", ".join([self._half] * 3)
        yield "strategy = " + _call(
            "FSDPStrategy",
            auto_wrap_policy=policy if in_blocks else None,
            activation_checkpointing_policy=policy if self._checkpoints else None,
            sharding_strategy=None if sharding.reshards else '"SHARD_GRAD_OP"',
            mixed_precision=f"MixedPrecision({types})" if sharding.gathered else None,
            cpu_offload=True if setting.offload else None,
        )
        yield self._in_lightning("strategy")

    def _parallelize(self) -> Iterator[str]:
        option, sharding = self._option, self._sharding
        shards = (sharding and sharding.ranks) or option.data_parallel
        sizes = {"replicas": option.data_parallel // shards, "data": shards}
        sizes = {name: n for name, n in sizes.items() if n > 1 or name == "data"}
        data = ", ".join(f'"{name}"' for name in sizes)
        sizes |= {"tensor": option.tensor_parallel} if option.tensor_parallel > 1 else {}
        yield f"from torch.distributed import {'fsdp, ' * bool(sharding)}init_device_mesh"
        yield from [
            f"from {_CHECKPOINTING} import apply_activation_checkpointing"
        ] * self._checkpoints
        body = [
            f"sizes = {sizes}".replace("'", '"'),
            'mesh = init_device_mesh("cuda", (*sizes.values(),), mesh_dim_names=(*sizes,))',
            *[self._find_blocks("model")] * bool(sharding or self._checkpoints),
        ]
        if option.tensor_parallel > 1:
            yield from styles.IMPORTS
            tape = self._rank.recordings.first
            body += styles.lines(self._step.model, tape, self._rank.divider.splits(tape))
        if self._checkpoints:
            body.append("apply_activation_checkpointing(model, check_fn=lambda m: m in blocks)")
        if self._checkpoints and sharding:
            body.append("blocks = [m for m in model.modules() if {*m.children()} & {*blocks}]")
        if sharding:
            mixed = sharding.gathered or option.master_weights
            policy = f"fsdp.MixedPrecisionPolicy({self._half}, {sharding.reduced or self._half})"
            call = _call(
                "fsdp.fully_shard",
                module="unit",
                mesh=f"mesh[{data}]",
                reshard_after_forward=None if sharding.reshards else False,
                mp_policy=policy if mixed else None,
                offload_policy="fsdp.CPUOffloadPolicy()" if option.offload else None,
            )
            body += ["for unit in (*blocks, model):", indent(call.replace("module=", ""), "    ")]
            if self._is_lightning_module:
                body.append('fsdp.register_fsdp_forward_method(model, "training_step")')
        in_own_loop = self._setting.loop == HUGGING_FACE or option.offload
        if in_own_loop:
            yield "\ndef parallelize(model):  # for your own loop: the Trainer has no such layout"
        else:
            yield "from lightning.pytorch.strategies import ModelParallelStrategy"
            whose = "self" if self._is_lightning_module else "the planned model"
            yield f"\ndef parallelize(model):  # call it in configure_model, with {whose}"
        yield indent("\n".join(body), "    ") + "\n"
        if not in_own_loop:
            layout = f"{option.data_parallel}, {option.tensor_parallel}"
            yield self._in_lightning(f"ModelParallelStrategy({layout})")

    def _launch(self) -> str:
        nodes = f" --nnodes {self._nodes}" * (self._nodes > 1)
        return f"# torchrun{nodes} --nproc-per-node {self._option.devices // self._nodes} train.py"

    def _training_arguments(self, **more: object) -> Iterator[str]:
        option, sharding = self._option, None if more else self._sharding
        if sharding:
            config: dict[str, object] = {"version": 1 if sharding.flat else 2}
            if sharding.flat:
                config["reshard_after_forward"] = (
                    "full_shard" if sharding.reshards else "shard_grad_op"
                )
            config |= {} if sharding.reshards or sharding.flat else {"reshard_after_forward": False}
            kinds = sorted(Counter(map(fsdp_api.class_name, self._blocks)))
            config |= {"transformer_layer_cls_to_wrap": kinds} if kinds else {}
            config |= {"cpu_offload": True} if option.offload else {}
            more = {"fsdp": True, "fsdp_config": str(config).replace("'", '"')}
            if option.accumulation > 1 and not sharding.skips_sync:
                more["accelerator_config"] = (
                    '{"gradient_accumulation_kwargs": {"sync_each_batch": True}}'
                )
        is_mixed = option.precision.endswith("mixed") or option.master_weights
        weights = next(
            (w.dtype for w in self._step.model.parameters() if w.is_floating_point()), None
        )
        dtype = weights if is_mixed or "32" in option.precision else self._half
        yield from [f"# Load the model with dtype={dtype}."] * (not self._step.own_quantization)
        yield "from transformers import TrainingArguments"
        yield "# Keep your other arguments, such as optim."
        yield "args = " + _call(
            "TrainingArguments",
            per_device_train_batch_size=self._step.batch_size,
            gradient_accumulation_steps=option.accumulation if option.accumulation > 1 else None,
            bf16=True if is_mixed and "bf16" in option.precision else None,
            fp16=True if is_mixed and "bf16" not in option.precision else None,
            gradient_checkpointing=option.checkpointing or None,
            **more,
        )
        yield from [self._launch()] * (option.devices > 1)

    def _deepspeed(self) -> Iterator[str]:
        option = self._option
        stage = _ZERO_STAGES.get(option.strategy, 3)
        stage *= bool(option.offload or option.strategy not in (None, "ddp"))
        yield "# This takes DeepSpeed, against which the figures were not checked."
        if self._setting.loop == HUGGING_FACE:
            zero: dict[str, object] = {"stage": stage}
            zero |= {"offload_optimizer": {"device": "cpu"}} if option.offload else {}
            zero |= {"offload_param": {"device": "cpu"}} if option.offload == "all" else {}
            automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
            config = dict.fromkeys(automatic, "auto") | {"zero_optimization": zero}
            config |= {name: {"enabled": "auto"} for name in ("bf16", "fp16")}
            yield from self._training_arguments(deepspeed=str(config).replace("'", '"'))
            return
        yield "from lightning.pytorch.strategies import DeepSpeedStrategy\n"
        if self._checkpoints:
            yield f"from {_CHECKPOINTING} import apply_activation_checkpointing"
            yield self._find_blocks("model")
            yield "apply_activation_checkpointing(model, check_fn=lambda m: m in blocks)"
        offloads = {
            "offload_optimizer": bool(option.offload) or None,
            "offload_parameters": option.offload == "all" or None,
        }
        yield self._in_lightning(_call("DeepSpeedStrategy", stage=stage, **offloads))

    def _megatron(self) -> Iterator[str]:
        option, counts = self._option, self._option.blocks_of_stages
        yield "# No Trainer runs this layout. Megatron-LM, nanotron and torchtitan do."
        if counts:
            yield f"# The stages have {', '.join(map(str, counts))} blocks, in the 1F1B schedule."
        yield "# In the flags of Megatron-LM:"
        flags = {
            "tensor-model-parallel-size": option.tensor_parallel,
            "sequence-parallel": option.tensor_parallel > 1,
            "pipeline-model-parallel-size": option.pipeline_parallel,
            "pipeline-model-parallel-layout": _layout(counts) if len({*counts}) > 1 else None,
            "micro-batch-size": self._step.batch_size,
            "global-batch-size": option.global_batch,
            "bf16": "bf16" in option.precision,
            "fp16": option.precision.startswith("16"),
            "use-distributed-optimizer": self._setting.shards_state,
            "use-torch-fsdp2": bool(self._sharding) and option.data_parallel > 1,
            "optimizer-cpu-offload": bool(option.offload),
            "recompute-granularity full --recompute-method uniform --recompute-num-layers 1": (
                option.checkpointing
            ),
        }
        for name, value in flags.items():
            yield from [f"#   --{name}{'' if value is True else f' {value}'}"] * bool(value)
        if not option.master_weights and "16" in option.precision and not self._sharding:
            yield f"# {NO_MASTER_WEIGHTS}."


def _layout(counts: list[int]) -> str:
    """Megatron-LM's notation: the embedding, each stage's layers, and the loss."""
    return (
        '"E'
        + "|".join(f"t*{count}," if count else "" for count in counts).replace(",|", "|")
        + 'L"'
    )
