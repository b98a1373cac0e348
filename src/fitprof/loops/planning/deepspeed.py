"""A DeepSpeed config, as the arguments of a plan."""

from collections.abc import Mapping
from typing import Any


def zero_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    zero = config.get("zero_optimization") or {}
    stage = int(zero.get("stage", 0))
    offloads = [
        level
        for level, key in (("optimizer", "offload_optimizer"), ("all", "offload_param"))
        if (zero.get(key) or {}).get("device", "none") != "none"
    ]
    return {
        "strategy": f"deepspeed_stage_{stage}",
        "offload": offloads[-1] if offloads else None,
    }
