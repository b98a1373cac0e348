"""A loop of the user's own on a fake clock: each phase takes a planted time."""

import copy
import itertools
import pickle
import threading
import warnings
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings, strategies
from lightning import Fabric
from mlflow import MlflowClient
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from tqdm import tqdm

import fitprof
from fitprof.loops.phase_hooks import PhaseHooks
from tests.fake_time import READERS, Clock, Device, InBackward
from tests.jobs import Noisy
from tests.loops.lightning.test_step_timing import BARE, Sized, Stepping, Unsized, split
from tests.training import events, has_note, loader, ours, trace_files, traced_steps

# The loss takes 2 ms forward and 3 ms backward, and the loop itself 5 ms, in three places.
PLANTED = {"loader": 10, "forward": 7 + 2, "backward": 13 + 3, "optimizer": 5, "other": 4 + 1}
SEES_THE_LOSS = hasattr(torch.autograd.graph, "node_creation_hook")
DIRECTLY = PLANTED | {"other": 0}  # for a loop that spends nothing itself
if not SEES_THE_LOSS:  # forward then lasts until backward reaches the model, and a note says so
    PLANTED |= {"forward": 7 + 2 + 1 + 3, "backward": 13, "other": 4}
    DIRECTLY |= {"forward": 7 + 2 + 3, "backward": 13}
MACS = 4 * (8 * 16 + 16 * 2)


def profiler(model, optimizer=None, **given):
    quiet = {"strict": True, "mlflow": "tracking_uri" in given, "verbose": False}
    return fitprof.Profiler(model, optimizer, **quiet | given)


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))


class Timed(nn.Module):
    def __init__(self, spend):
        super().__init__()
        self.net, self.spend = network(), spend

    def forward(self, x):
        self.spend(7)
        return InBackward.apply(self.net(x), lambda: self.spend(13))


class Job:
    def __init__(self, clock):
        self.spend, self.model = clock.spend, Timed(clock.spend)
        self.optimizer = Stepping(self.model.parameters(), clock.spend)

    def profiler(self, **given):
        return profiler(self.model, self.optimizer, **given)

    def loss(self, batch):
        loss = nn.functional.cross_entropy(self.model(batch[0]), batch[1])
        self.spend(2)
        return InBackward.apply(loss, lambda: self.spend(3))

    def step(self, batch, update=True):
        self.spend(3)
        loss = self.loss(batch)
        self.spend(1)
        loss.backward()
        if update:
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.spend(1)


@pytest.mark.parametrize("kind", [Sized, Unsized])
def test_each_phase_gets_its_time_and_flops_come_from_the_trace(clock, kind):
    job = Job(clock)
    with job.profiler() as run:
        for _ in range(3):
            for batch in run.steps(kind(clock, 9, start_ms=500)):
                job.step(batch)
            clock.spend(1000)
    profile, metrics = run.profile, run.profile.metrics()
    assert split(run) == PLANTED
    assert (profile.totals.steps, profile.totals.samples, profile.totals.epochs) == (27, 108, 3)
    assert metrics["profile/run/loader_startup_s"] == pytest.approx(3 * 0.51)
    assert traced_steps(trace_files(run)[0]) == [7, 8, 9]  # across the end of an epoch
    assert (profile.estimate.forward_macs, profile.estimate.route) == (MACS, "trace")
    assert profile.steps.macs == 3 * MACS - 4 * 8 * 16
    assert profile.modules[""].backward_ms == pytest.approx(13)
    assert profile.modules["net.0"].parameters == 8 * 16 + 16
    assert [found.id for found in profile.findings()] == [
        "slow_hooks",
        "loader_startup",
        "loader_bound",
    ]
    assert has_note(profile, "transfer and checkpoints are absent")
    assert has_note(profile, "the loss's own backward pass") != SEES_THE_LOSS
    assert not {"profile/run/checkpoint_s", "profile/run/validation_s"} & metrics.keys()


def test_the_ranges_of_a_trace_nest():
    model = network()
    with profiler(model, modules=False) as run:
        for x, _ in run.steps(loader(10)):
            model(x).sum().backward()
    spans = [
        e for e in events(trace_files(run)[0]) if e.get("cat") in ("cpu_op", "user_annotation")
    ]
    phases = [e for e in spans if e["name"] == "[phase] forward and backward"]
    edges = [edge for e in phases for edge in (e["ts"], e["ts"] + e["dur"])]
    inner = [e for e in spans if e["cat"] == "cpu_op"]
    assert len(phases) == 3
    assert not [e for e in inner for edge in edges if e["ts"] < edge < e["ts"] + e["dur"]]


@settings(max_examples=8)
@given(
    every=strategies.integers(1, 4), stop=strategies.integers(12, 23), early=strategies.booleans()
)
def test_accumulation_and_a_break_anywhere(every, stop, early):
    with pytest.MonkeyPatch.context() as patch:
        clock = Clock()
        for module in READERS:
            patch.setattr(f"{module}.time", clock)
        job = Job(clock)
        with job.profiler(**BARE) as run:
            for index, batch in enumerate(run.steps(Sized(clock, 24))):
                if early and index == stop:
                    break
                job.step(batch, update=index % every == every - 1)
                if index == stop:
                    break
            clock.spend(1000)
    steps = stop + (not early)
    assert run.profile.totals.steps == steps
    assert split(run) == PLANTED | {"optimizer": 5 * (steps // every) / steps}


def test_a_grad_scaler_that_skips_some_updates(clock):
    job, scaler = Job(clock), torch.amp.GradScaler("cpu")
    with job.profiler() as run:
        for index, batch in enumerate(run.steps(Sized(clock, 24))):
            with torch.autocast("cpu", torch.bfloat16):
                loss = job.loss(batch)
            scaler.scale(loss * (torch.inf if index % 4 == 0 else 1)).backward()
            scaler.step(job.optimizer)
            scaler.update()
            job.optimizer.zero_grad()
    assert split(run) == DIRECTLY | {"optimizer": 5 * 3 / 4}
    assert run.profile.setup.precision == "bf16-mixed"


@pytest.mark.parametrize("where", ["loader", "forward", "backward"])
@pytest.mark.parametrize("error", [KeyError("mine"), KeyboardInterrupt()])
def test_an_exception_passes_unchanged_and_all_so_far_is_kept(clock, where, error):
    def fail(place, index):
        if (place, index) == (where, 9):
            raise error

    def batches():
        for index, batch in enumerate(Sized(clock)):
            fail("loader", index)
            yield batch

    job = Job(clock)
    with pytest.raises(type(error)) as raised, job.profiler() as run:
        for index, batch in enumerate(run.steps(batches())):
            job.model.net[1].forward = lambda x, i=index: (
                fail("forward", i) or InBackward.apply(x, lambda: fail("backward", i))
            )
            job.step(batch)
    profile = fitprof.load(run.run_dir)
    assert raised.value is error
    assert (profile.status, profile.totals.steps) == (
        "failed" if isinstance(error, KeyError) else "killed",
        9,
    )
    assert split(run) == PLANTED
    assert traced_steps(trace_files(run)[0])[:2] == [7, 8]
    assert not torch.autograd._profiler_enabled()


def test_a_closure_and_a_gradient_penalty(clock):
    job = Job(clock)
    job.optimizer.closure_calls = 2

    def closure(batch):
        loss = job.loss(batch)
        (slope,) = torch.autograd.grad(loss, job.model.net[0].weight, create_graph=True)
        clock.spend(6)
        slope.square().sum().backward()

    with job.profiler(**BARE) as run:
        for batch in run.steps(Sized(clock)):
            job.optimizer.step(lambda batch=batch: closure(batch))
    phases = run.profile.steps.phases_ms
    unseen = 0 if SEES_THE_LOSS else 2 * 3
    assert (phases["optimizer"], phases["other"]) == pytest.approx((5, 0))
    assert phases["forward"] == pytest.approx(30 + unseen)
    assert phases["backward"] == pytest.approx(
        2 * (16 + 13) - unseen
    )  # the loss's node is passed once


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    "way", ["before an epoch", "after an epoch", "before a step", "after a step"]
)
def test_validation_is_in_no_step(clock, way, wrapped, listed):
    job = Job(clock)

    @torch.no_grad()
    def validate(place):
        if place == way:
            job.model.eval()
            for batch in (run.steps if wrapped else iter)(Sized(clock, 3, fetch_ms=100)):
                job.model(batch[0])
            job.model.train()

    model = [job.model, nn.ReLU().eval()] if listed else job.model
    with profiler(model, job.optimizer, **BARE) as run:
        assert run.run_dir  # the run begins with this, or with the first step
        for _ in range(2):
            validate("before an epoch")
            for index, batch in enumerate(run.steps(Sized(clock))):
                validate(index == 0 and "before a step")
                job.step(batch)
                validate(index == 0 and "after a step")
            validate("after an epoch")
            clock.spend(1000)
    totals, seen_ms = run.profile.totals, 3 * 107 - 100 * (not wrapped)  # from the first call
    assert split(run) == PLANTED
    assert (totals.steps, totals.epochs, totals.validations) == (40, 2, 2)
    assert totals.validation_s == pytest.approx(2 * seen_ms / 1000)


def test_a_baseline_through_steps_and_skipped_batches_are_no_steps(clock):
    job = Job(clock)
    with job.profiler() as run:
        job.model.eval()
        for x, _ in run.steps(loader(15, batch_size=2)):
            with torch.no_grad():
                job.model(x)
        job.model.train()
        for index, batch in enumerate(run.steps(Sized(clock, 30))):
            if index >= 10:
                job.step(batch)
    assert split(run) == PLANTED
    assert (run.profile.totals.steps, run.profile.totals.validations) == (20, 1)
    assert run.profile.steps.macs == 3 * MACS - 4 * 8 * 16


def test_targets_that_every_step_makes_in_eval_mode_are_forward(clock):
    job = Job(clock)
    with job.profiler(**BARE) as run:
        for batch in run.steps(Sized(clock)):
            with torch.no_grad():
                [job.model.eval()(batch[0]) for _ in range(2)]
            job.model.train()
            job.step(batch)
    assert split(run) == PLANTED | {"forward": PLANTED["forward"] + 14}


def test_validation_in_the_middle_of_a_second_forward_pass(clock):
    job = Job(clock)
    with job.profiler(**BARE) as run:
        for batch in run.steps(Sized(clock)):
            job.step(batch)
            output = job.model(batch[0])
            with torch.no_grad():
                job.model.eval()(batch[0])
            (output + job.model.train()(batch[0])).sum().backward()
    more = {"forward": 14, "backward": 26}
    assert split(run) == {phase: ms + more.get(phase, 0) for phase, ms in PLANTED.items()}
    assert run.profile.totals.validation_s == pytest.approx(20 * 0.007)


def test_two_profilers_of_one_model_both_see_it(clock):
    job = Job(clock)
    with job.profiler(**BARE) as outer, job.profiler(**BARE) as inner:
        for batch in outer.steps(inner.steps(Sized(clock))):
            job.step(batch)
    assert split(outer) == PLANTED
    assert split(inner) == PLANTED


def test_updates_outside_a_step_are_named(clock):
    job = Job(clock)
    with pytest.warns(UserWarning, match="outermost"), job.profiler(**BARE) as run:
        for batch in itertools.islice(itertools.cycle(run.steps(Sized(clock))), 30):
            job.step(batch)
    assert has_note(run.profile, "outside a step")


def test_a_model_that_is_scripted_compiled_midway_or_traced_midway():
    with profiler(scripted := torch.jit.script(network()), **BARE) as run:
        for x, _ in run.steps(loader()):
            scripted(x).sum().backward()
    assert {"forward", "backward"} <= run.profile.steps.phases_ms.keys()
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    with profiler(model, optimizer) as run:
        for index, (x, _) in enumerate(run.steps(loader(24))):
            torch.jit.trace(model, x) if index == 8 else None
            model.compile(backend="eager") if index == 12 else None
            model(x).sum().backward()
            optimizer.step()
    assert run.profile.totals.steps == 24
    assert all(point.phases_ms[2] for point in run.profile.series if point.clean)
    assert run.profile.series[-1].clean


def test_work_that_a_hook_or_a_trace_cannot_see_whole_is_right_or_absent():
    def checkpointed(x):
        checkpoint(model, x.requires_grad_(), use_reentrant=True).sum().backward()

    def mapped(x):
        torch.vmap(model)(x).sum().backward()

    model, found = network(), []
    for step in (checkpointed, mapped):
        with profiler(model, optimizer := torch.optim.SGD(model.parameters())) as run:
            for x, _ in run.steps(loader()):
                step(x)
                optimizer.step()
        found.append(run.profile.steps.macs)
    assert found == [4 * MACS, None]  # forward twice, and both gradients of each layer
    assert has_note(run.profile, "Nor could real steps be counted")


@pytest.mark.parametrize("gradients", [True, False])
def test_without_a_backward_pass_forward_ends_with_the_call(clock, gradients):
    job = Job(clock)
    with profiler(job.model) as run, torch.set_grad_enabled(gradients):
        for batch in run.steps(Sized(clock)):
            job.loss(batch)
    assert split(run) == {"loader": 10, "forward": 7, "other": 2}
    assert has_note(run.profile, "Backward is absent")
    assert run.profile.estimate.forward_macs == MACS


def test_two_models_with_an_optimizer_each(clock):
    jobs = [Job(clock), Job(clock)]
    with profiler([job.model for job in jobs], [job.optimizer for job in jobs]) as run:
        for batch in run.steps(Sized(clock)):
            for job in jobs:
                job.step(batch)
    assert split(run) == {name: 2 * ms for name, ms in PLANTED.items()} | {"loader": 10}
    assert run.profile.modules["0"].forward_ms == pytest.approx(7)
    assert run.profile.estimate.forward_macs == 2 * MACS


def test_a_loop_that_calls_only_the_models_parts(clock):
    job, whole = Job(clock), nn.Linear(1, 1)
    whole.part = job.model
    with profiler(whole, job.optimizer) as run:
        for batch in run.steps(Sized(clock)):
            job.step(batch)
    assert split(run) == PLANTED
    assert run.profile.totals.steps == 20


@pytest.mark.parametrize("given", ["compiled", "original", "whole step"])
def test_compiled_code_is_not_compiled_again(given):
    torch.compiler.reset()
    graphs, model = [], network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def step(net, x):
        net(x).square().sum().backward()
        optimizer.step()

    compiled = model if given == "whole step" else torch.compile(model, backend=backend)
    step = torch.compile(step, backend=backend) if given == "whole step" else step
    with profiler(compiled if given == "compiled" else model, optimizer) as run:
        for index, (x, _) in enumerate(run.steps(loader())):
            step(compiled, x)
            first = len(graphs) if index < 2 else first  # noqa: F821
    assert len(graphs) == first > 0
    assert (run.profile.totals.steps, run.profile.setup.compiled) == (20, True)
    assert "forward" in run.profile.steps.phases_ms or has_note(run.profile, "Forward is absent")
    assert given != "compiled" or {"forward", "backward"} <= run.profile.steps.phases_ms.keys()


def test_a_device_behind_the_host(clock, monkeypatch):
    device, model = Device(clock), network()
    monkeypatch.setattr("fitprof.session.session.clock_for", lambda _: device)

    def work(device_ms):
        device.launch(device_ms)
        clock.spend(5)

    model.register_forward_hook(lambda *_: work(30))
    with profiler(model, **BARE) as run:
        for x, _ in run.steps(Sized(clock)):
            InBackward.apply(model(x).sum(), lambda: work(60)).backward()
    loss_ms = 60 * SEES_THE_LOSS
    assert split(run) == {"loader": 0, "forward": 90 - loss_ms, "backward": loss_ms, "other": 0}
    assert device.waits == 1  # after the last step


def test_fabric(clock):
    fabric, job = Fabric(accelerator="cpu", precision="bf16-mixed"), Job(clock)
    job.model, job.optimizer = fabric.setup(job.model, job.optimizer)
    data = fabric.setup_dataloaders(loader(num_workers=1))
    with job.profiler(wait=18, warmup=0, transforms=True) as run:
        for _ in range(2):
            for batch in run.steps(data):
                fabric.backward(job.loss(batch))
                job.optimizer.step()
    profile, setup = run.profile, run.profile.setup
    assert split(run) == DIRECTLY | {"loader": 0}
    assert (setup.model, setup.precision, setup.num_workers) == ("Timed", "bf16-mixed", 1)
    assert traced_steps(trace_files(run)[0]) == [18, 19, 20]  # the workers' start cuts no step
    assert ("net.0" in profile.modules, profile.estimate.forward_macs) == (True, MACS)
    assert profile.sections["loader/__getitem__"].count == 160


def trained(make):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 2))
    optimizer, copies = torch.optim.Adam(model.parameters()), []
    data = DataLoader(Noisy(), 4, shuffle=True, num_workers=1)
    with make(model, optimizer) as run:
        for _ in range(2):
            for x, y in run.steps(data) if run else data:
                nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()
                copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    left = [sorted(vars(module)) for each in (model, *copies) for module in each.modules()]
    hooks = len(optimizer._optimizer_step_pre_hooks), len(optimizer._optimizer_step_post_hooks)
    return [v.tolist() for v in model.state_dict().values()], torch.rand(1).item(), left, hooks


@pytest.mark.parametrize("given", [{"transforms": True, "benchmark": True}, {"enabled": False}])
def test_training_is_bit_identical_and_nothing_is_left(given):
    assert trained(lambda *both: profiler(*both, **given)) == trained(lambda *_: nullcontext())


def test_a_fault_of_ours_costs_one_warning(monkeypatch):
    monkeypatch.setattr("fitprof.private.autograd_api.after_backward", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        faulty = trained(lambda *both: profiler(*both, strict=False))
    assert faulty == trained(lambda *_: nullcontext())
    assert len(ours(caught)) == 1


def test_a_replica_as_data_parallel_makes_them_runs_its_own_weights():
    model, x, seen = nn.Linear(8, 1), torch.ones(8), []
    with profiler(model, **BARE) as run:
        for _ in run.steps([0]):
            replica = model._replicate_for_data_parallel()
            replica.weight, replica.bias = torch.ones(1, 8), None
            thread = threading.Thread(target=lambda r=replica: seen.append(r(x).item()))
            thread.start()
            thread.join()
    assert seen == [8]


def test_batches_pass_for_the_loader():
    model, data = network(), list(loader(5))
    with profiler(model, **BARE) as run:
        batches = run.steps(data)
        bar = tqdm(batches, disable=True)
        for _ in range(2):
            for x, _ in bar:
                model(x).sum().backward()
        by_hand = run.steps(tqdm(loader(3, batch_size=2), disable=True))
        model(next(by_hand)[0]).sum().backward()
        assert [len(list(by_hand)) for _ in range(2)] == [3, 3]
    assert len(bar) == 5
    assert (run.profile.totals.steps, run.profile.totals.samples) == (11, 42)


def test_it_all_lands_in_mlflow(store):
    model = network()
    with profiler(model, tracking_uri=store) as run:
        early = run.run_id
        for x, _ in run.steps(loader(60)):
            model(x).sum().backward()
    data = MlflowClient(store).get_run(early).data
    assert (data.params["profile.loop"], data.params["profile.precision"]) == ("plain", "32-true")
    assert run.profile.metrics().items() <= data.metrics.items()
    assert "profile/live/total_ms" in data.metrics
    assert fitprof.load(run.run_id, store).id == run.profile.id
    assert (run.run_dir / "report.html").exists()


def test_mistakes_are_named():
    model = network()
    with pytest.raises(RuntimeError, match="inside `with"):
        profiler(model).steps([])
    with pytest.raises(TypeError, match="not a SGD"):
        profiler(torch.optim.SGD(model.parameters()), model)
    with pytest.raises(ValueError, match="loggers needs a Lightning Trainer"):
        profiler(model, loggers=True)
    with pytest.raises(ValueError, match="Did you mean 'wait'"):
        profiler(model, wiat=1)
    with pytest.warns(UserWarning, match="saw no step"), profiler(model) as run:
        pass
    assert run.profile.totals.steps == 0


def test_no_note_gives_the_first_batch_another_ones_shapes():
    model = nn.Linear(8, 8)
    with profiler(model) as run:
        for x in run.steps(
            [torch.ones(4, 3, 8)] + [torch.ones(4, 9 + i % 3, 8) for i in range(20)]
        ):
            model(x).sum().backward()
    (note,) = (note for note in run.profile.notes if "shapes vary" in note)
    assert run.profile.estimate.inputs in note and "first batch" not in note


@pytest.mark.parametrize("switched_on", ["for the process", "around backward"])
def test_compiled_autograd_compiles_the_same_whole_graphs(switched_on):
    from torch._dynamo import compiled_autograd

    def graphs(enabled):
        torch.compiler.reset(), torch.manual_seed(0)
        model, compiled = network(), []
        whole = torch.compile(fullgraph=True, backend=lambda g, _: compiled.append(g) or g.forward)
        around = compiled_autograd._enable
        with (
            around(whole) if switched_on == "for the process" else nullcontext(),
            profiler(model, enabled=enabled) as run,
        ):
            for x, _ in run.steps(loader(16)):
                loss = model(x).sum()
                with around(whole) if switched_on == "around backward" else nullcontext():
                    loss.backward()
        return run.profile, len(compiled), [weight.grad.tolist() for weight in model.parameters()]

    (profile, count, gradients), (_, bare_count, bare_gradients) = graphs(True), graphs(False)
    assert gradients == bare_gradients
    assert profile.totals.steps == 16 and "backward" not in profile.steps.phases_ms
    assert count == bare_count and has_note(profile, "compiled autograd hides it")
    assert profile.estimate is None and profile.modules[""].backward_ms is None


def test_work_that_is_queued_for_the_end_of_backward_is_backward(clock):
    """DDP and FSDP end their backward pass in this way, on a single rank too."""
    job, queue = Job(clock), torch.autograd.Variable._execution_engine.queue_callback
    job.model.net[0].weight.register_hook(lambda _: queue(lambda: clock.spend(20)))
    with job.profiler(**BARE) as run:
        for batch in run.steps(Sized(clock)):
            job.step(batch)
    assert split(run) == PLANTED | {"backward": PLANTED["backward"] + 20}


@pytest.mark.skipif(not hasattr(torch.autograd.graph, "node_creation_hook"), reason="needs 2.14")
def test_a_loss_of_many_operators_is_not_followed_in_clean_steps(monkeypatch):
    marks, mark, counts = [], PhaseHooks._mark, []
    monkeypatch.setattr(PhaseHooks, "_mark", lambda *args: (marks.append(1), mark(*args)))
    model, quiet = nn.Linear(8, 2), {"mlflow": False, "verbose": False, "strict": True}
    with fitprof.Profiler(model, **quiet) as held:
        for x, _ in held.steps(loader(30)):
            marks.clear()
            sum(row.sum() for row in model(x).repeat(50, 1)).backward()
            counts.append(len(marks))
    assert counts[0] > 400 and counts[-1] == 1
    assert held.profile.steps.phases_ms["backward"] > 0
    assert has_note(held.profile, "forward includes their backward pass")
