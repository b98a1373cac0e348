"""The estimator on a model of each timm family, and on Hugging Face's architectures.

Each estimate's MACs are compared with torch's own counter, on meta tensors. Name `timm` or
`transformers` to run that part alone.
"""

import sys
import warnings

import torch
from torch.utils.flop_counter import FlopCounterMode

import fitprof
from benchmarks.common import judge, show

TEXT = {
    "CausalLM": "gpt2 llama mistral mixtral qwen2 qwen3 qwen3_moe gemma2 gemma3_text phi3 falcon "
    "gpt_neox opt bloom olmo2 starcoder2 mamba",
    "MaskedLM": "bert roberta distilbert albert deberta-v2 electra modernbert",
    "Seq2SeqLM": "t5 bart",
}
IMAGES = ["vit", "swin", "convnext", "resnet", "dinov2", "beit", "segformer"]
DEPTHS = ("num_hidden_layers", "num_layers", "num_decoder_layers", "decoder_layers")


def timm_jobs():
    import timm

    for family in timm.list_modules():
        if names := timm.list_models(module=family):
            small = (n for size in ("atto", "tiny", "small") for n in names if size in n)

            def build(name=next(small, names[0])):  # noqa: B008
                model = timm.create_model(name)
                size = model.pretrained_cfg.get("input_size", (3, 224, 224))
                return model, {"x": torch.empty(2, *size)}, None

            yield family, build


def transformers_jobs():
    import transformers

    def job(kind, name, inputs):
        def build():
            config = transformers.AutoConfig.for_model(name)
            for key in DEPTHS if kind in TEXT else ():
                if getattr(config, key, 0) > 2:
                    setattr(config, key, 2)
            config.decoder_start_token_id = getattr(config, "decoder_start_token_id", None) or 0
            model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
            return model, inputs, lambda output: output.loss

        return name, build

    ids, classes = torch.ones(2, 32, dtype=torch.long), torch.zeros(2, dtype=torch.long)
    for kind, names in TEXT.items():
        yield from (job(kind, name, {"input_ids": ids, "labels": ids}) for name in names.split())
    images = {"pixel_values": torch.empty(2, 3, 224, 224), "labels": classes}
    yield from (job("ImageClassification", name, images) for name in IMAGES)
    sounds = {"input_features": torch.empty(2, 80, 3000), "labels": ids}
    yield job("SpeechSeq2Seq", "whisper", sounds)
    yield job("CTC", "wav2vec2", {"input_values": torch.empty(2, 16000), "labels": ids[:, :8]})


def reference_macs(model, inputs):
    """None for a model that needs values."""
    try:
        with FlopCounterMode(display=False) as counter:
            model(**{name: tensor.to("meta") for name, tensor in inputs.items()})
    except (RuntimeError, TypeError, ValueError):
        return None
    return counter.get_total_flops() // 2


def problem_of(build):
    """What is wrong, and whether torch's counter could check the model."""
    try:
        with torch.device("meta"):
            model, inputs, loss = build()
    except (RuntimeError, TypeError, ValueError):  # its constructor reads values
        model, inputs, loss = build()
        model.to("meta")
    try:
        cost = fitprof.estimate(model, kwargs=inputs, loss=loss, optimizer=torch.optim.AdamW)
    except Exception as error:  # noqa: BLE001
        return f"{type(error).__name__}: {error}"[:200], False
    if cost.uncounted:
        return f"uncounted: {', '.join(cost.uncounted)}", False
    theirs = reference_macs(model, inputs)
    off = theirs and abs(cost.forward_macs / theirs - 1) > 0.001
    return f"{cost.forward_macs:,} MACs, and torch counts {theirs:,}" if off else "", bool(theirs)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for library in sys.argv[1:] or ("timm", "transformers"):
        results = {name: problem_of(build) for name, build in globals()[f"{library}_jobs"]()}
        rows = [[name, problem] for name, (problem, _) in results.items() if problem]
        checked = sum(known for _, known in results.values())
        title = f"{library}: {len(results)} models, {checked} compared with torch's counter"
        show(title, ["model", "problem"], rows or [["all", "none"]])
        judge(f"{library}: every model is counted in full", not rows)
