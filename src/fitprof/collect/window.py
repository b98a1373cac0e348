"""One torch profile, from its start to its exported file."""

import gzip
import os
import shutil
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from fitprof.collect import annotations
from fitprof.private import torch_api
from fitprof.settings import Settings

_recording_here = False


def _stop_in_child() -> None:
    """A worker that is forked during a window would go on recording for good."""
    global _recording_here
    if _recording_here:
        _recording_here = False
        torch_api.disable_profiler()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)


def another_profiler(ours: torch.profiler.profile | None = None) -> bool:
    """A second profiler silently cancels the first, whose export then crashes the process."""
    if ours is None and (torch_api.profiler_recording() or torch_api.profiler_on_this_thread()):
        return True
    return any(
        found is not getattr(ours, "profiler", None) for found in torch_api.profilers_in_use()
    )


def activities(settings: Settings, device: torch.device) -> list[ProfilerActivity]:
    """Those that were asked for and that this machine can record."""
    names = settings.activities or ["cpu", device.type]
    wanted = (getattr(ProfilerActivity, name.upper(), None) for name in dict.fromkeys(names))
    supported = torch.profiler.supported_activities()
    usable = [a for a in wanted if a is not None and a in supported]
    return [a for a in usable if a != ProfilerActivity.CUDA or torch.cuda.is_available()]


class Window:
    def __init__(
        self, settings: Settings, device: torch.device, reason: str, first_step: int
    ) -> None:
        self.reason, self.first_step = reason, first_step
        self.steps = 0
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it chatters on stderr
        self.profile = torch.profiler.profile(
            activities=activities(settings, device),
            record_shapes=settings.record_shapes,
            profile_memory=settings.profile_memory,
            with_stack=settings.with_stack,
            with_flops=settings.with_flops,
        )
        self._profilers = 0

    def start(self) -> None:
        """Prepares and starts at once: a profiler that is only prepared cannot be seen."""
        global _recording_here
        self.profile.prepare_trace()
        self.profile.start_trace()
        _recording_here, self._profilers = True, torch_api.profiler_count()

    def displaced(self, look_closely: bool = False) -> bool:
        if not torch_api.profiler_on_this_thread():
            return True
        suspect = look_closely or torch_api.profiler_count() != self._profilers
        return suspect and another_profiler(self.profile)

    def stop(self) -> bool:
        """Returns whether the trace is still ours to export."""
        global _recording_here
        _recording_here = False
        annotations.end_all()
        if self.displaced(look_closely=True):
            torch_api.abandon_profiler(self.profile)
            return False
        self.profile.stop_trace()
        return True

    def export(self, file: Path) -> None:
        self.profile.export_chrome_trace(str(file))
        if not file.exists():  # torch says nothing when it cannot write
            raise OSError(f"the trace could not be written to {file.parent}")

        # A trace can be exported only once, and handlers such as TensorBoard's export it too.
        def copy(path: str, **_: object) -> None:
            opener = gzip.open if str(path).endswith(".gz") else open
            with file.open("rb") as source, opener(path, "wb") as target:
                shutil.copyfileobj(source, target)

        self.profile.export_chrome_trace = copy  # type: ignore[assignment, method-assign]
