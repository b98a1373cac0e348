"""Runs one case once, under a stopwatch or under fitprof, and prints the result as JSON.

    python -m benchmarks.slow_runs.watch FILE {stopwatch,fitprof} {slow,fixed}

A case is a file with `train(fixed, watch)`. It attaches `watch` to its loop in one of three ways:

    lightning.Trainer(callbacks=watch.lightning())
    transformers.Trainer(callbacks=watch.hugging_face())
    with watch.plain(model, optimizer) as run: for batch in run.steps(loader): ...

`GPU = True` runs it on the simulated GPU. `RANKS = 2` calls it in two processes that share a gloo
group. KEEP_PROFILES in the environment names a folder for the profile.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

DRYGPU = Path(__file__).resolve().parents[2] / "tests" / "drygpu" / "run"
SETTLED = 3  # steps


class Stopwatch:
    """Milliseconds a step from the fourth step to the end, with all that happens between steps."""

    def __init__(self):
        self.count = self.began = 0

    def mark(self):
        if self.count == SETTLED:
            self.began = _now()
        self.count += 1

    def lightning(self):
        import lightning

        class Watch(lightning.Callback):
            def on_train_batch_start(_, *arguments):
                self.mark()

        return [Watch()]

    def hugging_face(self):
        import transformers

        class Watch(transformers.TrainerCallback):
            def on_step_begin(_, *arguments, **keywords):
                self.mark()

            def on_substep_end(_, *arguments, **keywords):
                self.mark()

        return [Watch()]

    def plain(self, model, optimizer):
        return contextlib.nullcontext(self)

    def steps(self, loader):
        for batch in loader:
            self.mark()
            yield batch

    def result(self):
        return {"step_ms": 1000 * (_now() - self.began) / (self.count - SETTLED)}


class Profiled:
    """fitprof with its defaults, apart from MLflow and the printing."""

    def _attached(self, name, *arguments):
        import fitprof

        self.run = getattr(fitprof, name)(*arguments, mlflow=False, verbose=False)
        return self.run

    def lightning(self):
        return [self._attached("ProfilingCallback")]

    def hugging_face(self):
        return [self._attached("HuggingFaceCallback")]

    def plain(self, model, optimizer):
        return self._attached("Profiler", model, optimizer)

    def result(self):
        import msgspec

        profile = self.run.profile
        if kept := os.environ.get("KEEP_PROFILES"):
            profile.save(Path(kept, f"{Path(sys.argv[1]).stem}.{sys.argv[3]}.json"))
        totals = profile.totals
        between_s = totals.validation_s + totals.checkpoint_s + totals.epoch_hooks_s
        between_s += totals.loader_restart_s + totals.recompile_s
        step_ms = profile.steps and profile.steps.total_ms + 1000 * between_s / totals.steps
        return {"findings": msgspec.to_builtins(profile.findings()), "step_ms": step_ms}


def _now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _rank(case, how, twin, rank):
    ranks = case.get("RANKS", 1)
    if ranks > 1:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        store = f"file://{os.path.abspath('store')}"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    watch = {"stopwatch": Stopwatch, "fitprof": Profiled}[how]()
    case["train"](twin == "fixed", watch)
    if not rank:
        print("\nRESULT", json.dumps(watch.result()), flush=True)
    if ranks > 1:
        torch.distributed.barrier()


def main(file, how, twin):
    file = os.path.abspath(file)
    if "\nGPU = True" in Path(file).read_text() and "DRYGPU" not in os.environ:
        again = [DRYGPU, sys.executable, "-m", __spec__.name, file, how, twin]
        sys.exit(subprocess.run(again).returncode)
    os.environ.update(HF_HUB_OFFLINE="1", MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="1")
    sys.path.insert(0, os.path.dirname(file))
    case = vars(importlib.import_module(Path(file).stem))
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        fork = multiprocessing.get_context("fork")
        ranks = range(1, case.get("RANKS", 1))
        others = [fork.Process(target=_rank, args=(case, how, twin, rank)) for rank in ranks]
        for process in others:
            process.start()
        try:
            _rank(case, how, twin, 0)
        finally:
            for process in others:
                process.join(30)
                process.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
