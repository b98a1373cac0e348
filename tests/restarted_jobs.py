"""Attempts of jobs that are interrupted at a known step."""

import os
import time
from contextlib import suppress
from pathlib import Path

import lightning
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.servers import wait_for
from tests.training import Tiny, loader, profiler, trainer

STEP_S = 0.02
QUICK = {"estimate": False, "trace": False, "modules": False}


class NodeFails(Exception):
    pass


class Interrupted(lightning.Callback):
    """At that step it raises, or else says so in a file and waits for its signal."""

    def __init__(self, step, waits):
        self.step, self.waits = step, waits

    def on_train_batch_end(self, fitter, *_):
        if self.step and fitter.is_global_zero:
            Path("done").write_text(str(fitter.global_step))

    def on_train_batch_start(self, fitter, *_):
        time.sleep(STEP_S * self.waits)
        if fitter.global_step == self.step:
            if not self.waits:
                raise NodeFails
            Path("there").touch()
            wait_for(lambda: fitter.received_sigterm or Path("requeued").exists())


def attempt(until=None, resume=None, waits=False, options=None, every=20, **settings):
    callback, saver = (
        profiler(**QUICK | settings),
        ModelCheckpoint("saved", "{step}", None, save_top_k=-1, every_n_train_steps=every),
    )
    options = {"enable_checkpointing": True, "max_steps": 60, "max_epochs": None} | (options or {})
    with suppress(NodeFails):
        fitter = trainer(callback, saver, Interrupted(until, waits), **options)
        fitter.fit(
            Tiny(),
            loader(10 * options.get("devices", 1)),
            ckpt_path=resume and f"saved/step={resume}.ckpt",
        )
    return callback


def under_slurm(restarts, ranks, rank, **given):
    os.environ.update(
        SLURM_NTASKS=str(ranks), SLURM_JOB_ID="4711", SLURM_RESTART_COUNT=str(restarts)
    )
    os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), SLURM_NODEID="0")
    os.environ.update(SLURM_NTASKS_PER_NODE=str(ranks), PATH=f"{os.getcwd()}:{os.environ['PATH']}")
    options = {"strategy": "ddp", "devices": ranks} if ranks > 1 else {}
    attempt(None if restarts else 35, waits=True, options=options, **given)


def hugging_face_attempt(**arguments):
    from transformers import TrainerCallback

    from tests.loops.test_hugging_face import callback, gpt2_trainer

    class Dies(TrainerCallback):
        def on_step_begin(self, args, state, *_, **__):
            if state.global_step == 8:
                Path("there").touch()
                time.sleep(600)

    gpt2_trainer(callback(**QUICK), Dies(), **arguments).train()
