"""For tests of causes: a plain loop around one step, and the lines that a test has marked."""

import inspect

import torch

import fitprof


def profile_of(step, model, optimizer=None, batches=None, epochs=1, **settings):
    """`step` gives the loss of a batch."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 1e-6)
    quiet = {"mlflow": False, "verbose": False, "strict": True}
    with fitprof.Profiler(model, optimizer, **quiet | settings) as run:
        for _ in range(epochs):
            for batch in run.steps([None] * 24 if batches is None else batches):
                step(batch).backward()
                optimizer.step()
                optimizer.zero_grad()
    return run.profile


def marked(code):
    """The place of the line in a function or class that ends in `# <-`."""
    lines, first = inspect.getsourcelines(code)
    (offset,) = [n for n, line in enumerate(lines) if line.rstrip().endswith("# <-")]
    return f"{inspect.getsourcefile(code)}:{first + offset}"


def faults(profile):
    """By id, in their order. Tests run side by side, and then do compete for cores."""
    found = (f for f in profile.findings() if f.kind == "fault" and f.id != "cpu_contention")
    return {finding.id: finding for finding in found}


def finding(profile, wanted):
    """Whatever the wait for a core would explain."""
    profile.cores = None
    return next((each for each in profile.findings() if each.id == wanted), None)
