"""`fitprof plan`."""

import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec

from fitprof.cli.output import print_json, say, stopping
from fitprof.record.plan import PlanTable
from fitprof.record.storage import InputError, write_atomically
from fitprof.render import pages, terminal
from fitprof.tune import protocol
from fitprof.tune.files.protection import Protection
from fitprof.tune.protocol import TrialConfig
from fitprof.tune.runner import Overrides, Runner, TrialResult

_OF_A_MODEL = ("sequence", "batch", "lora", "optimizer")
_SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NO_GPU = Overrides(variables=(("CUDA_VISIBLE_DEVICES", ""),))  # another job may be on it
_WITH_WEIGHTS = "The script was run with its weights, since it failed without them ({})."
_INTERRUPTED = 130


def _amount(text: str) -> float | str:
    found = re.fullmatch(r"([\d_]*\.?\d+(?:e\+?\d+)?)([kmbgt]?)", text.strip().lower())
    return float(found[1]) * _SUFFIXES[found[2]] if found else text


def _count(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _flag(text: str) -> bool | str:
    return _WORDS.get(text.lower(), text)


def _word(text: str) -> str | None:
    return None if text.lower() == "none" else text


_LISTS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("gpu", "precision", "block"), str),
    **dict.fromkeys(("strategy", "quantize", "offload"), _word),
    **dict.fromkeys(("devices", "accumulation", "tensor_parallel", "pipeline_parallel"), _count),
    **dict.fromkeys(("checkpointing", "master_weights"), _flag),
}


def _arguments(options: dict[str, Any]) -> dict[str, Any]:
    """Those of `fitprof.plan`, which says what is wrong with them."""
    given = {name: value for name, value in options.items() if value not in (None, ())}
    for name in given.keys() & {*_LISTS, "price_per_hour"}:
        given[name] = [part.strip() for text in given[name] for part in text.split(",")]
    given |= {name: [*map(read, given[name])] for name, read in _LISTS.items() if name in given}
    given |= {name: _amount(given[name]) for name in given.keys() & {"samples", "tokens"}}
    if prices := given.get("price_per_hour"):
        named = {name: _amount(price) for name, _, price in (p.rpartition("=") for p in prices)}
        if "" in named and len(prices) > 1:
            raise InputError("--price-per-hour takes one price, or pairs such as H100=2.5,A100=1.5")
        given["price_per_hour"] = named.get("", named)
    return {"gpu": "H100-SXM-80GB"} | given


def run(
    model: str | None, command: Sequence[str], as_json: bool, html: str | None, **options: Any
) -> int:
    if bool(model) == bool(command):
        raise InputError("give a Hugging Face model, or `--` and a command such as python train.py")
    arguments = _arguments(options)
    if command and (unused := [f"--{name}" for name in _OF_A_MODEL if name in arguments]):
        raise InputError(f"a script sets {' and '.join(unused)} itself; change it there")
    try:
        if model:
            planning = import_module("fitprof.loops.planning.config")  # it needs torch
            plan = planning.plan_config(str(Path(model).expanduser()), **arguments)
        else:
            plan = _of_script(command, arguments)
    except ValueError as error:
        raise InputError(str(error)) from None
    if isinstance(plan, int):
        return plan
    if html and html != "-":
        write_atomically(Path(html).expanduser(), pages.plan(plan).encode(errors="replace"))
    if as_json:
        print_json(msgspec.structs.asdict(plan) | {"recommended": plan.recommended})
    else:
        terminal.emit(pages.plan(plan) if html == "-" else terminal.plan(plan))
    return 0


def _of_script(command: Sequence[str], arguments: dict[str, Any]) -> PlanTable | int:
    """Without a plan, it has said why, and gives the exit code."""
    checks = import_module("fitprof.estimator.planning.request")
    with suppress(checks.NoSuchJob):  # the script's own settings may make one
        checks.Request(**{name: value for name, value in arguments.items() if name != "block"})
    say("fitprof plan: running the script on the CPU, as far as its first batch.")
    failed: list[TrialResult] = []
    with tempfile.TemporaryDirectory(prefix="fitprof-plan-") as folder, stopping() as stop:
        trials = Path(folder, "trials")
        with (
            closing(Protection(command, trials, say)) as files,
            closing(Runner(command, trials, files, stop)) as runner,
        ):
            for keeps_weights in (False, True):
                config = TrialConfig(plan=arguments, keeps_weights=keeps_weights)
                attempt = runner(int(keeps_weights), config, _NO_GPU, float("inf"), float("inf"))
                plan = protocol.receive(attempt.folder / protocol.PLAN, PlanTable)
                if plan and attempt.status == "ended":
                    plan.notes += [_WITH_WEIGHTS.format(each.reason) for each in failed]
                    plan.notes += [files.note()] * (files.marker is None)
                    return plan
                failed.append(attempt)
                if attempt.status != "crashed":
                    break
                if not keeps_weights:
                    say("fitprof plan: it failed without weights, and is tried with them.")
    first, last = (str(failed[n].reason).removeprefix("there is no plan: ") for n in (0, -1))
    why = first if first == last else f"without weights: {first}; with them: {last}"
    say(f"fitprof: there is no plan: {why}")
    if crashed := [each for each in failed if each.status == "crashed" and each.last_lines]:
        for line in ("The script's last lines were:", *crashed[0].last_lines):
            say(f"  {line}")
    return _INTERRUPTED if stop.is_set() else 2
