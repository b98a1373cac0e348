"""A private name that a library drops or changes costs the features that need it, with a note."""

import ast
import importlib
import os
import pkgutil
import sys
import time
import warnings
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.loops.fit_loop import _FitLoop
from torch import nn

import fitprof
from fitprof.collect.modules import decorator
from fitprof.estimator import routes
from fitprof.private import autograd_api, dispatch_api, lightning_api, names, torch_api
from tests.training import Tiny, fit, has_note, loader, profiler, python, trainer

SOURCE = Path(fitprof.__file__).parent
MODULES = [
    importlib.import_module(f"fitprof.private.{f.stem}") for f in SOURCE.glob("private/*.py")
]
HELD = [value for module in MODULES for value in vars(module).values()]
PATHS = sorted({value.path for value in HELD if isinstance(value, names.Private)})
# What a fit on the CPU loses without each name. The others serve only the estimate, or a GPU.
LOSES = {
    "_current_autograd_node": {"estimate", "modules", "phases"},
    "_current_graph_task_id": {"estimate", "modules"},
    "_get_sequence_nr": {"estimate", "modules", "trace"},
    "is_functorch_wrapped_tensor": {"estimate", "phases"},
    "queue_callback": {"phases"},
    "tree_leaves": {"estimate", "trace"},
    "_current_frames": {"lines"},
    "counters": {"compilations"},
    **{name: {"trace"} for name in ("_is_profiler_enabled", "_set_is_profiler_enabled")},
    **{name: {"trace"} for name in ("_step_dict", "_profiler_enabled")},
    **{name: {"trace"} for name in ("_disable_profiler_legacy", "_ProfilerDisableOptions")},
}
NOT_IN_THIS_FIT = (
    "Dispatch",
    "AutocastIPU",
    "registrations",
    "AccumulateGrad",
    "cuda",
    "_pin_",
    "compiled_",
    "graph_break_reasons",
    "guard_failures",
    "skip_code",
)


def forget():
    for value in HELD:
        if isinstance(value, names.Private | names.Needs):
            vars(value).pop("value", None), vars(value).pop("_behaves", None)
    (
        routes._checked.clear(),
        decorator._obstacle.cache_clear(),
        dispatch_api._mode_class.cache_clear(),
    )


@pytest.fixture
def replace(monkeypatch):
    """Changes what fitprof finds under a name. torch itself still needs the real thing."""

    def replace(path, value=AttributeError):
        def resolve(wanted):
            if wanted == path and value is AttributeError:
                raise AttributeError(wanted)
            return value if wanted == path else pkgutil.resolve_name(wanted)

        monkeypatch.setattr(names, "resolve_name", resolve)
        forget()

    warnings.simplefilter("ignore")
    yield replace
    forget()


class Napping(Tiny):
    def forward(self, x):
        with fitprof.section("mine"):
            time.sleep(0.004)  # so that the sampler has something to do
            return self.net(x)


def in_lightning(*callbacks):
    torch.manual_seed(0)
    trainer(*callbacks).fit(model := Napping(), loader(16))
    return [weight.tolist() for weight in model.parameters()]


def in_a_plain_loop(enabled):
    torch.manual_seed(0)
    model, quick = Napping(), {"trace": False, "mlflow": False, "verbose": False}
    optimizer = model.configure_optimizers()
    with fitprof.Profiler(model, optimizer, enabled=enabled, **quick) as held:
        for batch in held.steps(loader(12)):
            model.loss(batch).backward()
            optimizer.step()
    return held.profile, [weight.tolist() for weight in model.parameters()]


def lost():
    """The features that are absent, after a check that both kinds of training are unharmed."""
    callback = profiler(strict=False)
    assert in_lightning(callback) == in_lightning()
    (plain, weights), profile = in_a_plain_loop(True), callback.profile
    assert weights == in_a_plain_loop(False)[1]
    assert (profile.totals.steps, plain.totals.steps, plain.totals.samples) == (16, 12, 48)
    assert profile.steps.phases_ms["backward"] > 0 and plain.steps.total_ms > 0
    assert not torch.autograd._profiler_enabled()
    has = {
        "estimate": profile.estimate and profile.estimate.route == "shapes",
        "modules": profile.modules,
        "trace": profile.traces,
        "lines": not has_note(profile, "Sampling lines failed"),
        "phases": "forward" in plain.steps.phases_ms,
        "compilations": not has_note(profile, "A step that compiles counts as clean"),
    }
    return {name for name, there in has.items() if not there}, " ".join(profile.notes + plain.notes)


@pytest.mark.parametrize("path", PATHS)
def test_each_name_exists_and_costs_only_its_features(path, replace):
    name = path.replace(":", ".").rpartition(".")[2]
    if name.startswith("_cuda_") and not torch.backends.cuda.is_built():
        assert f"def {name}(" in (Path(torch.__file__).parent / "_C/__init__.pyi").read_text()
    else:
        assert pkgutil.resolve_name(path) is not None
    replace(path)
    absent, notes = lost()
    unused = any(word in path for word in NOT_IN_THIS_FIT) and "python_dispatch" not in path
    assert absent == LOSES.get(name, set() if unused else {"estimate"})
    assert not absent - {"compilations"} or f"lacks {path.replace(':', '.')}" in notes
    model = fitprof.profile_modules(skip_first=False)(type("Timed", (nn.Linear,), {}))(2, 2)
    model(torch.ones(2)).sum().backward()
    assert ("cannot time modules" in repr(model)) == ("modules" in absent)
    batch = torch.empty(2, 1 << 24, 8, device="meta")  # so that the largest one is soon found
    try:
        (option,) = fitprof.plan(nn.Linear(8, 8), batch, gpu="L4").options
    except ValueError as error:
        assert name in str(error)
    else:
        assert option.backward_ms > 0


@pytest.mark.parametrize(
    ("path", "changed", "features"),
    [
        (autograd_api.running_node.path, lambda: None, {"estimate"}),
        (autograd_api.next_sequence_number.path, lambda: 0, {"modules"}),
        ("torch.autograd.profiler:_set_is_profiler_enabled", bool, {"trace"}),
    ],
)
def test_a_name_that_behaves_otherwise_fails_its_probe(path, changed, features, replace):
    replace(path, changed)
    absent, notes = lost()
    assert absent == features
    assert "fails a check" in notes or "a step whose cost is known comes out wrong" in notes


def test_modules_that_ignore_the_slot_for_their_call(replace, monkeypatch):
    monkeypatch.setattr(torch_api, "_CALL_SLOT", "_renamed")
    replace(None)
    absent, notes = lost()
    assert absent == {"modules", "phases"} and "a module's call goes through" in notes


@pytest.mark.filterwarnings("ignore:fitprof")
@pytest.mark.parametrize(
    "use", ["logging_step", "batches_done_in_epoch", "logged_metrics", "on_logged_batch_size"]
)
def test_a_name_that_lightning_drops_costs_one_part(use, monkeypatch):
    monkeypatch.setattr(lightning_api, use, lambda fitter, *_: fitter._renamed)
    profile = fit(strict=False, estimate=False).profile
    assert (profile.totals.steps, len(profile.traces), bool(profile.steps)) == (20, 1, True)
    assert sum("_renamed" in note for note in profile.notes) == 1


@pytest.mark.filterwarnings("ignore:fitprof")
def test_a_fit_loop_without_its_private_method(monkeypatch):
    monkeypatch.setattr(_FitLoop, "setup_data", without_loader_states(_FitLoop.setup_data))
    monkeypatch.delattr(_FitLoop, "_load_combined_loader_states")
    profile = fit(strict=False, estimate=False).profile
    assert (profile.totals.steps, len(profile.traces)) == (20, 1)
    assert has_note(profile, "lacks _FitLoop._load_combined_loader_states")


def without_loader_states(method):
    code = method.__code__
    called = ["reset" if name == "_load_combined_loader_states" else name for name in code.co_names]
    return type(method)(code.replace(co_names=tuple(called)), method.__globals__)


def test_no_import_needs_a_private_name():
    script = f"""
import pkgutil, lightning, torch, torch._dynamo, transformers.trainer
for path in {[path for path in PATHS if path.startswith("torch")]!r}:
    module, _, rest = path.partition(":")
    owner, _, name = rest.rpartition(".")
    try:
        delattr(pkgutil.resolve_name(f"{{module}}:{{owner}}"), name)
    except (AttributeError, TypeError):  # inherited, or part of one that is gone
        pass
from fitprof import *
with section("mine"):
    print([type(c).__name__ for c in lightning.Trainer(logger=False).callbacks])
"""
    assert "ProfilingCallback" in python("-c", script, env=os.environ | {"FITPROF": "1"}).stdout


def test_the_variable_does_not_break_a_trainer_when_fitprof_cannot_be_imported(monkeypatch, capsys):
    monkeypatch.setenv("FITPROF", "1")
    monkeypatch.setitem(sys.modules, "fitprof.loops.lightning.callback", None)
    assert not [c for c in lightning.Trainer(logger=False).callbacks if "Profiling" in repr(c)]
    assert "FITPROF cannot attach itself" in capsys.readouterr().err


def test_the_source_binds_no_private_name_of_torchs_at_import():
    def bound(node):
        if isinstance(node, ast.ImportFrom | ast.Import):
            module = getattr(node, "module", "")
            yield from (f"{module}.{alias.name}".lstrip(".") for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif not isinstance(node, ast.FunctionDef | ast.Lambda):
            yield from (name for child in ast.iter_child_nodes(node) for name in bound(child))

    found = (name for file in SOURCE.rglob("*.py") for name in bound(ast.parse(file.read_text())))
    private = (name for name in found if "._" in name.replace(".__", ""))
    assert [name for name in private if name.startswith(("torch", "Tensor", "nn.", "_aten"))] == []
