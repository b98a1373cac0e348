"""How much memory a device has left, and whether an exception says that it ran out."""

import torch

from fitprof import host


def free_bytes(device: torch.device, held: int) -> int | None:
    """What tensors can take in all. `held` is what the step's tensors take already."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    if device.type != "cpu":
        return None
    return host.free_memory_bytes() + held


def is_out_of_memory(error: BaseException | None) -> bool:
    words = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    )
