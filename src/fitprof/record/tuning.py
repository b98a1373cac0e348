"""What `fitprof tune` found, as it prints it and as `tune.json` stores it."""

from typing import Literal

from msgspec import Struct

Value = bool | int | str
Changes = dict[str, Value]
Purpose = Literal["profile", "search", "losses", "data", "part", "overrides", "confirm"]
Ending = Literal[
    "measured",
    "crashed",
    "out of memory",
    "hung",
    "too slow",
    "cut short",
    "changes files",
    "stopped",
    "ended",
]


class TrialRow(Struct, kw_only=True):
    """One run of the user's command, or one more turn of a process that is running."""

    number: int
    purpose: Purpose
    changes: Changes
    status: Ending
    in_turn: bool = False
    reason: str | None = None  # why it has no figures
    started_at: float
    wall_s: float
    training_s: float | None = None  # projected to the whole fit
    step_ms: float | None = None
    samples_per_s: float | None = None
    speedup: float | None = None  # over the baseline's trials of the same kind; not confirmed


class Winner(Struct, kw_only=True):
    """One change that won."""

    name: str
    before: Value | None
    after: Value
    edit: str | None  # None if the script makes the change itself, given the overrides
    override: str | None = None  # Hydra's, or a variable of the environment
    speedup: float | None = None  # of all the changes over all but this one
    share: float | None = None  # of the whole gain


class Loser(Struct, kw_only=True):
    """Something that was tried and not kept."""

    changes: Changes
    on_top_of: Changes
    speedup: float | None
    reason: str
    decided: bool = True  # False if it may still help: its trials scatter, or crashed


class Tuning(Struct, kw_only=True):
    """The whole result. Only a confirmed winner has `changes`."""

    command: str
    status: Literal["faster", "no gain", "unconfirmed"] = "unconfirmed"
    reason: str | None = None  # why it is unconfirmed
    needed_budget_s: float | None = None  # that would probably decide it
    interrupted: bool = False
    overlay: bool = False  # whether every trial ran on one
    changed_files: list[str] = []  # without an overlay; the tuning stopped at these
    speedup: float | None = None
    interval: tuple[float, float] | None = None
    pairs: int = 0
    changes: Changes = {}
    lead: Changes = {}  # the best of the search, confirmed or not
    winners: list[Winner] = []
    tuned_command: str | None = None
    losers: list[Loser] = []
    untried: list[Changes] = []
    compile_break_even_steps: int | None = None
    length: str | None = None  # of the fit that the trials are projected to
    baseline_s: float | None = None
    tuned_s: float | None = None
    findings: list[str] = []
    budget_s: float
    started_at: float
    wall_s: float = 0.0
    trials: list[TrialRow] = []
    warnings: list[str] = []
    notes: list[str] = []
    folder: str | None = None
    run_id: str | None = None


def spelled(changes: Changes) -> str:
    return ", ".join(f"{name}={value}" for name, value in changes.items()) or "baseline"
