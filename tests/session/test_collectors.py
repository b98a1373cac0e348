"""The protocol, as a new collector meets it."""

import random
import sys
import warnings

import pytest
import torch
from lightning import Callback

from fitprof.analysis.derive.measurements import Measurements
from fitprof.collect.protocol import Collector, Request
from fitprof.session.collectors import COLLECTORS
from tests.loops.lightning.test_step_timing import BARE, Planted, Sized
from tests.training import At, fit, has_note, loader, ours, run

EVENTS = [
    name
    for name in vars(Collector)
    if not name.startswith("_") and callable(getattr(Collector, name))
    if name not in ("steps_change", "capture_begins")  # which need a long run
    if name != "slot_ended"  # which only a loop of the user's own has
]


def fit_with(monkeypatch, on_event, **settings):
    """A new collector joins the list."""

    class New(Collector):
        part, kind = "the new one", "run"

    for name in EVENTS:
        setattr(New, name, lambda self, *_, name=name: on_event(name) or Measurements())
    monkeypatch.setattr("fitprof.session.collectors.COLLECTORS", [*COLLECTORS, New])
    hook = type("Hook", (Callback,), {"on_train_epoch_end": lambda *_: None})()
    quick = BARE | {"save_every_s": 1000}
    return fit(data=loader(4), val=loader(1), others=[hook], **quick | settings).profile


def test_it_hears_every_event_in_order(monkeypatch):
    heard = []
    fit_with(monkeypatch, heard.append)
    core = [name for name in heard if name in ("step_begins", "step_ends", "finish", "detach")]
    assert set(heard) == set(EVENTS)
    assert core == [*["step_begins", "step_ends"] * 4, "finish", "detach"]
    assert heard[-1] == "result"


@pytest.mark.parametrize("faulty", EVENTS)
def test_a_fault_in_any_event_detaches_that_collector_alone(monkeypatch, faulty):
    heard = []

    def on_event(name):
        heard.append(name)
        assert name != faulty

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        profile = fit_with(monkeypatch, on_event, strict=False)
    assert heard[heard.index(faulty) + 1 :] == ["detach"]
    assert len(ours(caught)) == 1
    assert has_note(profile, "The new one failed")
    assert (profile.totals.samples, profile.steps.count) == (16, 2)


def test_a_new_collector_gets_steps_of_its_own_and_they_are_not_clean(monkeypatch, clock):
    granted = []

    class Slowing(Collector):
        part, kind = "the new one", "run"

        def __init__(self, context):
            super().__init__(context)
            self.scheduler.request(self, Request(4, 4, after_clean_steps=1, latest_start=99))

        def slot_begins(self, slot):
            clock.spend(100 * self.mine)

        def step_begins(self, step):
            self.mine = step.owner is self
            granted.extend([step.index] * self.mine)

    monkeypatch.setattr("fitprof.session.collectors.COLLECTORS", [*COLLECTORS, Slowing])
    profile = fit(Planted(clock), Sized(clock, 30), estimate=False).profile
    assert granted == [3, 4, 10, 11]  # after one clean step, and around the trace and its warm-up
    assert (profile.steps.total_ms, profile.traces[0].first_step) == (pytest.approx(65), 7)
    assert profile.modules[""].forward_ms == pytest.approx(7)


def test_the_order_of_the_collectors_does_not_matter(monkeypatch, clock):
    def outcome(order):
        monkeypatch.setattr("fitprof.session.collectors.COLLECTORS", order)
        profile = fit(Planted(clock), Sized(clock, 24)).profile
        notes = [note for note in profile.notes if "lines" not in note]  # a real clock's samples
        kinds = [(point.clean, point.traced) for point in profile.series]
        return kinds, profile.steps, profile.estimate, profile.modules, notes

    shuffled = random.Random(0).sample(COLLECTORS, len(COLLECTORS))
    assert outcome(COLLECTORS) == outcome(COLLECTORS[::-1]) == outcome(shuffled)


def test_an_open_trace_ends_before_any_other_collector_finishes(monkeypatch):
    recording = []

    class Watching(Collector):
        part, kind = "the new one", "run"

        def finish(self, error):
            recording.append(torch.autograd.profiler._is_profiler_enabled)

    def fail():
        recording.append(torch.autograd.profiler._is_profiler_enabled)
        raise KeyError

    monkeypatch.setattr("fitprof.session.collectors.COLLECTORS", [Watching, *COLLECTORS])
    with pytest.raises(KeyError):
        fit(others=[At(8, fail)], estimate=False)
    assert recording == [True, False]


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's unit of ru_maxrss")
@pytest.mark.parametrize("after_s", [0, 1000], ids=["midway", "at the end"])
def test_the_process_peak_leaves_out_the_measurement_of_the_cpus_limits(after_s):
    script = f"""
import resource
from fitprof.collect import limits
from tests.training import At, fit
peak = lambda: 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
limits._MEASURE_AFTER_S, before = {after_s}, []
profile = fit(others=[At(1, lambda: before.append(peak()))], trace=False, estimate=False).profile
print(profile.memory.process_peak_bytes - before[0], peak() - before[0])
"""
    # Through a shell's fork, since a process that this one starts inherits this one's peak.
    printed = run("sh", "-c", '"$@" || exit 1', "sh", sys.executable, "-c", script).stdout
    reported, real = map(int, printed.split()[-2:])
    assert abs(reported) < 30 << 20 and real > 50 << 20
