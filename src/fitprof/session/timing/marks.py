"""Marks: the run's sums at one moment. The difference of two gives the steps between them."""

from typing import NamedTuple

from fitprof.collect.machine.means import Integrals, machine_use
from fitprof.collect.steps.slots import BACKWARD, GRADIENT_WAIT, OTHER
from fitprof.record.parts import PHASES
from fitprof.record.stretches import Stretch


class Mark(NamedTuple):
    """The sums over the clean steps before `step`."""

    step: int = 0
    global_step: int = 0
    clean: int = 0
    total_ns: float = 0.0
    slots_ns: dict[str, float] = {}
    samples: int = 0
    elements: float = 0.0
    host_loader_ns: float = 0.0
    machine: Integrals | None = None


def mean_ms(first: Mark, last: Mark) -> float:
    return (last.total_ns - first.total_ns) / (last.clean - first.clean) / 1e6


def between(first: Mark, last: Mark, on_device: bool) -> Stretch:
    count = last.clean - first.clean
    spent = {s: (ns - first.slots_ns.get(s, 0.0)) / count / 1e6 for s, ns in last.slots_ns.items()}
    wait_ms = spent.pop(GRADIENT_WAIT, None)
    hooks = {slot: ms for slot, ms in spent.items() if slot not in PHASES}
    spent[OTHER] = spent.get(OTHER, 0.0) + sum(hooks.values())
    if wait_ms is not None:
        spent[BACKWARD] = spent.get(BACKWARD, 0.0) + wait_ms
    host_loader_ms = (last.host_loader_ns - first.host_loader_ns) / count / 1e6
    return Stretch(
        step=first.step,
        steps=last.step - first.step,
        global_step=first.global_step,
        clean=count,
        total_ms=mean_ms(first, last),
        phases_ms={phase: spent[phase] for phase in PHASES if phase in spent},
        hooks_ms=hooks,
        gradient_wait_ms=wait_ms,
        host_loader_ms=host_loader_ms if on_device else None,
        samples=(last.samples - first.samples) / count or None,
        elements=(last.elements - first.elements) / count or None,
        machine=machine_use(first.machine, last.machine),
    )
