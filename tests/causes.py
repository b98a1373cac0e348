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
            for batch in run.steps([None] * 32 if batches is None else batches):
                step(batch).backward()
                optimizer.step()
                optimizer.zero_grad()
    return run.profile


def marked(code):
    """The place of the line in a function or class that ends in `# <-`."""
    lines, first = inspect.getsourcelines(code)
    (offset,) = [n for n, line in enumerate(lines) if line.rstrip().endswith("# <-")]
    return f"{inspect.getsourcefile(code)}:{first + offset}"


def finding(profile, wanted):
    """Tests run side by side, so the signs of a busy machine are taken out of the profile first."""
    profile.cores = profile.garbage = None
    profile.steps.stalls, profile.steps.stall_ms, profile.series = 0, 0.0, []
    return next((each for each in profile.findings() if each.id == wanted), None)
