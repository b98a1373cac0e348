"""Finds the least intrusive change that makes a step fit in memory."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from fitprof.estimator.devices.gpu import Gpu
from fitprof.estimator.devices.gpu_table import Datasheet
from fitprof.estimator.errors import Obstacle
from fitprof.estimator.planning.planner import Planner
from fitprof.estimator.planning.setting import Setting, usual_sharding
from fitprof.estimator.planning.timing import NoRate
from fitprof.estimator.routes import MODELS_ERRORS

_MOST_DEVICES = 512


class Fix(NamedTuple):
    """Another way to run the step. With a smaller `batch`, accumulation makes up for it."""

    setting: Setting
    batch: int | None = None


class Remedies:
    """Tries changes to a setting on a device with `limit` bytes. `gpu` is None on the CPU."""

    def __init__(
        self,
        planner: Planner,
        setting: Setting,
        gpu: Gpu | None,
        sheet: Datasheet | None,
        limit: int,
    ) -> None:
        self._planner, self._now, self._gpu = planner, setting, gpu
        self._sheet, self._limit = sheet, limit

    def largest_batch(self) -> int:
        rank = self._planner.rank(self._now, self._gpu)
        return rank.largest_batch(self._gpu, self._limit, rank.fits(self._gpu, self._limit))

    def cheapest(self, option: Callable[[str, object], str] | None = None) -> str | None:
        """In a loop's words, or else Lightning's. Of equally intrusive ones, it is the fastest."""
        for group in self._groups():
            fitting = [change for each in group if (change := self._fitted(*each))]
            if fitting:
                return self._words(min(fitting, key=self._ms_per_sample), option)
        return None

    def _groups(self) -> Iterator[list[tuple[Setting, bool]]]:
        """Settings, each with whether its batch may shrink. Precision and devices change last."""
        now = self._now
        sharded = [self._sharded(now, now.devices)] if now.devices > 1 and self._gpu else []
        checkpointed = [each._replace(checkpointing=True) for each in (now, *sharded)]
        yield [(now, True), *((each, False) for each in (checkpointed[0], *sharded))]
        yield [(each, True) for each in (*sharded, *checkpointed)]
        if self._gpu is None:
            return
        if now.precision == "32-true" and not now.sharding:
            half = "bf16-mixed" if self._gpu.capability[0] >= 8 else "16-mixed"
            yield [(each._replace(precision=half), True) for each in (now, checkpointed[0])]
        devices = now.devices
        while (devices := 2 * devices) <= _MOST_DEVICES:
            more = self._sharded(now, devices)
            yield [(more, True), (more._replace(checkpointing=True), True)]

    def _sharded(self, setting: Setting, devices: int) -> Setting:
        flat = setting.sharding is None or setting.sharding.flat
        sharding = usual_sharding("fsdp" if flat else "fsdp2", setting.precision, setting.loop)
        if setting.sharding:
            sharding = setting.sharding._replace(reshards=True, as_wrapped=False)
        return setting._replace(devices=devices, replicated=False, sharding=sharding)

    def _fitted(self, setting: Setting, shrinks: bool) -> Fix | None:
        gpu, limit = self._gpu, self._limit
        with suppress(Obstacle, *MODELS_ERRORS):  # the step may refuse a size, or a precision
            rank = self._planner.rank(setting, gpu)
            if rank.fits(gpu, limit):
                return Fix(setting) if setting != self._now else None
            if shrinks and (given := rank.recordings.given):
                summing = setting._replace(accumulation=max(2, setting.accumulation))
                if most := self._planner.rank(summing, gpu).largest_batch(gpu, limit, False):
                    batch = max(size for size in range(1, most + 1) if given % size == 0)
                    batch = batch if 2 * batch >= most else -(-given // -(-given // most))
                    batches = setting.accumulation * -(-given // batch)
                    return Fix(setting._replace(accumulation=batches), batch)
        return None

    def _ms_per_sample(self, change: Fix) -> float:
        """Where no time can be predicted, all are equal, and the first is taken."""
        rank = self._planner.rank(change.setting, self._gpu)
        with suppress(NoRate, *MODELS_ERRORS):
            if self._sheet:
                step_ms = sum(rank.predict(self._sheet, change.batch).times)
                return step_ms / (change.batch or rank.recordings.given or 1)
        return float("inf")

    def _words(self, change: Fix, option: Callable[[str, object], str] | None) -> str:
        new, now, parts = change.setting, self._now, []
        if new.sharding != now.sharding or new.devices != now.devices:
            kind = "FSDP" if new.sharding and new.sharding.flat else "FSDP2"
            parts.append(f"{kind} on {new.devices} devices")
        if new.checkpointing:
            parts.append("activation checkpointing")
        if parts and (blocks := self._planner.blocks()):
            parts = [f"{' and '.join(parts)}, block by block ({blocks})"]
        if new.precision != now.precision:
            half = "bf16" if "bf16" in new.precision else "fp16"
            parts.append(option(half, None) if option else f'precision="{new.precision}"')
        if change.batch:
            batches = f"accumulate_grad_batches={new.accumulation}"
            batches = option("accumulate over", new.accumulation) if option else batches
            parts.append(f"a batch of {change.batch} with {batches}")
        return ", and ".join(parts)
