"""`StoreError`: any failure of MLflow's client, with a short cause."""

from collections.abc import Iterator
from contextlib import contextmanager

from fitprof.record.redact import describe

_TRANSIENT_CODES = (
    *("INTERNAL_ERROR", "TEMPORARILY_UNAVAILABLE", "DEADLINE_EXCEEDED"),
    *("REQUEST_LIMIT_EXCEEDED", "RESOURCE_EXHAUSTED"),
)


class StoreError(Exception):
    """A call that failed. If it is `transient`, the same call may work later."""

    def __init__(self, message: str, *, transient: bool = False, code: str = "") -> None:
        super().__init__(message)
        self.transient, self.code = transient, code


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001  # each backend has exceptions of its own
        raise _store_error(error) from None


def _store_error(error: Exception) -> StoreError:
    # MLflow wraps the errors of `requests`, which have a `response`, and those wrap the socket's.
    causes = [cause for cause in _chain(error) if isinstance(cause, OSError)]
    if causes and hasattr(causes[0], "response"):
        if (status := getattr(causes[0].response, "status_code", None)) is not None:
            transient = status >= 500 or status in (408, 429)
            return StoreError(f"it answered {status}", transient=transient)
        if any(isinstance(cause, TimeoutError) for cause in causes):
            return StoreError("it does not answer", transient=True)
        if len(causes) > 1:
            return StoreError("it cannot be reached", transient=True)
        if reason := getattr(causes[0].__context__, "reason", None):  # a status that is retried
            return StoreError(f"it answered with an error ({reason})", transient=True)
    code = getattr(error, "error_code", "")
    transient = code in _TRANSIENT_CODES or "locked" in str(error)
    return StoreError(describe(error), transient=transient, code=code)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None and not isinstance(error, StoreError):
        yield error
        error = error.__context__
