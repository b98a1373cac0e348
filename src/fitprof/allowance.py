"""A limit on how often something may be done."""


class Allowance:
    """A token bucket: `burst` times at once, and then once in `every_s`. It reads no clock."""

    def __init__(self, burst: int, every_s: float) -> None:
        self._spare_s, self._every_s = (burst - 1) * every_s, every_s
        self._full_at = -float("inf")

    def take(self, now_s: float) -> bool:
        if now_s < self._full_at - self._spare_s:
            return False
        self._full_at = max(self._full_at, now_s) + self._every_s
        return True
