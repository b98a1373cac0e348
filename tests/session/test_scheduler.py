"""The scheduler alone, with stand-ins for the collectors and for the ranks' store."""

from collections import Counter

import torch
from hypothesis import given
from hypothesis import strategies as st

from fitprof.collect.protocol import Request
from fitprof.collect.run import RunInfo
from fitprof.collect.steps.step import Step, StepKind
from fitprof.notifier import Notifier
from fitprof.record.parts import Setup
from fitprof.session.scheduler import Scheduler
from fitprof.settings import Settings

STEPS, EPOCH = 80, 10
REQUESTS = {
    "early": Request(3, 3, after_clean_steps=2, latest_start=8, takes_last_step=True),
    "late": Request(10, 2, after_clean_steps=3, latest_start=15, takes_trace_warmup=True),
}
few = st.integers(0, 3)
schedules = st.fixed_dictionaries(
    {"skip_first": few, "wait": few, "warmup": few, "active": st.integers(1, 4), "repeat": few}
    | {
        "by_epoch": st.booleans(),
        "max_trace_steps": st.sampled_from([2, 20]),
        "max_traces": st.just(2),
    }
)
# What befalls one rank, at which step.
troubles = st.dictionaries(
    st.integers(0, STEPS - 1),
    st.sampled_from(["asks for a trace", "compiles", "gives its trace up", "early", "tracer"]),
    max_size=4,
)


class Store(set):
    announce = set.add

    def announced(self):
        return self


def run_rank(settings, rank, world_size, accumulation, store, trouble):
    setup = Setup(world_size=world_size, accumulate_grad_batches=accumulation)
    run = RunInfo("fit", torch.nn.Identity(), torch.device("cpu"), setup, lambda: [1], list)
    scheduler, steps = Scheduler(settings, run, Notifier(False, True), store), []
    for owner, request in REQUESTS.items():
        scheduler.request(owner, request)
    if settings.traces_rank(rank):
        scheduler.request_traces("tracer")
    for index in range(STEPS):
        steps.append(step := Step(index, index // EPOCH))
        event = trouble.get(index)
        scheduler.grant(step)
        if event == "asks for a trace":
            scheduler.trace_next(3)
        elif event == "gives its trace up" and step.window:
            step.window.given_up = True
        elif event in ("early", "tracer"):  # that collector fails
            scheduler.release(event)
        scheduler.confirm(step)
        step.ran, step.updates = True, index % accumulation == accumulation - 1
        step.at_loader_boundary = index % EPOCH == 0
        scheduler.settle(step, disturbed=event == "compiles")
        if index % EPOCH == EPOCH - 1:
            scheduler.traces.epoch_ends()
    return scheduler, steps


@given(schedules, st.integers(1, 4), st.lists(troubles, min_size=3, max_size=3))
def test_a_step_has_one_kind_on_all_ranks_whatever_befalls_each(schedule, accumulation, trouble):
    settings, store = Settings(trace_ranks=[0, 2], **schedule), Store()
    ranks = [run_rank(settings, r, 3, accumulation, store, trouble[r]) for r in range(3)]
    for scheduler, _ in ranks:
        scheduler.recheck()
    for same_step in zip(*(steps for _, steps in ranks)):
        (kind,) = {step.kind for step in same_step}
        assert kind is StepKind.INSTRUMENTED or not any(step.owner for step in same_step)


@given(schedules, troubles)
def test_a_rank_alone_sets_aside_only_the_steps_that_it_uses(schedule, trouble):
    settings = Settings(**schedule | {"warmup": 0})
    _, steps = run_rank(settings, 0, 1, 1, None, trouble)
    for step in steps[1:]:
        used = step.owner is not None or trouble.get(step.index) == "compiles"
        assert used == (step.kind is StepKind.INSTRUMENTED)
        assert step.clean == (not used and step.index > 1 and not step.at_loader_boundary)
    granted = Counter(step.owner for step in steps)
    assert granted["late"] == 10
    assert granted["early"] == 3 or "early" in trouble.values()


def test_the_default_schedule():
    _, steps = run_rank(Settings(), 0, 1, 1, None, {})
    owners = [step.owner for step in steps[:14]]
    assert owners == [
        *[None] * 4,
        "early",
        *["late"] * 2,
        *["tracer"] * 3,
        *["early"] * 2,
        None,
        "late",
    ]
