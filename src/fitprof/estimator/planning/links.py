"""The time of a job's communication.

Ranks are placed as Megatron-LM and torchtitan place them: the tensor-parallel ones are neighbours,
then come the data-parallel ones, and a pipeline's stages lie furthest apart.
"""

from typing import Any, NamedTuple

from fitprof.estimator.devices.gpu_table import Datasheet
from fitprof.estimator.planning.constants import Constants
from fitprof.estimator.planning.program import Collective, Group
from fitprof.estimator.planning.setting import Setting


class Links(NamedTuple):
    """The links of one kind of GPU, as one setting uses them."""

    gpu: Datasheet
    setting: Setting

    def collective_s(self, collective: Collective, constants: Constants) -> float:
        ranks, stride = self.setting.devices, self.setting.tensor_parallel
        if collective.group is not Group.ALL:
            shared = (self.setting.sharding and self.setting.sharding.ranks) or ranks
            across = collective.group is Group.ACROSS
            ranks, stride = (ranks // shared, stride * shared) if across else (shared, stride)
        return float(
            collective.rounds * self._ring_s(1, collective.bytes, ranks, stride, constants)
        )

    def exchange_s(self, count: Any, size: Any, constants: Constants) -> Any:
        """Of so many collectives among tensor-parallel ranks, with that many bytes in all."""
        return self._ring_s(count, size, self.setting.tensor_parallel, 1, constants)

    def send_s(self, size: int, constants: Constants) -> float:
        """From one stage to another."""
        setting = self.setting
        job = setting.devices * setting.tensor_parallel * setting.pipeline_parallel
        rate = self._rate(1 if job > self.gpu.gpus_per_node else 0, constants)
        return size and size / rate + constants.hop_us / 1e6

    def _ring_s(self, count: Any, size: Any, ranks: int, stride: int, constants: Constants) -> Any:
        """A ring's slowest link sets its pace. Each of its GPUs on a node brings a network card."""
        on_node = max(1, self.gpu.gpus_per_node // stride)
        rate = self._rate(on_node if ranks > on_node else 0, constants)
        return (ranks - 1) * (size / ranks / rate + count * constants.hop_us / 1e6)

    def _rate(self, cards: int, constants: Constants) -> float:
        """In bytes a second, through so many network cards, or within a node."""
        rate = self.gpu.link_gb_per_s * constants.link
        if cards:
            rate = min(rate, self.gpu.network_gb_per_s * cards * constants.network)
        return 1e9 * rate
