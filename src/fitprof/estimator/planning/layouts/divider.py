"""Gives the stages of a tape in any layout, and keeps the work that layouts share."""

from fitprof.estimator.planning.layouts import tensor_parallel
from fitprof.estimator.planning.layouts.part import Part
from fitprof.estimator.planning.layouts.pipeline import Chain, Stage
from fitprof.estimator.planning.layouts.splits import Splits
from fitprof.estimator.planning.setting import Setting
from fitprof.estimator.tape import Tape


class Divider:
    """For the tapes of one job, which outlive it. Its methods raise `CannotDivide`."""

    def __init__(self) -> None:
        self._splits: dict[int, Splits] = {}
        self._parts: dict[tuple[int, int], Part] = {}
        self._chains: dict[int, Chain] = {}

    def splits(self, tape: Tape) -> Splits:
        if id(tape) not in self._splits:
            self._splits[id(tape)] = Splits(tape)
        return self._splits[id(tape)]

    def blocks_of_stages(self, tape: Tape, setting: Setting) -> list[int]:
        if setting.pipeline_parallel == 1:
            return []
        return self._chain(tape, setting).split(setting.pipeline_parallel)

    def stages(self, tape: Tape, setting: Setting, blocks: list[int]) -> list[Stage]:
        """`blocks` is from `blocks_of_stages`."""
        if not blocks:
            return [Stage(self._part(tape, setting.tensor_parallel))]
        return self._chain(tape, setting).stages(blocks, setting.accumulation)

    def _part(self, tape: Tape, ranks: int) -> Part:
        if (key := (id(tape), ranks)) not in self._parts:
            self._parts[key] = (
                tensor_parallel.divide(tape, self.splits(tape), ranks)
                if ranks > 1
                else Part.whole(tape)
            )
        return self._parts[key]

    def _chain(self, tape: Tape, setting: Setting) -> Chain:
        part = self._part(tape, setting.tensor_parallel)
        if id(part) not in self._chains:
            self._chains[id(part)] = Chain(part)
        return self._chains[id(part)]
