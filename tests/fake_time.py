"""A clock that tests advance, and a device that runs behind it."""

import threading

import torch

READERS = (
    "fitprof.session.timing.timer",
    "fitprof.collect.modules.timer",
    "fitprof.loops.phase_hooks",
)


class Clock(threading.Event):
    """An Event, since the benchmark's copy of a model or a loader shares those."""

    def __init__(self):
        super().__init__()
        self.ns = 0

    def perf_counter_ns(self):
        return self.ns

    def monotonic(self):
        return self.ns / 1e9

    def spend(self, ms):
        self.ns += round(ms * 1e6)


class Device:
    """Runs what is launched, in order, no sooner than it is launched."""

    def __init__(self, clock):
        self.clock, self.busy_until, self.waits, self.marks = clock, 0, 0, 0

    def launch(self, ms):
        self.busy_until = max(self.busy_until, self.clock.ns) + round(ms * 1e6)

    def mark(self):
        self.marks += 1
        return max(self.busy_until, self.clock.ns)

    def reached(self, mark):
        return mark <= self.clock.ns

    def between_ns(self, first, second):
        return second - first if self.reached(second) else None

    def wait(self):
        self.waits += 1
        self.clock.ns = max(self.clock.ns, self.busy_until)
        return True


class InBackward(torch.autograd.Function):
    """Passes a tensor on, and calls `action` when its gradient comes back."""

    @staticmethod
    def forward(ctx, tensor, action):
        ctx.action = action
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx, gradient):
        ctx.action()
        return gradient, None
