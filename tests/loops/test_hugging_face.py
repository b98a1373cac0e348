"""The real Trainer of transformers, with a small GPT-2."""

import os
import pickle
import sys
import warnings
from pathlib import Path

import mlflow
import pytest
import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import fitprof
from fitprof.private import transformers_api
from tests.fake_time import InBackward
from tests.loops.lightning.test_step_timing import BARE, split
from tests.training import has_note, ours, python, trace_files, traced_steps, trainer

WIDTH, LENGTH, WORDS, BATCH = 16, 8, 50, 4
PLANTED = {"loader": 12, "forward": 7, "backward": 13, "optimizer": 5, "other": 0}


class Texts(torch.utils.data.Dataset):
    def __init__(self, batches=24, spend=lambda ms: None):
        self.ids, self.spend = torch.arange(batches * BATCH * LENGTH).view(-1, LENGTH), spend

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        self.spend(3)
        return dict.fromkeys(("input_ids", "labels"), self.ids[index] % WORDS)


def callback(**given):
    return fitprof.HuggingFaceCallback(
        **{"strict": True, "mlflow": False, "verbose": False} | given
    )


def gpt2_trainer(*callbacks, clock=None, batches=24, **arguments):
    torch.manual_seed(0)
    sizes = {"n_embd": WIDTH, "n_layer": 1, "n_head": 2, "n_positions": LENGTH, "vocab_size": WORDS}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    optimizer, spend = torch.optim.AdamW(model.parameters()), lambda ms: clock and clock.spend(ms)
    if clock:
        model.lm_head.register_forward_hook(
            lambda *call: spend(7) or InBackward.apply(call[2], lambda: spend(13))
        )
        optimizer.register_step_post_hook(lambda *_: spend(5))
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = quiet | {"num_train_epochs": 1, "per_device_train_batch_size": BATCH} | arguments
    data = [Texts(batches, spend), Texts(2, spend)] if clock else [Texts(batches), Texts(2)]
    return Trainer(
        model,
        TrainingArguments("out", **arguments),
        train_dataset=data[0],
        eval_dataset=data[1],
        callbacks=list(callbacks),
        optimizers=(optimizer, None),
    )


@pytest.mark.parametrize("every", [1, 3])
def test_each_phase_gets_its_time_and_flops_come_from_the_trace(clock, every):
    run = callback()
    gpt2_trainer(run, clock=clock, gradient_accumulation_steps=every, num_train_epochs=2).train()
    profile, tokens = run.profile, BATCH * LENGTH
    a_token = 12 * WIDTH**2 + 2 * LENGTH * WIDTH + WIDTH * WORDS
    assert split(run) == PLANTED | {"optimizer": 5 / every}
    assert (profile.totals.steps, profile.totals.tokens) == (48, 48 * tokens)
    assert profile.estimate.forward_macs == tokens * a_token
    assert profile.metrics()["profile/throughput/tflops_per_s"] > 0
    assert profile.modules["lm_head"].backward_ms == pytest.approx(13)
    assert traced_steps(trace_files(run)[0]) == [7, 8, 9]
    assert (profile.setup.model, profile.setup.batch_size) == ("GPT2LMHeadModel", BATCH)
    assert "dataloader_num_workers=" in profile.findings()[0].advice or profile.setup.cpu_cores < 2
    assert run.run_dir.parent == Path("out/fitprof_logs").absolute()


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_evaluations_checkpoints_and_other_callbacks_are_told_apart(clock, strategy):
    class Plotter(TrainerCallback):
        def on_step_end(self, *_, **__):
            clock.spend(40)

        def on_save(self, *_, **__):
            saves.append(1)

    run, saves = callback(**BARE), []
    often = {"eval_strategy": strategy, "save_strategy": strategy, "eval_steps": 8, "save_steps": 8}
    fitter = gpt2_trainer(run, Plotter(), clock=clock, batches=8, num_train_epochs=3, **often)
    fitter.model.register_state_dict_pre_hook(lambda *_: clock.spend(200))
    fitter.train()
    totals = run.profile.totals
    assert split(run) == PLANTED | {"other": 40}
    assert len(saves) in (3, 4)  # older versions save the last epoch twice
    assert (totals.validations, totals.checkpoints) == (3, len(saves))
    assert (totals.validation_s, totals.checkpoint_s) == pytest.approx((0.093, len(saves) * 0.2))
    assert "Plotter.on_step_end takes" in run.profile.findings()[0].evidence


def trained(*callbacks):
    options = {"gradient_accumulation_steps": 2, "dataloader_num_workers": 1, "logging_steps": 2}
    fitter = gpt2_trainer(*callbacks, batches=9, num_train_epochs=2, **options)
    fitter.train()
    owners = (fitter, fitter.accelerator, fitter.callback_handler, *fitter.model.modules())
    losses = [entry.get("loss") for entry in fitter.state.log_history]
    weights = [weight.tolist() for weight in fitter.model.parameters()]
    return weights, losses, torch.rand(1).item(), [sorted(vars(owner)) for owner in owners]


def test_training_is_bit_identical_and_nothing_is_left_even_after_a_fault_of_ours(monkeypatch):
    bare, run = trained(), callback(transforms=True, benchmark=True)
    assert trained(run, callback()) == bare
    assert traced_steps(trace_files(run)[0]) == [7, 8, 9]  # the workers' start cuts no step
    assert run.profile.benchmark.loader_ms > 0
    assert pickle.loads(pickle.dumps(run)).profile.id == run.profile.id
    monkeypatch.setattr("fitprof.session.events.LoopEvents.loss_ready", lambda *_: 1 / 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert trained(callback(strict=False)) == bare
    assert len(ours(caught)) == 1


def test_an_exception_in_a_callback_ends_the_profile_and_the_trace():
    class Failing(TrainerCallback):
        def on_step_begin(self, args, state, *_, **__):
            if state.global_step == 9:
                raise KeyError("mine")

    run, fitter = callback(), gpt2_trainer(Failing())
    fitter.add_callback(run)
    with pytest.raises(KeyError, match="mine"):
        fitter.train()
    assert (fitprof.load(run.run_dir).status, run.profile.totals.steps) == ("failed", 9)
    assert has_note(run.profile, "KeyError")
    assert traced_steps(trace_files(run)[0]) == [7, 8]
    assert not torch.autograd._profiler_enabled()


def test_an_exception_that_a_callback_catches_ends_nothing():
    class Tolerant(TrainerCallback):
        def on_step_end(self, *_, **__):
            with pytest.raises(TypeError):
                fitter.log(None)

    run, fitter = callback(), gpt2_trainer(Tolerant())
    fitter.add_callback(run)
    fitter.train()
    assert (run.profile.status, run.profile.totals.steps) == ("finished", 24)


def test_it_shares_the_run_of_the_trainers_mlflow_callback(store):
    os.environ["MLFLOW_TRACKING_URI"] = store
    run = callback(mlflow=True)
    gpt2_trainer(run, report_to="mlflow", logging_steps=5).train()
    mlflow.flush_async_logging()
    (only,) = mlflow.search_runs(search_all_experiments=True, output_format="list")
    assert (only.info.run_id, only.info.status) == (run.run_id, "FINISHED")
    assert {"loss", "profile/step/total_ms", "profile/live/total_ms"} <= only.data.metrics.keys()
    assert fitprof.load(run.run_id).totals.steps == 24


def test_each_callback_in_the_others_trainer_says_what_to_use():
    with pytest.raises(TypeError, match=r"use fitprof\.HuggingFaceCallback"):
        gpt2_trainer(fitprof.ProfilingCallback())
    fitter = gpt2_trainer()
    fitter.add_callback(fitprof.ProfilingCallback())
    with pytest.raises(TypeError, match=r"use fitprof\.HuggingFaceCallback"):
        fitter.train()
    # Lightning 2.5.0 refuses it before it asks the callback anything.
    with pytest.raises(
        (TypeError, ValueError), match=r"fitprof\.ProfilingCallback|Expected a parent"
    ):
        trainer(callback())


def test_the_variable_attaches_to_an_unchanged_script_and_stands_back_for_a_callback():
    script = """
from tests.loops.test_hugging_face import *
gpt2_trainer().train()
gpt2_trainer(callback(output_dir="own", trace=False)).train()
"""
    done = python("-c", script, env=os.environ | {"FITPROF": "mlflow=false,active=2"})
    (folder,) = Path("out/fitprof_logs").iterdir()
    assert fitprof.load(folder).metrics()["profile/trace/steps"] == 2
    assert fitprof.load("own").totals.steps == 24
    assert done.stdout.count("fitprof verdict") == 1
    assert "FITPROF" not in done.stderr


def test_the_variable_says_what_a_loop_of_ones_own_needs_and_transformers_is_optional():
    script = """
import sys, torch
sys.modules["transformers"] = None
torch.ones(1, requires_grad=True).exp().backward()
"""
    on = {"env": os.environ | {"FITPROF": "1"}}
    assert "use `with fitprof.Profiler(" in python("-c", script, **on).stderr
    assert python("-c", "print(1)", **on).stderr == ""
    done = python("-c", script + "import fitprof; fitprof.HuggingFaceCallback()", code=1)
    assert "ImportError: HuggingFaceCallback needs transformers" in done.stderr


def test_the_private_names_exist():
    assert hasattr(Trainer, transformers_api.RUN_EPOCH) or transformers.__version__[0] == "4"
    assert callable(getattr(Trainer, transformers_api.SAVE))
    defaults = sys.modules[transformers_api.TRAINER_MODULE].DEFAULT_CALLBACKS
    assert defaults == [transformers.DefaultFlowCallback]
    config = transformers.GPT2Config(n_embd=2, n_layer=1, n_head=1, attn_implementation="eager")
    model = transformers.GPT2Model(config)
    can_switch = hasattr(model, "set_attn_implementation")
    assert transformers_api.attention_of(model) == ("eager" if can_switch else None)
