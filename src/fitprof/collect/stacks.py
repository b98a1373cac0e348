"""What each thread of this process is doing."""

import threading
import traceback
from typing import NamedTuple

from fitprof.collect.lines.ownership import is_framework, is_helper
from fitprof.private import python_api, torch_api
from fitprof.record.redact import redact_source

# A thread whose innermost frame is in one of these waits for other ranks, if there are any.
_COLLECTIVES = ("torch.distributed.", "torch.nn.parallel.", "torch.autograd.")
# Saving, compiling and debugging take as long as they take.
_LONG_WORK = (
    *("torch.serialization", "torch.distributed.checkpoint", "safetensors"),
    *("torch._dynamo.convert_frame", "torch._inductor.compile_fx", "bdb", "pydevd"),
)
_MOST_FRAMES, _MOST_THREADS = 100, 100


class _Call(NamedTuple):
    """One call in a stack."""

    module: str
    summary: traceback.FrameSummary


def _frames(frames: list[python_api.Frame]) -> list[_Call]:
    """The innermost first. Source lines are read only when they are shown."""
    found = []
    for code, offset, names in frames:
        line = python_api.line_at(code, offset)
        summary = traceback.FrameSummary(code.co_filename, line, code.co_name, lookup_line=False)
        found.append(_Call(str(names.get("__name__")), summary))
    return found


class Stacks:
    """The stacks of all other threads, at one moment."""

    def __init__(self, training_thread: int) -> None:
        _, frames = python_api.stacks_after()
        self._stacks = {ident: _frames(frame) for ident, frame in frames.items()}
        self._names = {thread.ident: thread.name for thread in threading.enumerate()}
        self._training_thread, self._training = (
            training_thread,
            self._stacks.get(training_thread, []),
        )
        if self._inside("torch.autograd."):  # a device's backward pass has a thread of its own
            for ident, stack in self._stacks.items():
                if self._names.get(ident, "Dummy-").startswith("Dummy-"):
                    self._training = stack + self._training

    def _inside(self, *modules: str) -> bool:
        return any(frame.module.startswith(modules) for frame in self._training[:1])

    def position(self) -> list[tuple[str, int | None]]:
        return [(frame.summary.filename, frame.summary.lineno) for frame in self._training]

    def in_collective(self) -> bool:
        return self._inside(*_COLLECTIVES)

    def in_long_work(self) -> bool:
        return any(frame.module.startswith(_LONG_WORK) for frame in self._training)

    def waits_for_workers(self) -> bool:
        return any(frame.summary.name == torch_api.WAIT_FOR_WORKERS for frame in self._training)

    def users_line(self) -> str | None:
        """The training's innermost line outside the libraries that run it."""
        for module, line in self._training:
            library = is_helper(module) or module.startswith("transformers.")
            if not (library or is_framework(module, line.filename)):
                source = f" (`{redact_source(line.line)[:120]}`)" if line.line else ""
                return f"{line.filename}:{line.lineno} in {line.name}{source}"
        return None

    def text(self, does: str = "trains") -> str:
        """As a traceback has it, with the training thread first."""
        blocks = []
        for ident in sorted(self._stacks, key=self._training_thread.__ne__)[:_MOST_THREADS]:
            role = f", which {does}" if ident == self._training_thread else ""
            lines = [frame.summary for frame in reversed(self._stacks[ident][:_MOST_FRAMES])]
            calls = "".join(map(redact_source, traceback.StackSummary.from_list(lines).format()))
            blocks.append(f"Thread {self._names.get(ident, 'of a library')}{role}:\n{calls}")
        return "\n".join(blocks)
