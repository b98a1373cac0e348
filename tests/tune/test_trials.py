"""Real Lightning scripts, unchanged, as trials and under the whole command."""

import json
import shutil
import signal
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from mlflow import MlflowClient

import fitprof
from fitprof.loops.lightning.description import planned_length
from fitprof.tune import edits
from fitprof.tune.protocol import TrialConfig
from tests.training import Tiny, loader, trainer
from tests.tune.scripts import files_here, line_of, measured, run_trials, script, survivors, turn

MESSY = """
import atexit, mlflow, sys
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger
from fitprof import ProfilingCallback

class Own(Logger):
    name = version = "own"

    def log_metrics(self, *args, **kwargs):
        open("sent", "w")

    log_hyperparams = log_metrics

class Saver(L.Callback):
    def on_train_epoch_end(self, trainer, model):
        trainer.save_checkpoint("own.ckpt")
        torch.save(model.state_dict(), "weights.pt")
        trainer.loggers[0].experiment.log_metric(trainer.loggers[0].run_id, "a", 1)
        mlflow.log_metric("b", 1)

open("config.json", "w").write("new")
torch.save(1, "best.pt")
atexit.register(lambda: open("at_exit", "w"))
mlflow.set_tracking_uri(sys.argv[1])
loggers = [MLFlowLogger(tracking_uri=sys.argv[1]), CSVLogger("."), TensorBoardLogger("."), Own()]
saving = ModelCheckpoint(".", "best", save_last=True, every_n_train_steps=1)
callbacks = [saving, Saver(), EarlyStopping("val", patience=9), ProfilingCallback(output_dir="p")]
trainer = L.Trainer(max_epochs=4, logger=loggers, callbacks=callbacks, log_every_n_steps=1)
try:
    with mlflow.start_run():
        trainer.fit(Model(), loader(), loader())
finally:
    open("after_fit", "w")
"""


def test_a_trial_leaves_no_trace_and_projects_the_whole_fit(store, tmp_path):
    command = script(MESSY, load_s=0.01, step_s=0.05)
    for name in ("config.json", "best.pt", "last.ckpt"):
        Path(name).write_text("mine")
    before = files_here()
    [attempt] = run_trials([*command, store], TrialConfig(profile=True), needs_overlay=True)
    assert attempt.status == "measured", attempt.last_lines
    assert files_here() == before and survivors(tmp_path) == []
    figures = attempt.measurement
    assert (figures.length, figures.samples) == ("4 epochs of 1,000 steps", 8000)
    slept_s = 4 * 1000 * (0.05 + 0.02 + 0.02)
    assert slept_s < figures.training_s < 2 * slept_s
    edit = edits.edit(figures.workload, "num_workers", 2)
    assert edit == f"Pass num_workers=2 to each DataLoader at {line_of('return DataLoader')}"


WITNESS = """
class Witness(L.Callback):
    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        import gc
        if not trainer.global_step - 1:
            data, val = trainer.train_dataloader, trainer.val_dataloaders
            weight = model.net.weight
            print("\\nsaw", len(batch), data.num_workers, data.prefetch_factor,
                  data.persistent_workers, torch.get_num_threads(), gc.get_freeze_count() > 0,
                  trainer.precision,
                  trainer.optimizers[0].defaults["fused"], torch.get_float32_matmul_precision(),
                  weight.is_contiguous(memory_format=torch.channels_last), val.batch_size)

trainer = L.Trainer(max_steps=30, callbacks=[Witness()], enable_progress_bar=False)
trainer.fit(Model(), loader(), loader())
"""


def test_each_change_takes_effect_in_the_older_package_too():
    changes = {"num_workers": 1, "prefetch_factor": 8, "persistent_workers": True, "threads": 2}
    changes |= {"gc": "freeze", "precision": "bf16-mixed", "fused_optimizer": True}
    changes |= {"matmul_precision": "high", "channels_last": True, "batch_size": 4}
    [attempt] = run_trials(
        script(WITNESS, "pytorch_lightning"), TrialConfig(changes=changes, draws=0)
    )
    assert "saw 4 1 8 True 2 True bf16-mixed True high True 2" in attempt.last_lines
    assert (attempt.measurement.samples, len(attempt.measurement.losses)) == (120, 4)


TURNS = """
import gc, os
from torch.utils.checkpoint import checkpoint

class Recomputing(Model):
    passes = 0

    def forward(self, batch):
        self.passes += 1
        return self.net(batch).sin()

    def training_step(self, batch, _):
        time.sleep(0.02)
        return checkpoint(self, batch, use_reentrant=False).mean()

    def on_train_batch_end(self, outputs, batch, index):
        if not index:
            data = self.trainer.train_dataloader
            print("saw", os.getpid(), data.num_workers, torch.get_num_threads(), self.passes,
                  gc.get_freeze_count() > 0, torch.is_anomaly_enabled())
        self.passes = 0

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

options = dict(enable_progress_bar=False, enable_model_summary=False, detect_anomaly=True)
L.Trainer(max_steps=12, **options).fit(Recomputing(), loader())
"""


def test_one_process_takes_turns_beyond_the_fits_end_and_takes_each_change_back():
    changes = {"num_workers": 1, "threads": 2, "checkpointing": False, "gc": "freeze"}
    configs = TrialConfig(stays=True), turn(**changes, detect_anomaly=False), turn()
    first, _, last = attempts = run_trials(script(TURNS), *configs)
    assert [measured(each).length for each in attempts] == ["12 steps"] * 3
    pids, seen = zip(*(x[4:].split(" ", 1) for x in last.last_lines if x.startswith("saw")))
    assert len(set(pids)) == 1
    assert seen == ("0 1 2 False True", "1 2 1 True False", "0 1 2 False True")
    assert first.measurement.workload.settings["checkpointing"] is True
    edit = edits.edit(first.measurement.workload, "checkpointing", False)
    assert edit.endswith(line_of("return checkpoint("))


@pytest.mark.parametrize("on_epoch_end", [True, False])
def test_a_resumed_fit_has_the_batches_that_are_left(on_epoch_end):
    saving, seen = ModelCheckpoint("saved", save_on_train_epoch_end=on_epoch_end), []
    trainer(saving, max_epochs=2, enable_checkpointing=True).fit(Tiny(), loader(10), loader(2))
    asking = LambdaCallback(on_train_start=lambda t, _: seen.append(planned_length(t, "fit")[0]))
    trainer(asking, max_epochs=5).fit(
        Tiny(), loader(10), loader(2), ckpt_path=saving.best_model_path
    )
    assert seen == [30]


def test_an_unseeded_script_repeats_its_losses_and_an_error_is_a_result():
    main = """
class Limited(Model):
    def on_train_batch_start(self, batch, _):
        torch.empty(1 << 50 if len(batch) > 2 else 1)

L.Trainer(max_steps=8, logger=False).fit(Limited(), loader(shuffle=True))
"""
    changes = [{}, {"fused_optimizer": True}, {"batch_size": 4}]
    plain, fused, large = run_trials(
        script(main), *(TrialConfig(changes=c, draws=0) for c in changes)
    )
    assert fused.measurement.losses == pytest.approx(plain.measurement.losses, rel=1e-4)
    assert large.status == "out of memory" and "allocate" in large.reason


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_all_ranks_cut_their_epochs_together(strategy, tmp_path):
    main = f"""
if __name__ == "__main__":
    trainer = L.Trainer(max_epochs=3, devices=2, strategy={strategy!r}, accumulate_grad_batches=2)
    trainer.fit(Model(), loader(), loader())
    open("after_fit", "w")
"""
    changes = {"num_workers": 1, "gradient_as_bucket_view": True} if strategy == "ddp" else {}
    config = TrialConfig(changes=changes, profile=bool(changes), stays=True)
    _, attempt = run_trials(script(main), config, turn(**changes, gc="freeze"))
    assert measured(attempt).workload.settings["gradient_as_bucket_view"] == bool(changes)
    assert (attempt.measurement.length, attempt.measurement.samples) == (
        "3 epochs of 500 steps",
        6000,
    )
    assert list(files_here()) == ["train.py"] and survivors(tmp_path) == []


def test_fitprof_train_is_a_hydra_app_like_any_other():
    [attempt] = run_trials(["fitprof-train", "trainer.max_epochs=1"])
    changes = {"num_workers": 2, "precision": "bf16-mixed", "batch_size": 64, "gc": "freeze"}
    assert edits.overrides(attempt.measurement.workload, changes) == {
        "num_workers": ["data.num_workers=2"],
        "precision": ["trainer.precision=bf16-mixed"],
        "batch_size": ["data.batch_size=64"],
    }
    assert not Path("mlflow.db").exists()


def test_ctrl_c_keeps_what_was_learned_and_leaves_no_process(store, tmp_path):
    command = ["fitprof-train", "data.num_workers=1", "trainer.max_epochs=2"]
    tuner = subprocess.Popen(
        ["fitprof", "tune", "--json", "--tracking-uri", store, "--", *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    next(line for line in tuner.stderr if "trial 1, profile" in line)
    tuner.send_signal(signal.SIGINT)
    result = json.loads(tuner.communicate(timeout=100)[0])
    assert (tuner.returncode, result["interrupted"], result["speedup"]) == (130, True, None)
    assert result["trials"][0]["training_s"] > 0 and result["untried"]
    assert MlflowClient(store).get_run(result["run_id"]).info.status == "KILLED"
    assert survivors(tmp_path) == [] and Path("outputs").exists() != result["overlay"]


@pytest.mark.timeout(600)
def test_a_slow_loader_is_tuned_and_the_result_lands_in_mlflow(server, browser):
    # A step waits 60 ms for its batch, and then takes 60 ms: a worker halves the time.
    main = "L.Trainer(max_epochs=1, limit_train_batches=16, logger=False).fit(Model(), loader())"
    command = script(main, load_s=0.03, step_s=0.06)
    options = ["--json", "--tracking-uri", server, "--experiment", "tuned"]
    done = subprocess.run(
        ["fitprof", "tune", *options, "--", *command, "<b>", "--token", "abc"],
        capture_output=True,
        text=True,
    )
    result = json.loads(done.stdout)
    assert result["changes"]["num_workers"] >= 1 and "loader_bound" in result["findings"]
    assert 1 < result["interval"][0] < result["speedup"] < min(result["interval"][1], 2.5)
    assert done.stderr.count("] trial ") == len(result["trials"]) and "abc" not in result["command"]

    client = MlflowClient(server)
    parent = client.get_run(result["run_id"])
    assert parent.data.metrics["tune/speedup"] == result["speedup"]
    condition = f"tags.mlflow.parentRunId = '{result['run_id']}'"
    assert len(client.search_runs([parent.info.experiment_id], condition)) == len(result["trials"])
    stored = Path(result["folder"], "tune.html")
    page = browser.new_page(viewport={"width": 400, "height": 800})
    page.goto(stored.as_uri())
    timed = [row for row in result["trials"] if row["purpose"] != "data"]
    assert page.locator("#chart circle").count() == len(timed) < len(result["trials"])
    assert line_of("return DataLoader") in page.inner_text("#edits")
    assert "'<b>'" in page.inner_text("main") and not page.locator("b").count()
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_a_summary_offers_the_command_when_there_is_something_to_try():
    main = """
from fitprof import ProfilingCallback
profiler = ProfilingCallback(mlflow=False, trace=False, estimate=False)
L.Trainer(max_steps=20, logger=False, callbacks=[profiler]).fit(Model(), loader())
"""
    command = [*script(main, load_s=0.02, step_s=0), "--size", "a b", "--api-key", "abc"]
    done = subprocess.run(command, capture_output=True, text=True)
    line = "fitprof tune -- python train.py --size 'a b' --api-key '***'\n"
    assert line in done.stdout + done.stderr


def test_a_trial_attaches_in_an_environment_that_borrows_its_packages():
    venv.create("layer")
    [own] = Path("layer").glob("lib/*/site-packages")
    shutil.copy(Path(fitprof.__file__).parents[1] / "fitprof_autoattach.pth", own)
    (own / "a.pth").write_text(str(Path(fitprof.__file__).parents[1]))
    (own / "z.pth").write_text(sysconfig.get_path("purelib"))
    code = "import sys; print('fitprof.tune.inside' in sys.modules)"
    assert run_trials(["layer/bin/python", "-c", code])[0].last_lines == ["True"]
