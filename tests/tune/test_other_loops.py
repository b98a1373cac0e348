"""Trials of unchanged scripts for Hugging Face's Trainer, Accelerate and `fitprof.Profiler`."""

import sys
import threading
from pathlib import Path

import pytest

from fitprof.loops.trial.epochs import planned_length
from fitprof.tune import edits
from fitprof.tune.files.overlay import Unavailable
from fitprof.tune.protocol import TrialConfig
from tests.tune.scripts import files_here, line_of, measured, run_trials, turn

HEAD = """
import os, time, torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

class Data(Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        time.sleep(0.01)
        ids = torch.full((8,), index % 50)
        return {"input_ids": ids, "labels": ids}
"""
PARTS = """
model = torch.nn.Embedding(50, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loader = DataLoader(Data(), 2)

def loss_of(batch):
    time.sleep(0.02)
    return model(batch["input_ids"]).square().mean()
"""
INF = float("inf")
CYCLE = "def cycle():\n while True:\n  yield from loader\n"
FIRST = TrialConfig(profile=True, stays=True, draws=0)


def script(*parts):
    Path("train.py").write_text("".join([HEAD, *parts]))
    return [sys.executable, "train.py"]


def said(attempt):
    log = (attempt.folder / "output.log").read_text().splitlines()
    return list(dict.fromkeys(line for line in log if line.startswith("saw ")))


HUGGING_FACE = """
import transformers

class Witness(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, train_dataloader, **_):
        time.sleep(0.04)
        print("saw", train_dataloader.num_workers, model.is_gradient_checkpointing, args.bf16)

    def on_train_end(self, *_, **__):
        print("saw the end")

    on_save = on_train_end

config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2)
arguments = transformers.TrainingArguments(
    "out", use_cpu=True, num_train_epochs=5, per_device_train_batch_size=2, save_steps=2,
    gradient_accumulation_steps=2, gradient_checkpointing=True, eval_strategy="epoch",
    per_device_eval_batch_size=2, disable_tqdm=True, report_to="mlflow", push_to_hub=True,
)
model = transformers.GPT2LMHeadModel(config)
data = {"train_dataset": Data(), "eval_dataset": Data()}
transformers.Trainer(model, arguments, callbacks=[Witness()], **data).train()
print("saw what follows")
"""


def test_hugging_faces_trainer_takes_turns_and_gets_training_arguments():
    changed = turn(num_workers=1, persistent_workers=True, checkpointing=False)
    attempts = run_trials(script(HUGGING_FACE), FIRST, changed, turn())
    first, _, last = map(measured, attempts)
    assert said(attempts[-1]) == ["saw 0 True False", "saw 1 False False"]
    assert list(files_here()) == ["train.py"] and (attempts[0].folder / "profile").exists()
    assert (first.length, first.samples, len(first.losses)) == ("5 epochs of 200 steps", 2000, 8)
    slept_s = 5 * (200 * (0.02 + 0.02) + 200 * 0.02)
    assert slept_s < last.training_s < 2.5 * slept_s
    at = f"in TrainingArguments at {line_of('arguments = ')}"
    assert edits.edit(first.workload, "num_workers", 2) == f"Set dataloader_num_workers=2 {at}"
    assert (
        edits.edit(first.workload, "checkpointing", False)
        == f"Set gradient_checkpointing=False {at}"
    )


PROFILED = """
import fitprof
with fitprof.Profiler(model, optimizer) as profiler:
    with torch.no_grad():
        for batch in profiler.steps(DataLoader([{"input_ids": torch.tensor(1)}])):
            loss_of(batch)
    for epoch in range(3):
        for batch in profiler.steps(loader):
            loss_of(batch).backward()
            optimizer.step()
            print("saw", loader.num_workers)
        time.sleep(0.3)
        torch.save(model.state_dict(), "last.pt")
    print("saw the end")
"""
ACCELERATED = """
from accelerate import Accelerator
accelerator = Accelerator(cpu=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for batch in loader:
    accelerator.backward(loss_of(batch))
    optimizer.step()
    print("saw", loader.num_workers)
print("saw the end")
"""


@pytest.mark.parametrize(("loop", "epochs"), [(PROFILED, 3), (ACCELERATED, 1)], ids=["own", "acc"])
def test_a_loop_of_the_users_takes_turns_and_never_gets_to_its_end(loop, epochs):
    configs = FIRST, turn(num_workers=1), turn()
    attempts = run_trials(script(PARTS, loop), *configs, needs_overlay=True)
    first, worker, last = map(measured, attempts)
    assert said(attempts[-1]) == ["saw 0", "saw 1"] and list(files_here()) == ["train.py"]
    assert (first.batches, first.samples) == (200 * epochs, 400 * epochs)
    slept_s = epochs * 200 * 0.04
    assert slept_s < last.training_s < 2 * slept_s and worker.step_s < 0.85 * last.step_s
    assert edits.edit(first.workload, "num_workers", 2).endswith(line_of("loader = DataLoader"))


STREAMING = """
import fitprof

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter([{"input_ids": torch.tensor(1)}] * 130)

def cycle(loader):
    while True:
        yield from profiler.steps(loader)

with fitprof.Profiler(model, optimizer) as profiler:
    for step, batch in zip(range(1000), cycle(DataLoader(Stream()))):
        loss_of(batch).backward()
        optimizer.step()
        if step == 20:
            time.sleep(2)
"""


def test_a_rare_long_step_is_kept_apart_and_the_first_trial_finds_the_end_of_a_stream():
    figures = measured(*run_trials(script(PARTS, STREAMING), FIRST))
    assert (figures.length, figures.workload.epoch_batches) == ("1,000 steps", 130)
    assert 1.9 < figures.paused_s < 4 and figures.step_s > 0.02


def test_without_an_overlay_a_trials_checkpoint_does_not_replace_the_users(monkeypatch):
    def refuse(*_):
        raise Unavailable("refused")

    monkeypatch.setattr("fitprof.tune.files.protection.Overlay", refuse)
    Path("last.pt").write_text("mine")
    atomic = "torch.save(1, 'new.tmp'); os.replace('new.tmp', 'new.pt')"
    measured(*run_trials(script(PARTS, PROFILED.replace("time.sleep(0.3)", atomic))))
    assert Path("last.pt").read_text() == "mine" and Path("new.pt").exists()


BY_HAND = """
import fitprof
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
reduced = []

def reduce(_, bucket):
    reduced.append(1)
    return torch.distributed.all_reduce(bucket.buffer(), async_op=True).get_future().then(
        lambda done: done.value()[0])

model.register_comm_hook(None, reduce)
with fitprof.Profiler(model, optimizer) as profiler:
    for index, batch in enumerate(profiler.steps(loader), 1):
        loss_of(batch).backward()
        if index % 4 == 0:
            optimizer.step()
            os.write(1, f"saw {len(reduced)}\\n".encode())
            reduced.clear()
"""


def test_no_sync_is_tried_on_ranks_that_accumulate_by_hand():
    script(PARTS, BY_HAND)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    skipping = turn(no_sync=True)
    skipping.accumulation = 4
    first, second = run_trials([*launch, "train.py"], FIRST, skipping)
    facts = measured(first).workload
    assert (facts.accumulation, facts.settings["no_sync"]) == (4, False)
    assert facts.settings["find_unused_parameters"] and measured(second)
    assert (said(second)[0], said(second)[-1]) == ("saw 4", "saw 1")


@pytest.mark.parametrize("update", ["optimizer.step()", "model.weight.data -= model.weight.grad"])
def test_a_loop_that_tune_cannot_follow_is_stopped_at_its_first_update(update):
    loop = f"""
for index, batch in enumerate(loader):
    loss_of(batch).backward()
    {update}
    print("saw", index)
"""
    [attempt] = run_trials(script(PARTS, loop))
    assert "cannot follow, at" in attempt.reason and "fitprof.Profiler" in attempt.reason
    assert said(attempt) == ([] if "optimizer" in update else ["saw 0"])


@pytest.mark.parametrize(
    ("source", "length"),
    [
        ("for batch in loader:\n  pass", (1, INF, False)),
        ("for e in range(first, options['epochs']):\n for b in loader:\n  break", (5, INF, True)),
        (
            "def go():\n for b in zip(loader):\n  pass\nfor e in list(range(3)):\n go()",
            (3, INF, False),
        ),
        ("while not seen:\n for batch in loader:\n  pass", (INF, INF, False)),
        ("for e in range(int('2')):\n for batch in loader:\n  pass", (INF, INF, False)),
        ("for step in range(9):\n for _ in range(2):\n  next(iter(loader))", (INF, 18, False)),
        (f"{CYCLE}for step, batch in zip(range(7), cycle()):\n pass", (INF, 7, False)),
        (f"{CYCLE}batches = cycle()\nfor step in range(4):\n next(batches)", (INF, 4, False)),
    ],
)
def test_the_length_of_a_plain_loop_is_read_from_its_source(source, length):
    seen = []
    names = {"__name__": "fitprof.loops.trial", "seen": seen, "count": planned_length}

    class Loader:
        __iter__ = eval("lambda _: iter([seen.append(count())])", names)

    Path("loop.py").write_text(source)
    given = {"loader": Loader(), "first": 2, "options": {"epochs": 7}, "seen": seen}
    code = compile(source, str(Path("loop.py").resolve()), "exec")
    # On a thread, no loop of pytest's is around it.
    (thread := threading.Thread(target=exec, args=(code, given))).start()
    thread.join()
    assert seen[0] == length
