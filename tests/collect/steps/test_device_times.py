"""A simulated device, whose true time in each slot is known from a mark at every switch."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fitprof.collect.steps.slots import (
    BACKWARD,
    FORWARD,
    LOADER,
    OPTIMIZER,
    OTHER,
    PROFILER,
    TRANSFER,
)
from fitprof.collect.steps.step import Step
from fitprof.session.timing.timer import SlotTimer
from tests.fake_time import Clock, Device

STEP = (LOADER, OTHER, TRANSFER, OTHER, "a hook", OTHER, OPTIMIZER, FORWARD, OPTIMIZER, BACKWARD)
STEP += (OPTIMIZER, OTHER, "a later hook", "logging")
LAUNCHING = {2: TRANSFER, 4: "a hook", 7: FORWARD, 9: BACKWARD, 10: OPTIMIZER}
host_times = st.lists(st.floats(0.01, 0.25), min_size=len(STEP), max_size=len(STEP))
device_times = st.tuples(*[st.sampled_from([0, 3, 20])] * len(LAUNCHING))


@given(host_times, device_times, st.sampled_from([0, 5, 100]))
def test_few_marks_give_the_split_that_a_mark_at_every_switch_gives(host_ms, device_ms, fetch_ms):
    clock, work = Clock(), dict(zip(LAUNCHING, device_ms))
    device = Device(clock)
    timer = SlotTimer(device, print, pytest.fail)
    timer.now, timer.since, true, found = clock.perf_counter_ns, 0, Counter(), Counter()
    for index in range(70):
        timer.open(step := Step(index), LOADER)
        for position, slot in enumerate(STEP):
            timer.switch(slot)
            began = max(device.busy_until, clock.ns)
            device.launch(work.get(position, 0))
            clock.spend(host_ms[position] + fetch_ms * (slot is LOADER))
            true[slot] += (max(device.busy_until, clock.ns) - began) * (index >= 10)
        timer.close(PROFILER)
        timer.pending.append(step)
        if index == 3:  # as a traced step does
            device.wait()
        if index == 9:
            device.marks = 0
        for done in timer.finished():
            found.update(done.spent if done.index >= 10 else {})
    device.wait()
    for done in timer.finished():
        found.update(done.spent if done.index >= 10 else {})
    assert sum(found.values()) == pytest.approx(sum(true.values()))
    assert dict(found) == pytest.approx(dict(true), abs=0.01 * sum(true.values()))
    assert device.marks <= 8 * 60
