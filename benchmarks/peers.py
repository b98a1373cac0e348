"""The other tools' answers."""

import torch
import torchinfo
from fvcore.nn import FlopCountAnalysis
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils.flop_counter import FlopCounterMode

from tests.allocator import summed


def flop_counter_macs(model, inputs):
    with FlopCounterMode(display=False) as counter:
        model(*inputs)
    return counter.get_total_flops() // 2


def fvcore_macs(model, inputs):
    """Without its norms, which are no multiply-accumulates."""
    return sum(
        n for op, n in FlopCountAnalysis(model, inputs).by_operator().items() if "norm" not in op
    )


def torchinfo_macs(model, inputs):
    return torchinfo.summary(model, input_data=inputs, verbose=0).total_mult_adds


def torchinfo_peak(build, make_input):
    found = torchinfo.summary(build(), input_data=make_input(), verbose=0, mode="train")
    return found.total_input + found.total_output_bytes + 4 * found.total_param_bytes  # with Adam


def memtracker_peak(build, make_input):
    with FakeTensorMode(allow_non_fake_inputs=True):
        model, x = build(), make_input()
        optimizer, tracker = torch.optim.Adam(model.parameters()), MemTracker()
        tracker.track_external(model, optimizer, x)
        with tracker:
            for _ in range(2):
                tracker.reset_mod_stats()
                loss = summed(model(x))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
