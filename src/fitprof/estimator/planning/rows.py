"""Makes a plan's rows: each combination's memory and time, with what is to be said of it."""

from collections import defaultdict

from fitprof.analysis.units import size
from fitprof.estimator.devices.gpu import Gpu
from fitprof.estimator.devices.gpu_table import Datasheet
from fitprof.estimator.devices.tf32 import uses_tf32
from fitprof.estimator.planning import setups
from fitprof.estimator.planning.layouts import styles
from fitprof.estimator.planning.layouts.part import CannotDivide
from fitprof.estimator.planning.planner import Planner
from fitprof.estimator.planning.rank import PlannedRank
from fitprof.estimator.planning.request import Choice, Request
from fitprof.estimator.planning.setting import Setting, usual
from fitprof.estimator.planning.timing import NoRate
from fitprof.estimator.result import Estimate
from fitprof.estimator.routes import MODELS_ERRORS
from fitprof.estimator.tape import Tape
from fitprof.record.plan import Option
from fitprof.record.redact import describe

_MIB = 1 << 20
# Outside torch's allocator, as users' out-of-memory reports have it.
_CONTEXT_A_MULTIPROCESSOR, _NCCL_ON_PCIE, _NCCL_ON_NVLINK = 5 * _MIB, 256 * _MIB, 1024 * _MIB
_DEEPSPEED_BUCKETS = 2 * 2 * 500_000_000  # its default: two, each of 5e8 elements in 16 bits
_DEEPSPEED = (
    "DeepSpeed is planned as the same stage of ZeRO in torch, and was not checked. "
    f"{size(_DEEPSPEED_BUCKETS)} are set aside for its buckets"
)
_ONE_UNIT = (
    "Without an auto_wrap_policy, FSDP shards the model as one unit, and so gathers all of it at "
    "once on every GPU. With a unit for each block it would reserve {}; name the strategy in the "
    "plan's own options to get that set-up"
)
_NEEDS_CHANGES = "The model needs changes before torch can split it, which the set-up names"


class Refused(Exception):
    """This model has no such row. The message is a clause that says why."""


def tokens_in(tape: Tape) -> int | None:
    """The positions of one batch: those that the largest embedding looks up."""
    lookups = [
        call for call in tape.calls if call.name == "aten.embedding" and len(call.inputs) > 1
    ]
    largest = max(lookups, key=lambda call: call.inputs[0].elements, default=None)
    return largest.inputs[1].elements if largest and len(largest.inputs[1].shape) > 1 else None


def available_bytes(gpu: Datasheet, devices: int) -> int:
    """The GPU's memory, less what the CUDA context and NCCL's buffers take."""
    nccl = (_NCCL_ON_PCIE if gpu.on_pcie else _NCCL_ON_NVLINK) * (devices > 1)
    context = _CONTEXT_A_MULTIPROCESSOR * gpu.multiprocessors
    return gpu.memory_bytes - context - nccl


def _ideal_ms(estimate: Estimate, sheet: Datasheet) -> float | None:
    """Of the model's matmuls at the data sheet's peak, without those that are recomputed."""
    seconds = 0.0
    for kind, macs in estimate.macs_by_kind.items():
        family, dtype = kind.split()
        if (peak := sheet.peak(dtype, uses_tf32(family) and sheet.takes_tf32(family))) is None:
            return None
        seconds += 2 * macs / peak
    needed = 1 - (estimate.recomputed_macs or 0) / (sum(estimate.macs_by_kind.values()) or 1)
    return 1000 * seconds * needed if seconds and not estimate.uncounted else None


class Rows:
    """Makes the rows, and collects the notes on each."""

    def __init__(self, planner: Planner, request: Request) -> None:
        self._planner, self._request, self._step = planner, request, planner.step
        self.notes: defaultdict[str, list[Option]] = defaultdict(list)
        self.unchecked: defaultdict[str, list[Option]] = defaultdict(list)
        self._made: set[Choice] = set()

    def option(self, choice: Choice) -> Option | None:
        """None for a repeat of an earlier row. Raises `Refused`."""
        sheet = choice.gpu
        rate = 1e9 * sheet.memory_gb_per_s
        gpu = Gpu(sheet.name, sheet.generation, sheet.memory_bytes, sheet.multiprocessors, rate)
        if choice.quantize and not self._step.can_be_quantized:
            raise Refused(
                "quantize is for frozen linear layers, and the model has none: add LoRA adapters"
            )
        choice = choice._replace(accumulation=self._accumulation(choice))
        rank = self._planner.rank(self._setting(choice), gpu)
        estimate = self._planner.estimates[rank.recordings]
        by_itself = bool(estimate.recomputed_macs) and not choice.checkpointing
        choice = choice._replace(
            checkpointing=choice.checkpointing or (by_itself and self._is_in_blocks(estimate)),
            quantize=self._step.own_quantization or choice.quantize,
        )
        if choice in self._made:
            return None
        self._made.add(choice)
        try:
            option = self._with_memory(choice, rank, gpu)
        except CannotDivide as error:
            raise Refused(f"the model cannot be divided: {error}") from None
        self._add_time(option, rank, sheet, estimate)
        option.setup = setups.of(option, rank, self._step, sheet)
        for text, applies in (
            ("The model recomputes activations by itself, which the figures include", by_itself),
            (_DEEPSPEED, choice.by_deepspeed),
            (setups.NO_MASTER_WEIGHTS, setups.NO_MASTER_WEIGHTS in option.setup),
            (_NEEDS_CHANGES, styles.BY_HAND[0] in option.setup),
        ):
            self.notes[text] += [option] * applies
        if option.one_unit and (sharding := rank.setting.sharding):
            in_blocks = rank.setting._replace(sharding=sharding._replace(in_blocks=True))
            usage = self._planner.rank(in_blocks, gpu).footprint(gpu).usage
            self.notes[_ONE_UNIT.format(size(usage.reserved_bytes))].append(option)
        return option

    def _is_in_blocks(self, estimate: Estimate) -> bool:
        """Else it recomputes only a part, such as its loss, and checkpointing would add more."""
        return 2 * (estimate.recomputed_macs or 0) > estimate.forward_macs

    def _accumulation(self, choice: Choice) -> int:
        wanted, replicas = self._request.global_batch, choice.data_parallel
        if wanted is None:
            return choice.accumulation
        if not (batch := self._step.batch_size):
            raise ValueError("global_batch needs an input whose first dimension is the batch")
        if wanted % (batch * replicas):
            raise Refused(
                f"global_batch={wanted} is no multiple of {replicas} data-parallel "
                f"rank{'s' * (replicas > 1)} × a batch of {batch}"
            )
        return wanted // (batch * replicas)

    def _setting(self, choice: Choice) -> Setting:
        replicas, loop = choice.data_parallel, self._request.loop
        alone = replicas == 1 and choice.devices > 1  # a model-parallel job with one copy
        strategy = None if alone and choice.strategy in ("ddp", "zero1") else choice.strategy
        plain = (choice.precision, choice.checkpointing, choice.accumulation)
        setting = usual(strategy, replicas, *plain, loop)
        sharding = choice.own_sharding or setting.sharding
        on_node = max(1, choice.gpu.gpus_per_node // choice.tensor_parallel)
        if sharding and strategy == "hsdp" and replicas > on_node:
            sharding = sharding._replace(ranks=on_node)
        names = ("tensor_parallel", "pipeline_parallel", "master_weights", "quantize", "offload")
        return setting._replace(sharding=sharding, **{n: getattr(choice, n) for n in names})

    def _with_memory(self, choice: Choice, rank: PlannedRank, gpu: Gpu) -> Option:
        available, batch = available_bytes(choice.gpu, choice.devices), self._step.batch_size
        available -= _DEEPSPEED_BUCKETS * choice.by_deepspeed
        usage, fits, parts, offloaded_bytes = rank.footprint(gpu, available)
        settings = {k: v for k, v in choice._asdict().items() if k in Option.__struct_fields__}
        settings["gpu"] = choice.gpu.name
        option = Option(
            **settings,
            global_batch=batch and batch * choice.accumulation * choice.data_parallel,
            blocks_of_stages=rank.blocks_of_stages,
            one_unit=bool(rank.setting.sharding and not rank.setting.sharding.in_blocks),
            peak_bytes=usage.peak_bytes,
            reserved_bytes=usage.reserved_bytes,
            peak_parts=parts,
            available_bytes=available,
            fits=fits,
            max_batch_size=None,
        )
        if usage.retries:
            text = "The allocator must empty its cache to fit, which slows steps and may fail"
            self.notes[text].append(option)
        if choice.offload:
            text = f"Offloading takes {size(offloaded_bytes)} of the host's memory for each GPU"
            self.notes[text].append(option)
        if (sharding := rank.setting.sharding) and sharding.skips_sync and choice.accumulation > 1:
            text = (
                "Under accumulation the Trainer reduces gradients once an update, so each GPU "
                'keeps them whole. strategy="zero3" reduces them after every batch'
            )
            self.notes[text] += [option] * (choice.data_parallel > 1)
        try:
            if batch != rank.recordings.given:
                raise ValueError("its samples are joined in one row")
            option.max_batch_size = rank.largest_batch(gpu, available, fits)
        except MODELS_ERRORS as error:
            text = f"max_batch_size is absent, since another batch size gave {describe(error)}"
            self.notes[text].append(option)
        return option

    def _add_time(
        self, option: Option, rank: PlannedRank, sheet: Datasheet, cost: Estimate
    ) -> None:
        try:
            times, option.expected_error, unchecked, bubble_ms = rank.predict(
                sheet, quantize=option.quantize
            )
        except NoRate as error:
            text = f"Times are absent, since the {sheet.name} has no known rate in {error}"
            if sheet.generation < (8, 0) and "bf16" in option.precision:
                text += '. It has no bfloat16 in hardware, so plan it in "16-mixed"'
            self.notes[text].append(option)
            return
        for kind in unchecked:
            self.unchecked[kind].append(option)
        option.forward_ms, option.backward_ms, option.optimizer_ms, option.communication_ms = times
        option.step_ms = sum(times)
        option.bubble_ms = bubble_ms if option.pipeline_parallel > 1 else None
        if not option.step_ms:
            return
        if ideal_ms := _ideal_ms(cost, sheet):
            option.mfu = ideal_ms * option.data_parallel / option.devices / option.step_ms
        batches_per_s, request = 1000 * option.data_parallel / option.step_ms, self._request
        samples, tokens = self._step.batch_size, tokens_in(rank.recordings.first)
        option.samples_per_s = samples * batches_per_s if samples else None
        option.tokens_per_s = tokens * batches_per_s if tokens else None
        for amount, rate in (
            (request.samples, option.samples_per_s),
            (request.tokens, option.tokens_per_s),
        ):
            if amount is not None and rate:
                option.hours, price = amount / rate / 3600, request.prices.get(option.gpu)
                option.cost = None if price is None else option.hours * price * option.devices
