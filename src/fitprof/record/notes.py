"""Notes: sentences that say what a profile lacks and why, each with the kind of its subject."""

import re
from typing import Literal, NamedTuple

NoteKind = Literal[
    "run",
    "steps",
    "estimate",
    "throughput",
    "memory",
    "modules",
    "lines",
    "sections",
    "traces",
    "benchmark",
]
NOT_ENDED = "The run had not ended when this was saved."
# The first release stored no kinds. Its wording is fixed, so it can tell them.
_FIRST_WORDING: dict[NoteKind, str] = {
    "steps": "clean step",
    "estimate": "estimate",
    "memory": "measured peak",
    "modules": "module tim",
    "sections": "transform",
    "traces": "no trace",
}


class RoutineNote(str):
    """The text of a note that every such run has, and that leaves the user nothing to do.

    It is stored as any other, but a run does not print it.
    """


class Note(NamedTuple):
    """One note. A renderer picks it by its kind, and never by its text."""

    kind: NoteKind
    text: str


def kind_in_first_release(text: str) -> NoteKind:
    return next((k for k, words in _FIRST_WORDING.items() if re.search(words, text, re.I)), "run")
