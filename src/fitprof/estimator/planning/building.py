"""Builds a program: a tape's step repeated, with a strategy's hooks where torch would run them."""

from fitprof.estimator.planning.layouts.part import UPDATES
from fitprof.estimator.planning.program import Program
from fitprof.estimator.planning.setting import HUGGING_FACE
from fitprof.estimator.planning.strategies import Strategy
from fitprof.estimator.tape import OPTIMIZER_STATE, PARAMETERS, Event, Phase, Tape

STEPS = 3  # the first has no optimizer state, and the cache has mostly settled by the third


def build(strategy: Strategy) -> Program:
    """Two batches stand for any accumulation. The program's batches are the last step's."""
    program, part, setting = strategy.program, strategy.part, strategy.setting
    tape, share = part.tape, strategy.update_share() * part.update_share
    program.update_share = 0 if setting.offload else share
    phases = _phases(tape)
    for phase, events in phases:
        own = (number for event, number in events if event == Event.ALLOCATE)
        for slot in own if phase in UPDATES else ():
            program.shares[slot] = program.update_share
    state = (size for size, kind in zip(tape.sizes, tape.kinds) if kind == OPTIMIZER_STATE)
    program.offloaded_bytes = int(share * sum(state)) if setting.offload else 0
    strategy.set_up()
    for slot in tape.standing:
        if tape.kinds[slot] == OPTIMIZER_STATE:
            program.shares[slot] = program.update_share
        if tape.kinds[slot] != PARAMETERS:  # the strategy has its own
            program.take(slot)
    single = setting.accumulation == 1
    for step in range(STEPS):
        program.batches = []
        for slot in part.held:
            program.take(slot)
        for first, last in [(True, True)] if single else [(True, False), (False, True)]:
            program.begin_batch()
            update = (Phase.UPDATE if step else Phase.FIRST_UPDATE) if last else None
            strategy.batch_begins(last)
            for phase, events in phases:
                if phase == update:
                    program.free(*part.held)
                    _update(phase, events, strategy)
                elif phase not in UPDATES:
                    program.cut(phase)
                    _run(phase, events, strategy, first)
        program.free(*part.held)
    return program


def _update(phase: Phase, events: list[tuple[int, int]], strategy: Strategy) -> None:
    program, setting = strategy.program, strategy.setting
    program.cut(phase)
    if setting.precision == "16-mixed":  # the loss is scaled, and the gradients are checked
        program.copy(2 * strategy.gradient_bytes())
        program.synchronise()
    _run(phase, events, strategy, first=False)
    strategy.update_ends()
    if setting.loop == HUGGING_FACE:  # Lightning waits until the next forward pass has run
        strategy.zero_grad()


def _phases(tape: Tape) -> list[tuple[Phase, list[tuple[int, int]]]]:
    phases: list[tuple[Phase, list[tuple[int, int]]]] = [(Phase.FORWARD, [])]
    for event in tape.events:
        if event[0] == Event.STEP_ENDS:
            break
        if event[0] == Event.PHASE:
            phases.append((Phase(event[1]), []))
        else:
            phases[-1][1].append(event)
    return phases


def _run(phase: Phase, events: list[tuple[int, int]], strategy: Strategy, first: bool) -> None:
    program, backward = strategy.program, phase == Phase.BACKWARD
    actions, born, calls = program.actions, program.born, program.run.calls
    allocate, free, call = int(Event.ALLOCATE), int(Event.FREE), int(Event.CALL)
    if phase == Phase.LOSS:
        strategy.forward_ends()
    elif backward:
        if first:
            strategy.zero_grad()
        strategy.backward_begins()
        calls = program.run.calls
    for event, number in events:
        if event == call:
            calls[number] += 1
        elif event == allocate:
            if number not in born:  # what outlives a step, such as a workspace, is made once
                born[number] = len(actions)
                actions.append(number)
        elif event == free:
            if born.pop(number, None) is not None:
                actions.append(~number)
        elif event == Event.COLLECTIVE:
            program.run.exchanges += 1
            program.run.exchanged_bytes += strategy.part.tape.sizes[number]
        else:
            if event == Event.GRADIENT:
                strategy.gradient_is_complete(number)
            elif event == Event.UNIT_BEGINS:
                strategy.unit_begins(number, backward)
            elif event == Event.UNIT_ENDS:
                strategy.unit_ends(number, backward)
            else:
                program.synchronise()
            calls = program.run.calls
    if backward:
        strategy.backward_ends()
