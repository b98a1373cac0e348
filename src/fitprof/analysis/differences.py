"""The settings in which runs differ, and the names that tell the runs apart."""

import re
from collections import Counter
from functools import cache
from pathlib import PurePath

from fitprof.analysis.params import params
from fitprof.record.parts import TRACE_STAGE, Record
from fitprof.settings import Settings

DEFAULT = "default"
_INCIDENTAL = {"profiler.output_dir", "profiler.tracking_uri", "profiler.experiment"}
_INCIDENTAL |= {"profile.overrides", "mlflow.run_name", "mlflow.experiment", "mlflow.tracking_uri"}
_SEED = re.compile(r"(^|[._])(seed|random_state|seed_everything)$")
_MODEL_AND_TIME = re.compile(r"\S+ \d{4}-\d{6}")  # the name of a run that nobody has named
_TRACE_SUFFIX = re.compile(r"(?<=.)(\.pt)?(\.trace)?\.json(\.gz)?$")
_LONGEST_LABEL = 60
_DERIVED = ("profile.", "hparams.")

Side = list[Record]
Differences = dict[str, list[str | None]]  # each setting's value on each side


@cache
def _defaults() -> dict[str, str]:
    return {f"profiler.{name}": value for name, value in Settings().as_text().items()}


def _last(key: str) -> str:
    return key.rpartition(".")[2]


def _overrides(record: Record) -> dict[str, str]:
    written = (override.lstrip("+").partition("=") for override in record.setup.overrides)
    return {key: value for key, _, value in written}


def _settings(record: Record, overridden: set[str]) -> dict[str, str]:
    """With the run's own value for each key that any of the runs overrides."""
    own = {f"hparams.{name}": value for name, value in record.setup.hyperparameters.items()}
    known, written = _defaults() | params(record) | own, _overrides(record)
    # The first release stored no config, but the Trainer and the model show some of its values.
    shown = {_last(key): value for key, value in known.items() if key.startswith(_DERIVED)}
    config = record.setup.config
    values = {
        key: config.get(key) or written.get(key) or shown.get(_last(key), DEFAULT)
        for key in overridden
    }
    return {key: value for key, value in (values | known).items() if key not in _INCIDENTAL}


def _canonical(value: str | None) -> object:
    try:
        return repr(float(value or ""))
    except ValueError:
        return value and value.lower() if value in ("true", "True", "false", "False") else value


def differing_settings(sides: list[Side]) -> Differences:
    overridden = {key for side in sides for record in side for key in _overrides(record)}
    flat = [[_settings(record, overridden) for record in side] for side in sides]
    differing = {}
    for name in sorted({name for side in flat for run in side for name in run}):
        values = [
            " | ".join(sorted({run[name] for run in side if name in run})) or None for side in flat
        ]
        # What one side's release did not record is no change.
        counted = [value for value in values if value or not name.startswith("profile.")]
        if len(set(map(_canonical, counted))) > 1:
            differing[name] = values
    return differing


def without_duplicates(differing: Differences) -> Differences:
    """Leaves out the Trainer's and the model's settings that only repeat an override."""
    kept: Differences = {}
    for name in sorted(differing, key=lambda name: name.startswith(_DERIVED)):
        values = [str(_canonical(value)).lower() for value in differing[name]]
        duplicates = (
            [str(_canonical(value)).lower() for value in kept[other]] == values
            for other in kept
            if _last(other) == _last(name)
        )
        if not any(duplicates):
            kept[name] = differing[name]
    return kept


def is_seed(name: str) -> bool:
    return bool(_SEED.search(name))


def grouped_by_seed(sides: list[Side]) -> list[Side]:
    """Joins the runs that differ in their seed alone, unless that would leave one group."""
    differing = differing_settings(sides)
    groups: list[tuple[object, list[object], Side]] = []
    for index, side in enumerate(sides):
        seed, rest = (
            [_canonical(each[index]) for name, each in differing.items() if is_seed(name) == wanted]
            for wanted in (True, False)
        )
        joins = len(side) == 1 and side[0].status == "finished" and side[0].steps is not None
        key = rest if joins else index
        group = next((each for each in groups if each[0] == key and seed not in each[1]), None)
        if group is None:
            groups.append(group := (key, [], []))
        group[1].append(seed)
        group[2].extend(side)
    return [runs for *_, runs in groups] if len(groups) > 1 else sides


def in_short(differing: Differences, index: int) -> str:
    """One side's settings, as `num_workers=2 lr=0.1`."""
    chosen = {n: each[index] for n, each in without_duplicates(differing).items() if not is_seed(n)}
    return " ".join(f"{_last(name)}={value}" for name, value in chosen.items() if value)


def names(sides: list[Side]) -> list[str]:
    """Each side's name: its run's, or the words that its runs' names share. No two are alike."""
    differing, found = differing_settings(sides), []
    common = set.intersection(*(set(record.name.split()) for side in sides for record in side))
    common = {word for word in common if "=" in word}  # a setting that all runs share
    for index, side in enumerate(sides):
        words = [[word for word in record.name.split() if word not in common] for record in side]
        shared = " ".join(word for word in words[0] if all(word in each for each in words))
        settings = in_short(differing, index)
        if side[0].stage == TRACE_STAGE:  # its name is its path
            files = [_TRACE_SUFFIX.sub("", PurePath(each[0].name).name) for each in sides]
            shared = files[index] if len(set(files)) == len(files) else side[0].name
        unnamed = _MODEL_AND_TIME.fullmatch(side[0].name) and 0 < len(settings) <= _LONGEST_LABEL
        found.append(settings if unnamed else shared or settings or side[0].name or "run")
    alike = Counter(found)
    for index, name in enumerate(found):
        if alike[name] > 1:
            found[index] = f"{name} {in_short(differing, index)[:_LONGEST_LABEL]}".strip()
    alike = Counter(found)
    return [f"{name} ({n})" if alike[name] > 1 else name for n, name in enumerate(found, 1)]
