import math
import os
import time

import mlflow
import pytest
import torch
import torchmetrics
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.training import At, Tiny, fit, has_note, loader, ours, trainer

MACS = 4 * 160


def test_it_is_printed_before_the_first_step_runs(capsys):
    class Announcing(Tiny):
        def training_step(self, batch):
            print("stepping")
            return self.loss(batch)

    fit(Announcing(), verbose=True)
    out = capsys.readouterr().out
    assert out.index("178 parameters") < out.index("stepping")
    assert out.count("stepping") == 20


@pytest.mark.parametrize(
    ("precision", "size"),
    [("32-true", 80), ("bf16-true", 40), ("bf16-mixed", 80), ("64-true", 160)],
)
def test_parameter_bytes_follow_the_precision(precision, size):
    class One(Tiny):
        def loss(self, batch):
            return self.net(batch[0][:, :4]).sum()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

    model = One()
    model.net = nn.Linear(4, 4)
    cost = fit(model, options={"precision": precision}).profile.estimate
    assert (cost.parameter_bytes, cost.forward_macs) == (size, 64)
    assert cost.optimizer_bytes == 2 * size + 8


@pytest.mark.parametrize(
    "options", [{}, {"accumulate_grad_batches": 2}, {"precision": "bf16-mixed"}]
)
def test_every_run_audits_the_estimate(options):
    model = Tiny()
    model.net = nn.Sequential(nn.Linear(8, 512), nn.ReLU(), nn.Linear(512, 512), nn.Linear(512, 2))
    metrics = fit(model, loader(12, 256), options=options).profile.metrics()
    estimated, measured = (
        metrics["profile/estimate/peak_bytes"],
        metrics["profile/memory/peak_bytes"],
    )
    assert metrics["profile/estimate/peak_error"] == pytest.approx(estimated / measured - 1)
    assert estimated == pytest.approx(measured, rel=0.1 if "precision" in options else 0.03)


class Chatty(Tiny):
    def __init__(self):
        super().__init__()
        self.accuracy, self.seen = torchmetrics.Accuracy("multiclass", num_classes=2), []

    def on_train_batch_start(self, batch, batch_idx):
        self.scale = 1 + self.global_step

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.seen.append((self.global_step, self.trainer.estimated_stepping_batches))
        self.log("accuracy", self.accuracy(logits, batch.pop()), on_epoch=True)
        self.log("lr", self.optimizers().param_groups[0]["lr"])
        self.logger.log_metrics({"direct": batch_idx}, batch_idx)
        self.trainer.should_stop = batch_idx == 14
        return {"loss": logits.square().mean() * self.scale}


def test_a_step_that_uses_its_trainer_leaves_no_mark(tmp_path):
    def outcome(name, run):
        torch.manual_seed(0)
        model = Chatty()
        run(model, {"logger": CSVLogger(tmp_path, name), "log_every_n_steps": 1})
        return (
            model.seen,
            model.accuracy.update_count,
            (tmp_path / name / "version_0/metrics.csv").read_text(),
        )

    callbacks = []
    profiled = outcome("a", lambda model, options: callbacks.append(fit(model, options=options)))
    assert profiled == outcome("b", lambda model, options: trainer(**options).fit(model, loader()))
    cost = callbacks[0].profile.estimate
    assert (cost.route, cost.forward_macs) == ("shapes", MACS)


def test_manual_optimization_counts_both_backward_passes():
    class Twice(Tiny):
        def training_step(self, batch):
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                self.manual_backward(self.loss(batch))
                self.clip_gradients(optimizer, 1.0, "norm")
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)
            self.lr_schedulers().step()

        def configure_optimizers(self):
            both = [torch.optim.Adam(self.net[i].parameters()) for i in (0, 2)]
            return both, [torch.optim.lr_scheduler.StepLR(both[0], 1, 0.5)]

    model = Twice()
    model.automatic_optimization = False
    profile = fit(model, peak_flops=1e9).profile
    assert (profile.estimate.forward_macs, profile.estimate.backward_macs) == (
        2 * MACS,
        4 * (160 + 32),
    )
    assert profile.estimate.gradient_bytes == 178 * 4
    assert model.trainer.optimizers[0].param_groups[0]["lr"] == 1e-3 * 0.5**20
    assert "profile/throughput/mfu" in profile.metrics()


def check(ok):
    if not ok:
        raise ValueError("diverged")


def write_to_a_file(model, loss):
    with open("losses", "a") as file:
        print(f"{loss:.3f}", loss.item(), loss.tolist(), file=file)


READS = {
    "logged": lambda model, loss: model.log("loss", loss.item()),
    "written": write_to_a_file,
    "kept": lambda model, loss: model.seen.append(loss.detach().cpu().numpy()),
    "NaN": lambda model, loss: check(not (loss.isnan().any() | torch.isinf(loss).any())),
    "finite": lambda model, loss: check(
        torch.isfinite(loss) and math.isfinite(float(loss.detach()))
    ),
    "bounded": lambda model, loss: (check(loss < 100), check(not loss < 0)),
    "not small": lambda model, loss: check(loss.item() > 0.501 or model.global_step),
    "best so far": lambda model, loss: loss.item() < 1 and model.seen.append(1),
}


@pytest.mark.parametrize("read", READS)
def test_a_value_that_is_only_logged_or_checked_does_not_cost_the_estimate(read):
    class Reading(Tiny):
        seen = []

        def training_step(self, batch):
            READS[read](self, loss := self.loss(batch))
            return loss

    torch.manual_seed(0)
    cost = fit(Reading(), loader(2), trace=False).profile.estimate
    assert (cost.route, cost.forward_macs, cost.backward_macs) == ("shapes", MACS, 4 * 192)


@pytest.mark.parametrize("metric", ["AUROC", "F1Score"])
def test_a_metric_that_needs_values_does_not_cost_the_estimate(metric):
    class Measured(Tiny):
        def training_step(self, batch):
            self.log("now", self.metric(self(batch[0]), batch[1]))
            self.log("so far", self.metric.compute())
            return self.loss(batch)

    model = Measured()
    model.metric = getattr(torchmetrics, metric)("multiclass", num_classes=2)
    assert fit(model, loader(2), trace=False).profile.estimate.forward_macs == 2 * MACS


def test_logging_to_mlflow_from_the_step_costs_neither_the_estimate_nor_an_extra_value(store):
    class Logging(Tiny):
        def training_step(self, batch):
            mlflow.log_metric("loss", (loss := self.loss(batch)).item(), step=self.global_step)
            return loss

    mlflow.set_tracking_uri(store)
    with mlflow.start_run(experiment_id="0") as run:
        assert fit(Logging(), loader(3), trace=False).profile.estimate.route == "shapes"
    assert len(mlflow.MlflowClient(store).get_metric_history(run.info.run_id, "loss")) == 3


NEEDS = {
    "a branch": lambda model, batch, loss: loss + model.loss(batch) if loss > 0 else loss,
    "a number": lambda model, batch, loss: loss + model.loss(batch) if loss.item() < 99 else loss,
    "a mask": lambda model, batch, loss: loss + model.loss(batch)[None][loss[None] > 0].sum(),
    "a process": lambda model, batch, loss: loss + model.loss(batch) + os.system("true"),
}


@pytest.mark.parametrize("need", NEEDS)
def test_a_step_that_needs_values_or_a_resource_is_counted_from_a_trace(need):
    class Needy(Tiny):
        def training_step(self, batch):
            return NEEDS[need](self, batch, self.loss(batch))

    profile = fit(Needy(), loader(10)).profile
    assert (profile.estimate.route, profile.estimate.forward_macs) == ("trace", 2 * MACS)
    assert has_note(profile, "counted from the shapes in a trace")


def test_a_step_with_its_own_iterator_loses_no_item():
    class Drawing(Tiny):
        def training_step(self, batch):
            return self.loss(batch) * next(self.numbers)

    model = Drawing()
    model.numbers = iter(range(100))
    assert fit(model, trace=False).profile.estimate.forward_macs == MACS
    assert next(model.numbers) == 20


def test_the_time_limit():
    class Dawdling(Tiny):
        def loss(self, batch):
            time.sleep(0.05 * (self.global_step == 0))
            return super().loss(batch)

    assert has_note(fit(Dawdling(), estimate_timeout_s=0.01).profile, "estimate_timeout_s=0.01")


def test_lazy_modules_are_estimated_once_they_have_shapes():
    model = Tiny()
    model.net[0] = nn.LazyLinear(16)
    assert fit(model).profile.estimate.forward_macs == MACS


def test_varying_shapes_name_the_batch():
    class Text(Tiny):
        def loss(self, batch):
            return self.net(self.embed(batch["input_ids"])).sum()

    model = Text()
    model.embed = nn.Embedding(10, 8)
    batches = [{"input_ids": torch.zeros(4, 5 + n % 3, dtype=torch.long)} for n in range(21)]
    profile = fit(model, DataLoader(batches, None), peak_flops=1e9).profile
    metrics = profile.metrics()
    assert has_note(profile, "The estimate is for (4, 5)")
    assert (metrics["profile/run/tokens"], metrics["profile/run/samples"]) == (21 * 4 * 6, 84)
    assert metrics["profile/throughput/tokens_per_s"] > 0


@pytest.mark.filterwarnings("ignore:fitprof will record")
def test_a_step_too_large_warns_first_and_says_so_again_when_it_fails(recwarn, capsys):
    class Huge(Tiny):
        def loss(self, batch):
            return batch[0].new_empty(len(batch[0]), 1 << 28).sum() + self(batch[0]).sum()

    rows = TensorDataset(torch.zeros(1 << 20, 8))  # a gibibyte a sample: no allocator gives that
    with pytest.raises(RuntimeError, match="allocate"):
        fit(
            Huge(),
            DataLoader(rows, batch_size=None, sampler=[slice(None)]),
            verbose=True,
            trace=False,
        )
    (warning,) = ours(recwarn)
    assert 0 < int(warning.rpartition("largest batch that fits is ")[2].rstrip(".")) < 10_000
    assert "out of memory. The estimated peak" in capsys.readouterr().out


def test_unfreezing_gives_no_mfu():
    model = Tiny()
    model.net[0].requires_grad_(False)
    profile = fit(model, others=[At(5, model.requires_grad_)], peak_flops=1e9).profile
    assert "profile/throughput/mfu" not in profile.metrics()
    assert has_note(profile, "frozen layers vary")


@pytest.mark.parametrize("route", ["shapes", "trace"])
def test_compiled_autograds_work_is_never_counted_as_forward(route, request):
    from torch._dynamo import compiled_autograd

    route == "trace" and request.getfixturevalue("no_child")
    torch.compiler.reset()
    with compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        profile = fit().profile
    if route == "shapes":
        assert (profile.estimate.forward_macs, profile.estimate.backward_macs) == (MACS, 4 * 192)
    else:
        assert profile.estimate is None and has_note(profile, "Nor could real steps be counted")
    assert has_note(profile, "Modules have no backward times")
