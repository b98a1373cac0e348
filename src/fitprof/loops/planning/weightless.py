"""Has a script build its models without weights, so that a laptop can plan a model of any size."""

from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from fitprof import host
from fitprof.analysis.units import size
from fitprof.imports import after_import
from fitprof.private.transformers_api import ATTENTION_SETTING
from fitprof.tune.inside import running_trial
from fitprof.tune.protocol import Failure

undo = ExitStack()
replaced_attention: set[str] = set()


def attach(keeps_weights: bool) -> None:
    after_import("torch", _stay_in_place)
    if keeps_weights:
        after_import("torch", _limit_weights)
    else:
        after_import("torch", _drop_weights)
        after_import("transformers.modeling_utils", _load_only_configs)


def _patch(owner: Any, name: str, value: Any) -> None:
    undo.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, value)


def _stay_in_place(torch: Any) -> None:
    move = torch.nn.Module.to

    def cast(module: Any, *arguments: Any, **options: Any) -> Any:
        """Only a type or a memory format is passed on."""
        given = {key: value for key, value in options.items() if key in ("dtype", "memory_format")}
        types = [each for each in arguments if isinstance(each, torch.dtype)]
        return move(module, *types, **given) if types or given else module

    _patch(torch.nn.Module, "to", cast)
    for name in ("cuda", "cpu"):
        _patch(torch.nn.Module, name, lambda module, *_, **__: module)


def _drop_weights(torch: Any) -> None:
    def on_meta(module: Any, name: str, weight: Any) -> Any:
        if type(weight) is not torch.nn.Parameter or weight.is_meta:
            return None
        return torch.nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)

    undo.callback(
        torch.nn.modules.module.register_module_parameter_registration_hook(on_meta).remove
    )


def _limit_weights(torch: Any) -> None:
    """The machine may be a login node, or run another job."""
    allowed, sizes, total = host.free_memory_bytes() // 4, dict[Any, int](), 0

    def count(module: Any, name: str, weight: Any) -> None:
        nonlocal total
        if type(weight) is torch.nn.Parameter:
            total += weight.nbytes - sizes.get((id(module), name), 0)
            sizes[id(module), name] = weight.nbytes
        if total > allowed:
            why = f"its weights take over {size(allowed)}, a quarter of the free memory"
            running_trial().fail(Failure(why, "stopped"))

    undo.callback(torch.nn.modules.module.register_module_parameter_registration_hook(count).remove)


def _load_only_configs(modeling: Any) -> None:
    def from_pretrained(kind: Any, name: Any = None, *arguments: Any, **options: Any) -> Any:
        name = name or options.pop("pretrained_model_name_or_path")
        return _from_config(kind, name, arguments, options)

    _patch(modeling.PreTrainedModel, "from_pretrained", classmethod(from_pretrained))


def _from_config(kind: Any, name: Any, arguments: Any, options: dict[str, Any]) -> Any:
    torch, transformers = import_module("torch"), import_module("transformers")
    # transformers 5 loads weights in the type in which they were saved, and 4 in float32.
    default = "auto" if int(transformers.__version__.split(".")[0]) >= 5 else torch.float32
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None) or default
    quantization, config = options.pop("quantization_config", None), options.pop("config", None)
    attention = options.pop("attn_implementation", None)
    if not isinstance(config, transformers.PretrainedConfig):
        config, _ = kind.config_class.from_pretrained(
            config or name, return_unused_kwargs=True, **options
        )
    config.name_or_path = name
    stored = vars(config).pop("quantization_config", None)
    if dtype == "auto":
        dtype = vars(config).get("dtype") or vars(config).get("torch_dtype") or torch.float32
    attention = attention or getattr(config, ATTENTION_SETTING, None)
    if "flash" in str(attention):  # its package needs a GPU
        replaced_attention.add(str(attention))
        config.update({ATTENTION_SETTING: None})
    elif attention:
        config.update({ATTENTION_SETTING: attention})
    model = kind(config, *arguments).to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    bits = {key: True for key in ("load_in_4bit", "load_in_8bit") if options.get(key)}
    if quantization := quantization or stored or bits:
        _quantize(model, quantization, transformers.BitsAndBytesConfig)
    return model.eval()


def _quantize(model: Any, settings: Any, kind: Callable[..., Any]) -> None:
    given = settings if isinstance(settings, dict) else settings.to_dict()
    if not (given.get("load_in_4bit") or given.get("load_in_8bit")):
        raise ValueError("only bitsandbytes' quantization is planned without the weights")
    settings = kind(**{key: value for key, value in given.items() if not key.startswith("_")})
    heads = [n for n, module in model.named_modules() if module is model.get_output_embeddings()]
    kept = settings.llm_int8_skip_modules or heads or [[*dict(model.named_children())][-1]]
    integration = import_module("transformers.integrations.bitsandbytes")
    integration.replace_with_bnb_linear(model, kept, quantization_config=settings)
    model.is_loaded_in_4bit, model.is_loaded_in_8bit = settings.load_in_4bit, settings.load_in_8bit
