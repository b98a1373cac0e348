"""The slots that time is given to. Any further slot is a named hook, and a part of `other`."""

from dataclasses import dataclass

LOADER, TRANSFER, FORWARD, BACKWARD = "loader", "transfer", "forward", "backward"
OPTIMIZER, OTHER = "optimizer", "other"
GRADIENT_WAIT = "gradient wait"  # the end of backward, where a rank waits for the others
# These belong to no step.
APART_MARK = "("
STARTUP, VALIDATION, CHECKPOINT = "(startup)", "(validation)", "(checkpoint)"
PROFILER, IDLE, SETUP, EPOCH_HOOK = "(profiler)", "(idle)", "(setup)", "(epoch hook)"
# A named part of one of them is its slot and then the name, as in "(validation)its loader".
REBUILDING = f"{STARTUP}rebuilding"
IN_STEP = f"{VALIDATION}in a step"  # a stretch for collectors, and no slot
APART = frozenset((STARTUP, VALIDATION, CHECKPOINT, PROFILER, IDLE, SETUP))


@dataclass(slots=True)
class Sighting:
    """The slot that a loop was in at one moment. The timer corrects it if it learns better."""

    slot: str = ""
    at_ns: int = 0


def hook_name(slot: str) -> str:
    """Of a hook between the steps, such as "(epoch hook)Plotter.on_train_epoch_end". Else empty."""
    return stretch_and_name(slot)[1] if slot.startswith((EPOCH_HOOK, SETUP)) else ""


def stretch_and_name(slot: str) -> tuple[str, str]:
    """For a slot outside the steps."""
    stretch, bracket, name = slot.partition(")")
    return stretch + bracket, name
