"""Each private name that fitprof relies on, and the behaviour that it relies on."""

import copy
import gc
import os
import sqlite3
import threading
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import lightning
import psutil
import pytest
import torch
import torch.utils.checkpoint
from lightning import Callback
from lightning.pytorch.profilers import SimpleProfiler
from packaging.version import Version
from torch import nn

from fitprof.collect import annotations
from fitprof.private import (
    autograd_api,
    dispatch_api,
    lightning_api,
    profiler_api,
    python_api,
    torch_api,
    transformers_api,
)
from fitprof.tracking import mlflow_internals
from tests.training import At, Tiny, loader, python, trainer


def test_lightning_reports_the_actions_and_starts_its_loader_where_expected():
    order, recorder = [], SimpleProfiler()

    class Announcing(list):
        def __iter__(self):
            order.append("iterator")
            return super().__iter__()

    data = torch.utils.data.DataLoader(Announcing(loader(3)), None, sampler=Announcing(range(3)))
    steps = At(
        2,
        lambda: order.append(
            (lightning_api.logging_step(fitter), lightning_api.batches_done_in_epoch(fitter))
        ),
    )
    fitter = trainer(steps, profiler=recorder, enable_checkpointing=True)
    undo = lightning_api.before_loader_starts(fitter, "fit", lambda: order.append("ready"))
    fitter.fit(Tiny(), data)
    undo()
    assert order == ["ready", "iterator", (2, 2)]
    for stage in ("validate", "test", "predict"):
        getattr(fitter, stage)(Tiny(), loader(1))
    wanted = {
        lightning_api.EPOCH,
        lightning_api.BATCH,
        lightning_api.SAVE_CHECKPOINT,
        *lightning_api.FETCH.values(),
    }
    assert wanted <= recorder.recorded_durations.keys()


def test_checkpointing_and_the_accumulation_of_a_gradient_can_be_told():
    weight, seen = torch.ones(1, requires_grad=True), []

    def block(x):
        seen.append(autograd_api.is_checkpointed())
        return x.exp()

    y = block(weight)
    for reentrant in (True, False):
        torch.utils.checkpoint.checkpoint(block, weight, use_reentrant=reentrant)
    assert seen == [False, True, True]
    nodes = (y.grad_fn, y.grad_fn.next_functions[0][0])
    assert list(map(autograd_api.accumulates_gradient, nodes)) == [False, True]


def test_autograd_numbers_its_nodes_and_knows_which_one_runs():
    first = autograd_api.next_sequence_number()
    y, seen = torch.ones(1, requires_grad=True).exp(), []
    y.register_hook(
        lambda _: seen.append(
            (autograd_api.running_node().name(), autograd_api.backward_pass_id() >= 0)
        )
    )
    y.backward()
    assert autograd_api.sequence_number(y.grad_fn) == first
    assert seen == [("ExpBackward0", True)]
    assert (autograd_api.running_node(), autograd_api.backward_pass_id()) == (None, -1)


def test_a_wrapped_call_runs_is_not_copied_and_comes_off():
    layer, before = nn.Identity(), vars(nn.Identity()).keys()
    seen = []
    watch = SimpleNamespace(enter=lambda name, *_: name, leave=lambda *call: seen.append(call))
    unwrap = torch_api.wrap_call(layer, "layer", watch)
    assert (layer(1), copy.deepcopy(layer)(2), seen) == (1, 2, [("layer", 1)])
    unwrap()
    assert vars(layer).keys() == before


def test_a_callback_that_is_queued_first_runs_last_in_its_backward_pass():
    order, x = [], torch.ones(1, requires_grad=True)
    queue = torch.autograd.Variable._execution_engine.queue_callback
    x.register_hook(lambda _: queue(lambda: order.append("as DDP's")))
    y = x.exp()
    y.register_hook(lambda _: autograd_api.after_backward(lambda: order.append("ours")))
    y.backward()
    assert order == ["as DDP's", "ours"]


def test_a_profiler_is_found_while_it_waits_warms_up_and_records():
    theirs = torch.profiler.profile(schedule=torch.profiler.schedule(wait=1, warmup=1, active=1))
    count, seen = profiler_api.profiler_count(), []
    with theirs:
        for _ in range(3):
            found = {theirs, theirs.profiler} & set(
                filter(profiler_api.in_use, profiler_api.profilers())
            )
            seen.append(
                (
                    bool(found),
                    profiler_api.profiler_recording(),
                    profiler_api.profiler_count() > count,
                )
            )
            theirs.step()
    assert seen == [(True, False, False), (True, False, True), (True, True, True)]


def test_a_profiler_that_has_ended_is_not_in_use_even_after_fitprof_has_made_one():
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=1, warmup=1, active=1)
    ) as old:
        for _ in range(3):
            old.step()
    profiler_api.new_profiler()
    assert old in profiler_api.profilers() and not profiler_api.in_use(old)


def test_compiled_graphs_are_counted():
    before, layer = torch_api.compiled_graphs(), torch.compile(nn.Linear(3, 7), backend="eager")
    layer(torch.ones(3))
    assert torch_api.compiled_graphs() == before + 1
    assert torch_api.is_compiled(layer)
    assert [torch_api.plain_name(name) for name, _ in layer.named_parameters()] == [
        "weight",
        "bias",
    ]


def test_signatures_tell_writes_and_views():
    aten = torch.ops.aten
    assert dispatch_api.signature(aten.add_.Tensor)[1:] == ([0], [0], False)
    assert dispatch_api.signature(aten.t.default)[1:] == ([], [0], False)
    assert dispatch_api.signature(aten.linear.default).composite


@pytest.mark.parametrize(
    "name", ["_snapshot", "_record_memory_history", "memory_stats_as_nested_dict"]
)
def test_names_that_only_a_gpu_can_call_exist(name):
    assert callable(getattr(torch.cuda.memory, name))


def test_a_discarded_recording_leaves_the_profiler_usable():
    dropped = torch.profiler.profile(profile_memory=True)
    dropped.prepare_trace()
    dropped.start_trace()
    torch.ones(1).cosh()
    profiler_api.discard_recording(dropped)
    assert not (profiler_api.profiler_recording() or profiler_api.profiler_on_this_thread())
    with torch.profiler.profile() as later:
        torch.ones(1).sinh()
    assert {"aten::cosh", "aten::sinh"} & {event.name for event in later.events()} == {"aten::sinh"}


def test_a_profiler_that_starts_removes_the_mark_and_our_open_range_is_left_alone():
    with torch.profiler.profile():
        profiler_api.mark_recording()
        assert profiler_api.profiler_recording() and not profiler_api.unmarked_recording()
        annotation = annotations.begin("ours")
    with torch.profiler.profile():
        assert profiler_api.unmarked_recording()
        annotations.end(annotation)
    assert annotations._stranded.pop() is annotation


def test_a_copy_of_a_loader_or_an_optimizer_is_cut_off_from_the_original():
    data, optimizer = (
        loader(2, num_workers=1, persistent_workers=True),
        Tiny().configure_optimizers(),
    )
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    next(iter(data))
    assert vars(data)["_iterator"] and "step" in vars(optimizer)
    assert torch_api.own_attributes(data)["_iterator"] is None
    assert "step" not in torch_api.own_attributes(optimizer)
    assert set(torch_api.TENSOR_TABLES) <= vars(nn.Identity()).keys()


def test_a_module_knows_its_trainer():
    model, fitter = Tiny(), trainer()
    assert lightning_api.trainer_of(model) is None
    model.trainer = fitter
    assert lightning_api.trainer_of(model) is fitter


def test_mlflows_schema_revision_and_its_variables_for_databricks(empty_store, monkeypatch):
    with closing(sqlite3.connect(empty_store)) as store:
        ((revision,),) = store.execute("SELECT version_num FROM alembic_version")
    assert mlflow_internals.latest_schema_revision() == revision
    monkeypatch.setenv("DATABRICKS_HOST", "http://127.0.0.1:1")
    monkeypatch.setenv("DATABRICKS_TOKEN", "made-up")
    assert mlflow_internals.variables_for_child("databricks")["DATABRICKS_TOKEN"] == "made-up"


def test_a_loader_waits_for_its_workers_and_pins_memory_under_the_expected_names():
    iterator = iter(loader(2, num_workers=1))
    assert callable(getattr(iterator, torch_api.WAIT_FOR_WORKERS))
    pinning = threading.Thread(target=torch.utils.data._utils.pin_memory._pin_memory_loop)
    assert torch_api.pins_memory(pinning) and not torch_api.pins_memory(threading.Thread())


def test_the_last_gradient_comes_before_the_callbacks_that_ddp_queues():
    order, weight = [], torch.ones(1, requires_grad=True)
    weight.register_hook(lambda _: autograd_api.after_gradients(lambda: order.append("DDP's wait")))
    weight.register_post_accumulate_grad_hook(lambda _: order.append("gradient"))
    loss = weight.exp().sum()
    autograd_api.at_last_gradient(loss.grad_fn, lambda: order.append("ours"))
    loss.backward()
    assert order == ["gradient", "ours", "DDP's wait"]


def test_a_stages_exception_passes_the_wrapper():
    fitter, heard = trainer(At(1, lambda: 1 / 0)), []
    undo = lightning_api.on_failure(fitter, heard.append)
    with pytest.raises(ZeroDivisionError) as raised:
        fitter.fit(Tiny(), loader(3))
    undo()
    assert (heard, "_run_stage" in vars(fitter)) == ([raised.value], False)


@pytest.mark.parametrize("enabled", [False, True])
def test_reading_the_threads_frames_leaves_the_collector_as_it_was(enabled):
    gc.enable() if enabled else gc.disable()
    (_, frames), after = python_api.stacks_after(), gc.isenabled()
    gc.enable()
    assert (threading.get_ident() in frames, after) == (False, enabled)


def test_an_epoch_and_its_validation_can_be_cut_short():
    seen = []

    class Cutting(Callback):
        def on_train_start(self, fitter, _):
            seen.append(lightning_api.validation_interval_s(fitter))

        def on_train_epoch_start(self, fitter, _):
            lightning_api.validate_at_epoch_end(fitter, True)

        def on_train_batch_start(self, fitter, model, batch, index):
            seen.append("train")
            if index == 2:
                lightning_api.end_epoch(fitter)

        def setup(self, fitter, *_, **__):
            limit = partial(lightning_api.limit_validation, fitter, [2])
            lightning_api.before_loader_starts(fitter, "val", limit)

        def on_validation_batch_start(self, *_):
            seen.append("validate")

    timed = Version(lightning.__version__) >= Version("2.5.5")
    options = {"max_epochs": 2, "val_check_interval": "00:00:01:00" if timed else 5}
    trainer(Cutting(), **options).fit(Tiny(), loader(9), loader(9))
    assert seen == [60 if timed else None, *2 * (["train"] * 3 + ["validate"] * 2)]


def test_a_loader_takes_new_settings_after_it_is_made():
    data = torch.utils.data.DataLoader(range(4), collate_fn=lambda _: os.getpid())
    assert set(data) == {os.getpid()}
    torch_api.reconfigure_loader(data, {"num_workers": 1, "prefetch_factor": 2})
    torch_api.reconfigure_loader(data, {"persistent_workers": True})
    [worker] = {*data, *data} - {os.getpid()}
    held = iter(data)  # as a loop's fetcher does
    torch_api.reconfigure_loader(data, {})
    assert held is not None and not psutil.pid_exists(worker)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_running_pass_can_be_ended_without_wasting_its_workers_batches(persistent):
    script = f"""
import torch
from fitprof.private import loader_api
loader_api.watch_iterators()
data = torch.utils.data.DataLoader(range(20), None, num_workers=1, persistent_workers={persistent})
batches = iter(data)
assert (next(batches), loader_api.batches_ordered(data)) == (0, 2)
loader_api.end_after(data, 3)
assert (list(batches), len(list(data))) == ([1, 2, 3], 20)
print("done")
"""
    assert python("-c", script).stdout == "done\n"


def test_a_view_is_told_from_a_tensor_with_memory_of_its_own():
    base = torch.ones(2, 3)
    assert autograd_api.is_view(base.t()) and not autograd_api.is_view(base.t().clone())


def test_accelerate_keeps_the_forward_that_it_wraps_and_a_config_names_its_attention():
    import accelerate.state
    import transformers

    model = nn.Linear(2, 2)
    patched = model.forward = partial(nn.Linear.forward, model)
    reset = partial(accelerate.state.AcceleratorState._reset_state, reset_partial_state=True)
    reset()
    try:
        accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
    finally:
        reset()
    assert model.forward is not patched
    assert transformers_api.forward_without_autocast(model) is patched
    config = transformers.GPT2Config(attn_implementation="eager")
    assert getattr(config, transformers_api.ATTENTION_SETTING) == "eager"
