"""Runs that are out of memory. Advice is checked by following it."""

import ctypes
import gc
import inspect
import math
import os
import re
import sys
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import fitprof
from fitprof.analysis.memory import snapshot_file
from tests.gpu.device import ON_GPU, simulated_only
from tests.training import At, Tiny, fit, loader, profiler, run, trainer

pytestmark = pytest.mark.gpu
MIB, WIDTH = 1 << 20, 1024
LIMIT = 1024 * MIB
QUIET = {"trace": False, "lines": False, "modules": False}


def line(text):
    """Of this file, by the comment at its end."""
    lines = inspect.getsource(inspect.getmodule(line)).splitlines()
    return f"{__file__}:{next(n for n, each in enumerate(lines, 1) if each.endswith('# ' + text))}"


def allow(limit):
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total))


@pytest.fixture(autouse=True)
def _small_device():
    gc.collect()
    torch.cuda.empty_cache()
    allow(LIMIT)
    yield
    allow(math.inf)


class Attends(nn.Module):
    def __init__(self, layers=4):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(layers))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            weights = (x @ x.mT).softmax(-1)  # the scores
            x = weights @ x
        return x


def batches(lengths, size):
    return DataLoader([torch.empty(size, length, WIDTH) for length in lengths], batch_size=None)


def plain(data, accumulation=1, after=None, **settings):
    """Returns the profile, which has failed if memory ran out."""
    gc.collect()
    model = Attends().cuda()
    optimizer = torch.optim.Adam(model.parameters())
    held = fitprof.Profiler(
        model, optimizer, mlflow=False, verbose=False, strict=True, **QUIET | settings
    )
    try:
        with held:
            for index, batch in enumerate(held.steps(data)):
                output = model(batch.cuda())
                output.mean().backward()
                if (index + 1) % accumulation == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                if after:
                    after(index, model, output)
                del output
    except torch.OutOfMemoryError:
        pass
    return held.profile


def lightning(model, data, validation=None, others=(), **options):
    callback = profiler(**QUIET)
    with pytest.raises(torch.OutOfMemoryError):
        trainer(callback, *others, **ON_GPU | options).fit(model, data, validation)
    return callback


def first(profile):
    finding = profile.findings()[0]
    assert (profile.status, finding.id) == ("failed", "out_of_memory")
    use, shortage = profile.memory.use, profile.memory.use.shortage
    parts = (use.peak_bytes, shortage.fragmented_bytes, shortage.outside_bytes, shortage.free_bytes)
    assert sum(parts) == pytest.approx(shortage.total_bytes, rel=0.01)
    return finding


def advised(finding):
    return int(re.search(r"a (?:validation )?batch of (\d+)", finding.advice)[1])


class Lit(Tiny):
    def __init__(self):
        super().__init__()
        self.net, self.outputs = Attends(), []

    def training_step(self, batch):
        return self.net(batch).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def test_a_long_batch_late_in_a_run_is_explained_and_the_advice_fits():
    lengths = [128] * 20 + [3072]
    profile = plain(batches(lengths, 8))
    finding, use = first(profile), profile.memory.use
    weights = 4 * (WIDTH + 1) * WIDTH * 4
    assert (use.by_kind()["weights"], use.by_kind()["optimizer state"]) == (weights, 2 * weights)
    assert (finding.where, use.holders[0].kind) == (line("the scores"), "activations")
    assert use.holders[0].bytes % (8 * 3072 * 3072 * 4) == 0
    assert (use.shortage.step, use.shortage.phase) == (20, "forward")
    size = advised(finding)
    assert plain(batches([*lengths[-4:], 3072], size), 8 // size).status == "finished"
    assert plain(batches(lengths[-4:], 4 * size)).status == "failed"


def follow_first_step(size):
    profile = plain(batches([1024], size))
    followed = plain(batches([1024] * 4, advised(first(profile))), 2)
    return profile.memory.use.shortage.phase, followed.status


def test_a_first_backward_pass_of_a_plain_loop():
    assert follow_first_step(16) == ("backward", "finished")


def test_a_first_forward_pass_of_a_plain_loop():
    """In a new process, since autograd refuses to run in a child once it has used a device."""
    script = f"from {__name__} import *; allow(LIMIT); print(*follow_first_step(48))"
    assert run(sys.executable, "-c", script).stdout.split()[-2:] == ["forward", "finished"]


def test_tensors_that_are_kept_are_named_with_the_line_that_keeps_them():
    class Keeps(Lit):
        def training_step(self, batch):
            output = self.net(batch)
            self.outputs.append(output.detach())  # keeps outputs
            return output.mean()

    model = Keeps()
    callback = lightning(model, batches([256] * 99, 16))
    finding, use = first(callback.profile), callback.profile.memory.use
    assert (finding.where, use.holders[0].name) == (line("keeps outputs"), "self.outputs")
    assert use.by_kind()["kept from earlier steps"] == 16 * MIB * len(model.outputs)
    assert finding.advice.startswith("Stop keeping") and finding.advice.endswith("then fits.")
    assert "self.outputs" in str(callback.profile).partition("\n\n")[0]
    saved = snapshot_file.read(callback.run_dir / "allocator_snapshot.rank0.pickle").peak
    assert saved.peak_bytes == pytest.approx(use.peak_bytes, rel=0.05)


def test_a_graph_that_is_kept_by_a_sum():
    class Sums(Lit):
        total = 0

        def training_step(self, batch):
            self.total += self.net(batch).mean()  # keeps a graph
            return self.net(batch).mean()

    profile = lightning(Sums(), batches([256] * 99, 4)).profile
    assert first(profile).where == line("keeps a graph")
    assert profile.memory.use.by_kind()["kept from earlier steps"] > 0.7 * LIMIT


def test_validation():
    class Validates(Lit):
        def validation_step(self, batch):
            self.net(batch)

    profile = lightning(Validates(), batches([64] * 4, 4), batches([2048], 40)).profile
    finding = first(profile)
    assert profile.memory.use.shortage.phase == "validation"
    batch = next(each for each in profile.memory.use.holders if each.name == "batch")
    assert batch.bytes == 40 * 2048 * WIDTH * 4
    size = advised(finding)
    del profile
    gc.collect()
    fit(Validates(), batches([64] * 4, 4), batches([2048], size), ON_GPU, **QUIET)


def test_validation_in_a_plain_loop_whose_last_loss_has_its_graph():
    def validating(size):
        def validate(index, model, _):
            if index == 5:
                with torch.no_grad():
                    model.eval()(torch.empty(size, 2048, WIDTH, device="cuda"))
                model.train()

        return plain(batches([64] * 8, 4), after=validate)

    assert validating(advised(first(validating(40)))).status == "finished"


def test_validation_without_no_grad_in_a_plain_loop():
    def validate(index, model, _):
        if index == 5:
            model.eval()
            total = 0
            for batch in batches([256] * 50, 8):
                total += model(batch.cuda()).mean()  # sums a validation

    finding = first(plain(batches([64] * 8, 4), after=validate))
    assert finding.where == line("sums a validation") and "torch.no_grad()" in finding.advice


def test_one_large_tensor_in_a_late_step():
    def sample(index, model, _):
        if index == 9:
            noise = torch.empty(600 * MIB, dtype=torch.uint8, device="cuda")  # a large tensor
            noise.clone()

    profile = plain(batches([64] * 12, 4), after=sample)
    use = profile.memory.use
    assert first(profile).where == line("a large tensor")
    assert use.holders[0].bytes == use.shortage.requested_bytes == 600 * MIB
    assert "may not be the cause" in first(profile).advice


def test_fragmentation():

    def scatter(index, model, _):
        if index == 5:
            whole = torch.empty(860 * MIB, dtype=torch.uint8, device="cuda")
            del whole
            pieces = [torch.empty(n * MIB, dtype=torch.uint8, device="cuda") for n in [80, 2] * 10]
            model.pieces = pieces[1::2]

    profile = plain([*batches([64] * 6, 7), *batches([4800], 1)], after=scatter)
    shortage = profile.memory.use.shortage
    assert shortage.fragmented_bytes > shortage.requested_bytes  # there is room, but in pieces
    assert "expandable_segments" in first(profile).advice


@simulated_only
def test_another_process():
    allow(math.inf)
    runtime, address = ctypes.CDLL(os.environ["DRYGPU"]), ctypes.c_void_p()

    def take(index, *_):
        if index == 5:
            torch.cuda.empty_cache()
            taken.append(torch.cuda.mem_get_info()[0] - 50 * MIB)
            assert not runtime.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(taken[0]))

    taken = []
    try:
        profile = plain(batches([256] * 9, 16), after=take)
    finally:
        runtime.cudaFree(address)
    assert profile.memory.use.shortage.outside_bytes == pytest.approx(taken[0], rel=0.01)
    assert first(profile).advice.startswith("End the other processes")


def test_clean_steps_are_not_recorded_and_a_run_has_its_peak_by_line():
    seen = []
    lengths = [256] * 8 + [1024] + [256] * 4 + [1024] * 2
    profile = plain(
        batches(lengths, 4), after=lambda *_: seen.append(torch._C._cuda_isHistoryEnabled())
    )
    assert [step for step, on in enumerate(seen) if on] == [0, 1, 8]
    assert not any(point.clean for point in profile.series if point.step == 8)
    use = profile.memory.use
    scores = next(each for each in use.holders if each.where == line("the scores"))
    assert scores.bytes >= 3 * 4 * 1024 * 1024 * 4 and use.shortage is None


@pytest.mark.parametrize("step", [None, 0, 1])
def test_the_users_own_history_is_left_alone(step):
    def record():
        torch.cuda.memory._record_memory_history(stacks="python")
        torch.empty(12345, dtype=torch.uint8, device="cuda")

    if step is None:
        record()
    try:
        fit(Tiny(), loader(5), options=ON_GPU, others=[At(step, record)], estimate=False, **QUIET)
        events = torch.cuda.memory._snapshot()["device_traces"][0]
        assert events[0]["size"] == 12345 or events[1]["size"] == 12345
        assert len(events) > 100 and torch._C._cuda_isHistoryEnabled()
    finally:
        torch.cuda.memory._record_memory_history(None)
    assert inspect.isbuiltin(torch._C._cuda_record_memory_history)


def test_hugging_faces_trainer():
    transformers = pytest.importorskip("transformers")

    class Model(Attends):
        def forward(self, x):
            return {"loss": super().forward(x).mean()}

    class Rows(IterableDataset):
        def __iter__(self):
            return ({"x": torch.empty(128 if n < 40 else 3072, WIDTH)} for n in range(48))

    def train(size, accumulation):
        gc.collect()
        arguments = transformers.TrainingArguments(
            per_device_train_batch_size=size,
            gradient_accumulation_steps=accumulation,
            max_steps=48 // (size * accumulation),
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        callback = fitprof.HuggingFaceCallback(mlflow=False, verbose=False, strict=True, **QUIET)
        fitter = transformers.Trainer(
            Model(), arguments, train_dataset=Rows(), callbacks=[callback]
        )
        with suppress(torch.OutOfMemoryError):
            fitter.train()
        return callback.profile

    finding = first(train(8, 1))
    accumulation = int(re.search(r"gradient_accumulation_steps=(\d+)", finding.advice)[1])
    assert finding.where == line("the scores")
    assert train(advised(finding), accumulation).status == "finished"


def test_a_finished_run_keeps_no_model_on_the_device():
    plain(batches([64] * 3, 1))  # cuBLAS keeps a workspace
    gc.collect()
    before = torch.cuda.memory_allocated()
    gc.disable()
    try:
        plain(batches([64] * 3, 1))
        assert torch.cuda.memory_allocated() == before
    finally:
        gc.enable()


def test_the_failed_step_is_freed_with_its_exception():
    """A script that catches the error and tries a smaller batch needs that memory at once."""
    plain(batches([64] * 3, 1))  # cuBLAS keeps a workspace
    gc.collect()
    before = torch.cuda.memory_allocated()
    gc.disable()
    try:
        assert plain(batches([64] * 5 + [3072], 8)).status == "failed"
        assert torch.cuda.memory_allocated() - before < 64 * MIB  # the model and its state
    finally:
        gc.enable()


def test_a_test_stage_prints_its_verdict(capsys):
    class Tested(Lit):
        def test_step(self, batch):
            self.net(batch)

    callback = profiler(**QUIET, verbose=True)
    with pytest.raises(torch.OutOfMemoryError):
        trainer(callback, **ON_GPU).test(Tested(), batches([2048], 40))
    assert "out of memory" in capsys.readouterr().out
    assert callback.profile.memory.use.by_kind()["activations"] >= 40 * 2048 * WIDTH * 4
