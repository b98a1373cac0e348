"""Where each rank stands, and what that says of who waits for whom."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from fitprof.analysis.units import seconds
from fitprof.collect.steps import slots

_MOST_NAMED = 3
_ORDER = [
    *("steps", "validation", "checkpoint", "work", "loader's start", "loader", "transfer"),
    *("batch_start", "forward", "zero_grad", "before_backward", "backward", "_step", "optimizer"),
]
_PHASES = {
    slots.GRADIENT_WAIT: "backward",
    slots.OTHER: "the loop's own code",
    slots.STARTUP: "the loader's start",
    slots.VALIDATION: "validation",
    slots.CHECKPOINT: "a checkpoint",
    slots.PROFILER: "fitprof's own work",
    **dict.fromkeys((slots.IDLE, slots.SETUP, slots.EPOCH_HOOK), "code between the steps"),
}


def phase_in_words(slot: str) -> str:
    return _PHASES.get(slots.stretch_and_name(slot)[0], slot)


class Place(Struct, kw_only=True):
    """Where one rank has stood for a while."""

    rank: int
    quiet_s: float
    beat_s: float = 0.0  # it changes with every post
    step: int
    phase: str
    working: bool = False  # it may well be busy, as with a checkpoint, so the others must wait
    overdue: bool = False
    in_collective: bool = False
    waits_for_workers: bool = False
    line: str | None = None
    stacks: str = ""

    def words(self) -> str:
        phase = f"in {self.phase}" if not self.waits_for_workers else "in the loader"
        waits = ", waiting for a batch from a worker" * self.waits_for_workers
        return f"{phase} at step {self.step:,}{waits}" + (f", at {self.line}" if self.line else "")

    def progress(self) -> tuple[int, int]:
        """By the order of a step's parts. A hook's phase is its name."""
        places = (place for place, part in enumerate(_ORDER) if self.phase.endswith(part))
        return self.step, next(places, len(_ORDER))


def ranks_in_words(ranks: Iterable[int], one: str = "", several: str = "") -> str:
    listed = sorted(ranks)
    if len(listed) == 1:
        return f"Rank {listed[0]} {one}".strip()
    more = f" and {len(listed) - 8:,} more" if len(listed) > 8 else ""
    return f"Ranks {', '.join(map(str, listed[:8]))}{more} {several}".strip()


def message(places: list[Place], world_size: int, store_answers: bool = True) -> str:
    quiet = seconds(max(place.quiet_s for place in places))
    if world_size == 1:
        return f"The run has made no progress for {quiet}. It is {places[0].words()}."
    if not store_answers:
        own = f"{ranks_in_words([places[0].rank], 'is')} {places[0].words()}"
        return (
            f"The job has made no progress for {quiet}. The host of the ranks' store, which is "
            f"mostly rank 0, does not answer. {own}."
        )
    by_words = defaultdict(list)
    for place in places:
        by_words[place.words()].append(place)
    # A rank that is in no collective holds the others up. A host runs ahead of its device, so of
    # several such ranks it is the one that is behind.
    groups = sorted(by_words.values(), key=lambda g: (g[0].in_collective, g[0].progress(), len(g)))
    sentences = [f"The job has made no progress for {quiet}."]
    if silent := set(range(world_size)) - {place.rank for place in places}:
        sentences.append(
            f"{ranks_in_words(silent, 'does', 'do')} not answer: ended, frozen or cut off."
        )
    elif len(groups) == 1:
        return f"{sentences[0]} Every rank is {places[0].words()}."
    else:
        skipped = groups[0][0].in_collective  # as all are, so the one that is ahead skipped one
        first = groups.pop(-skipped)
        ranks = ranks_in_words((place.rank for place in first), "is", "are")
        why = ", and probably skipped the collective that the others wait in" * skipped
        sentences.append(f"{ranks} {first[0].words()}{why}.")
    for group in groups[:_MOST_NAMED]:
        verbs = ("waits", "wait") if group[0].in_collective else ("is", "are")
        sentences.append(
            f"{ranks_in_words((place.rank for place in group), *verbs)} {group[0].words()}."
        )
    return " ".join(sentences)


def listing(places: list[Place]) -> str:
    """Every thread's stack, by rank. Ranks whose stacks are the same share an entry."""
    alike = defaultdict(list)
    for place in places:
        alike[place.words(), place.stacks].append(place.rank)
    return "\n".join(
        f"== {', '.join(f'Rank {rank}' for rank in ranks)}: {words}\n\n{stacks}"
        for (words, stacks), ranks in alike.items()
    )
