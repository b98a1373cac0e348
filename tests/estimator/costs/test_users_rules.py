"""Rules given to `register_cost`, on shapes and in a trace of a real Trainer."""

import pytest
import torch
from torch import Tensor, nn

import fitprof
from fitprof.costs import table
from tests.training import Tiny, fit, has_note, loader, profiler, trainer

BATCH, WIDTH = 4, 8
TINY_MACS = BATCH * 160


@torch.library.custom_op("fitprof_rules::gram", mutates_args=())
def gram(x: Tensor, repeats: int = 1, *, scale: float = 1.0) -> Tensor:
    return x @ x.T * scale


@torch.library.custom_op("fitprof_rules::gram_backward", mutates_args=())
def gram_backward(grad: Tensor, x: Tensor) -> Tensor:
    return (grad + grad.T) @ x


@torch.library.custom_op("fitprof_rules::opaque", mutates_args=())
def opaque(x: Tensor, mode: str = "plain") -> Tensor:
    """It has no fake kernel, so it cannot run on shapes."""
    return x.clone()


gram.register_fake(lambda x, repeats=1, *, scale=1.0: x.new_empty(len(x), len(x)))
gram_backward.register_fake(lambda grad, x: torch.empty_like(x))
gram.register_autograd(
    lambda ctx, grad: (gram_backward(grad, *ctx.saved_tensors), None),
    setup_context=lambda ctx, inputs, keyword_only_inputs, output: ctx.save_for_backward(inputs[0]),
)


def composite(x):
    DEVICES.add(x.device.type)
    return x @ x.T


DEVICES = set()
LIBRARY = torch.library.Library("fitprof_rules", "FRAGMENT")
LIBRARY.define("composite(Tensor x) -> Tensor")
LIBRARY.impl("composite", composite, "CompositeImplicitAutograd")


@pytest.fixture(autouse=True)
def _forget_rules():
    before = dict(table.USERS_RULES)
    yield
    table.USERS_RULES.clear()
    table.USERS_RULES.update(before)


class Custom(Tiny):
    def __init__(self, extra):
        super().__init__()
        self.norm, self.extra = nn.BatchNorm1d(WIDTH), extra

    def training_step(self, batch):
        return self.loss(batch) + self.extra(self.norm(batch[0])).mean()


def counts(cost):
    return cost.forward_macs, cost.backward_macs, cost.forward_flops, cost.backward_flops


def test_rules_count_the_same_on_shapes_and_in_a_trace():
    def extra(x):
        return gram(x) + gram(x, 3, scale=2.0) + torch.ops.fitprof_rules.composite(x.detach())

    @fitprof.register_cost(gram)
    def gram_cost(x, repeats=1, *, scale=None, out):
        return repeats * out.numel() * x.size(1), 0 if scale is None else out.numel()

    fitprof.register_cost("fitprof_rules.gram_backward", lambda grad, x, out: 9 * out.numel())
    fitprof.register_cost("fitprof_rules.composite", lambda x, out: 1000 * len(x) ** 2)
    # Built-in rules are replaced, also where a trace shows the operator inside another one.
    fitprof.register_cost(torch.ops.aten.addmm, lambda bias, x, weight, out: 7 * out.numel())
    fitprof.register_cost("aten.native_batch_norm", lambda x, *_, out: 11 * out[0].numel())
    fitprof.register_cost("aten.linear", lambda *_, out: 1 / 0)  # torch splits it into others

    profile = fit(Custom(extra)).profile
    (trace,) = profile.traces
    assert trace.warnings == [] == trace.work[0].uncounted
    forward = 4 * BATCH**2 * WIDTH + 1000 * BATCH**2 + 7 * BATCH * (16 + 2) + 11 * BATCH * WIDTH
    backward = 2 * 9 * BATCH * WIDTH + TINY_MACS + BATCH * 16 * 2
    assert (profile.estimate.route, profile.estimate.uncounted) == ("shapes", [])
    assert counts(profile.estimate)[:2] == (forward, backward)
    assert [counts(step)[:3] for step in trace.work] == 3 * [counts(profile.estimate)[:3]]
    assert profile.estimate.macs_error == 0
    assert {"cpu"} == DEVICES  # a kernel in C++ could crash on a meta tensor
    (rate,) = (rate for rate in trace.rates if rate.name == "fitprof_rules::gram")
    assert rate.flops == 3 * (2 * 4 * BATCH**2 * WIDTH + BATCH**2)


def test_a_rule_counts_where_the_estimate_comes_from_a_trace():
    fitprof.register_cost(torch.ops.fitprof_rules.opaque, lambda x, out: 5 * x.numel())
    cost = fit(Custom(lambda x: opaque(x.detach()))).profile.estimate
    assert (cost.route, cost.uncounted) == ("trace", [])
    assert cost.forward_macs == TINY_MACS + 5 * BATCH * WIDTH
    assert fitprof.estimate(opaque, torch.ones(BATCH, WIDTH)).forward_macs == 5 * BATCH * WIDTH


def test_a_rule_that_fails_leaves_its_operator_uncounted_and_the_training_alone():
    def train(*callbacks):
        torch.manual_seed(0)
        model = Custom(lambda x: gram(x) + opaque(x.detach(), "twice").sum())
        trainer(*callbacks).fit(model, loader())
        return [weight.tolist() for weight in model.parameters()]

    fitprof.register_cost("fitprof_rules.gram", lambda x, out: 1 / 0)
    fitprof.register_cost("fitprof_rules.gram_backward", lambda grad, x, out: -1)
    fitprof.register_cost("fitprof_rules.opaque", lambda x, mode="plain", *, out: mode == "twice")
    callback = profiler()
    assert train(callback) == train()
    profile = callback.profile
    names = [f"fitprof_rules.{name}" for name in ("gram", "gram_backward", "opaque")]
    assert (profile.estimate.uncounted, profile.estimate.forward_macs) == (names, TINY_MACS)
    for reason in ("ZeroDivisionError", "cannot be negative", "does not tell the argument mode"):
        assert has_note(profile, reason)

    on_shapes = fitprof.estimate(gram, torch.ones(BATCH, WIDTH))
    assert on_shapes.uncounted == names[:1]
    assert "ZeroDivisionError" in on_shapes.notes[-1]


def test_an_operator_without_a_rule_is_named_in_a_trace_and_is_called_as_before_afterwards():
    operator = torch.ops.fitprof_rules.opaque.default
    before = getattr(operator, "_is_pyobj_dispatcher_enabled", bool)()
    (trace,) = fit(Custom(lambda x: opaque(x.detach())), estimate=False).profile.traces
    assert trace.work[0].uncounted == ["fitprof_rules.opaque"]
    assert getattr(operator, "_is_pyobj_dispatcher_enabled", bool)() == before
