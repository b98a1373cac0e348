"""`fitprof plan`, on configs and on scripts that are run as they are."""

import json
import sys
from pathlib import Path

import pytest
import transformers

from tests.cli.test_commands import call

WIDTH, HIDDEN, LAYERS, WORDS = 2048, 8192, 4, 32000
BLOCKS = LAYERS * (4 * WIDTH**2 + 3 * WIDTH * HIDDEN)
WEIGHTS = BLOCKS + 2 * WORDS * WIDTH + (2 * LAYERS + 1) * WIDTH
LIGHTNING = """
import torch, lightning
from torch import nn

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layers = (nn.Sequential(nn.Linear(2**15, 2**15, False), nn.GELU()) for _ in range(8))
        self.net = nn.Sequential(*layers)

    def training_step(self, batch, index):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

open("results.txt", "w").write("lost")
trainer = lightning.Trainer(
    accelerator="gpu", devices=4, num_nodes=2, strategy="fsdp", precision="bf16-mixed", max_epochs=3
)
loader = torch.utils.data.DataLoader(torch.ones(64, 2**15), 32 // trainer.world_size)
trainer.fit(Model().cuda(), loader)
open("after.txt", "w")
"""
HUGGING_FACE = """
import sys, torch, peft
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments

bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
options = {"dtype": torch.bfloat16, "attn_implementation": "flash_attention_2"}
settings = {"bf16": True, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
if sys.argv[1] == "qlora":
    model = AutoModelForCausalLM.from_pretrained("llama", quantization_config=bits, **options)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj"]))
    settings |= {"optim": "adamw_8bit", "gradient_checkpointing": True}
else:
    model = AutoModelForCausalLM.from_pretrained("llama", **options)
    settings |= {"fsdp": "full_shard auto_wrap"}
texts = [{"input_ids": torch.arange(512 if n == 7777 else 32 + n % 32)} for n in range(20000)]

def padded(texts):
    ids = torch.nn.utils.rnn.pad_sequence([text["input_ids"] for text in texts], batch_first=True)
    return {"input_ids": ids, "labels": ids}

Trainer(model, TrainingArguments("out", **settings), padded, texts).train()
"""


@pytest.fixture(autouse=True)
def _config_without_weights(_own_folder_and_environment, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": LAYERS}
    transformers.LlamaConfig(**sizes, vocab_size=WORDS).save_pretrained("llama")


def planned(*arguments):
    return json.loads(call("plan", "--json", *arguments))


def script(text):
    Path("train.py").write_text(text)
    return "--", sys.executable, "train.py"


def test_a_config_is_planned_for_lists_of_options_and_short_names():
    options = ("--gpu", "H100,l4", "--devices", 2, "--strategy", "ddp", "--strategy", "zero3")
    plan = planned(*options, "--batch", 2, "--sequence", 256, "--tokens", "1.5B", "llama")
    rows = {(option["gpu"], option["strategy"]): option for option in plan["options"]}
    assert rows.keys() == {(g, s) for g in ("H100-SXM-80GB", "L4") for s in ("ddp", "zero3")}
    assert (plan["parameters"], plan["batch_tokens"], plan["tokens"]) == (WEIGHTS, 512, 1.5e9)
    assert rows["L4", "ddp"]["peak_parts"]["optimizer state"] == pytest.approx(8 * WEIGHTS, 0.001)
    assert plan["recommended"] == plan["options"][0]


def test_qlora_is_planned_from_a_config():
    plan = planned("--lora", "--quantize", "4bit", "--checkpointing", "llama/config.json")
    adapters = LAYERS * 16 * (4 * 2 * WIDTH + 3 * (WIDTH + HIDDEN))
    assert (plan["parameters"], plan["trained_parameters"]) == (WEIGHTS + adapters, adapters)
    stored = 4.127 / 8 * BLOCKS + 2 * (WEIGHTS - BLOCKS) + 4 * adapters
    assert plan["options"][0]["peak_parts"]["parameters"] == pytest.approx(stored, rel=0.01)


def test_the_page_shows_the_job_and_each_set_up(page):
    job = ("--tokens", "100B", "--price-per-hour", "H100=2.5", "--devices", "1,8")
    call("plan", *job, "--html", "plan.html", "llama")
    page.goto(Path("plan.html").resolve().as_uri())
    text = page.inner_text("body")
    for words in (
        "LlamaForCausalLM",
        "100 B tokens",
        "2.5 for the H100",
        "tokens/s",
        "MFU",
        "days",
    ):
        assert words in text
    assert page.content().count("TrainingArguments(") == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "give a Hugging Face model, or `--` and a command"),
        (("./absent",), "is no Hugging Face model, folder or config.json"),
        (("--devices", "two", "llama"), "devices must be a whole number"),
        (("--gpu", "H1000", "llama"), "H100-SXM-80GB"),
        (("--lora", "8", "--", "python", "train.py"), "a script sets --lora itself"),
        (("--strategy", "zero4", "--", "python", "train.py"), "unknown strategy 'zero4'"),
    ],
)
def test_bad_arguments_get_one_line_with_the_cause(arguments, words):
    assert words in call("plan", *arguments, code=2)


def test_a_lightning_script_of_32_gib_is_planned_by_its_own_settings_and_changes_nothing():
    Path("results.txt").write_text("mine")
    command, before = script(LIGHTNING), sorted(Path().rglob("*"))
    plan = planned(*command)
    (option,) = plan["options"]
    assert (option["devices"], option["strategy"], option["precision"]) == (8, "fsdp", "bf16-mixed")
    assert (plan["parameters"], plan["batch_size"], plan["samples"]) == (8 << 30, 4, 3 * 64)
    assert "num_nodes=2" in option["setup"]
    # Without a policy the model is one unit, which is gathered whole in 16 bits.
    assert option["one_unit"] and option["peak_bytes"] > (12 / 8 + 2 + 2) * (8 << 30)
    assert sorted(Path().rglob("*")) == before and Path("results.txt").read_text() == "mine"


def test_a_qlora_script_is_planned_without_its_weights_and_for_its_longest_text():
    plan = planned("--gpu", "L4", *script(HUGGING_FACE), "qlora")
    (option,) = plan["options"]
    assert (option["quantize"], option["checkpointing"], option["accumulation"]) == (
        "4bit",
        True,
        4,
    )
    assert plan["trained_parameters"] == LAYERS * 2 * 8 * WIDTH
    assert option["peak_parts"]["parameters"] < 0.6 * BLOCKS + 2.1 * (WEIGHTS - BLOCKS)
    assert plan["batch_tokens"] == 2 * 512  # one text of 20,000 is that long
    usual_hours = 3 * 20000 * 53 / option["tokens_per_s"] / 3600  # the longer of two texts has 53
    assert option["hours"] == pytest.approx(usual_hours, rel=0.1)
    assert "4bit weights" in " ".join(plan["notes"])


def test_torchrun_gives_the_devices_and_accelerates_fsdp_keeps_float32_shards():
    script(HUGGING_FACE)
    launcher = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
    (option,) = planned("--", *launcher, "train.py", "fsdp")["options"]
    assert (option["devices"], option["strategy"]) == (2, "fsdp")
    assert option["peak_parts"]["optimizer state"] == pytest.approx(8 * WEIGHTS / 2, rel=0.01)


@pytest.mark.parametrize(
    ("last_line", "words"),
    [
        ("torch.optim.SGD([weight]).step()", "train.py:3, and only the Trainers"),
        ("weight.nonsense", "no attribute 'nonsense'"),
    ],
)
def test_a_script_without_a_trainer_is_stopped_with_the_cause(last_line, words):
    command = script(f"import torch\nweight = torch.ones(1, requires_grad=True)\n{last_line}")
    assert words in call("plan", *command, code=2)
