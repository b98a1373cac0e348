"""Findings whose evidence is the set-up, from real runs."""

import pytest
import torch
from torch import nn

from tests.causes import finding, marked, profile_of
from tests.training import python

X = torch.ones(8, 16)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


class Reading(nn.Linear):
    reads = True

    def forward(self, x):
        y = super().forward(x).tanh()
        if self.reads and y.max().item() > 5:  # <-
            y = y / 2
        return y.sin()


@pytest.mark.parametrize("reads", [True, False])
def test_a_graph_break_has_its_line_and_reason_and_an_earlier_models_is_not_counted(reads):
    blocks = [Reading(16, 16) for _ in range(30)]
    torch.compile(blocks[0], backend="eager")(X)
    torch.compiler.reset()
    for block in blocks:
        block.reads = reads
    model = nn.Sequential(*(torch.compile(block, backend="eager") for block in blocks))
    found = finding(profile_of(lambda _: model(X).sum(), model), "graph_breaks")
    assert bool(found) == reads
    assert not reads or (found.where == marked(Reading) and "item" in found.evidence)


@pytest.mark.parametrize(("variants", "wanted"), [(6, "recompilation"), (24, "eager_fallback")])
def test_recompilations_have_their_guard_and_end_in_eager_mode(variants, wanted):
    def scaled(x, name):
        for _ in range(150):
            x = x.tanh()
        return x * len(name)

    model, compiled = nn.Linear(16, 16), torch.compile(scaled, backend="eager")
    names = [str(n % variants) for n in range(40)]
    x = X.repeat(256, 1)  # a cost of under a millisecond would be no finding
    found = finding(profile_of(lambda n: compiled(model(x), n).sum(), model, None, names), wanted)
    assert found.where.startswith(__file__) and "in scaled" in found.evidence
    assert "name" in found.evidence.partition("was: ")[2]


RANKS = """
import contextlib, os, sys, torch, torch.multiprocessing as mp, fitprof
from torch import nn

def rank(number):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = "file://" + os.path.abspath("store")
    torch.distributed.init_process_group("gloo", store, rank=number, world_size=2)
    for holds_back, buffer in ((False, 0), (True, 0), (True, 8_000_000)):
        model = nn.Linear(*[8 if buffer else 1500] * 2)
        model.register_buffer("table", torch.ones(buffer) if buffer else None)
        model, x = nn.parallel.DistributedDataParallel(model), torch.ones(2, model.in_features)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        with fitprof.Profiler(model, optimizer, mlflow=False, verbose=False) as run:
            for n in run.steps(range(1, 61)):
                with model.no_sync() if holds_back and n % 4 else contextlib.nullcontext():
                    model(x).sum().backward()
                if n % 4 == 0:
                    optimizer.step()
        if not number:
            run.profile.ranks = []  # on a busy machine, one of them may be late
            print([f.id for f in run.profile.findings() if f.id[:4] in ("need", "ddp_")])

mp.start_processes(rank, nprocs=2, start_method="fork")
"""


def test_all_reduces_that_no_update_needs_and_buffers_that_are_broadcast():
    found = python("-c", RANKS).stdout.split()[-3:]
    assert found == ["['needless_all_reduce']", "[]", "['ddp_options']"]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 cannot compile this by itself")
@pytest.mark.parametrize("reads", [True, False])
def test_a_compiled_loop_over_layers_has_a_graph_break_or_no_finding(reads):
    model = nn.ModuleList(Reading(16, 16) for _ in range(16))
    for block in model:
        block.reads = reads

    @torch.compile(backend="aot_eager")
    def step(_):
        x = X
        for block in model:
            x = block(x)
        return x.sum()

    finding(profile := profile_of(step, model), "")
    ids = {each.id for each in profile.findings()} - {"small_batch", "slow_precision"}
    assert ids == ({"graph_breaks"} if reads else set())
