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
    from requests import exceptions as http
    from urllib3.exceptions import ReadTimeoutError

    cause = error.__context__  # MLflow wraps what `requests` raises in a long message
    if isinstance(cause, http.RequestException) and cause.response is None:
        reason = getattr(cause.args[0], "reason", None) if cause.args else None
        if isinstance(cause, http.RetryError):
            return StoreError(f"it answered with an error ({reason})", transient=True)
        if isinstance(cause, http.Timeout) or isinstance(reason, ReadTimeoutError):
            return StoreError("it does not answer", transient=True)
        return StoreError("it cannot be reached", transient=True)
    if isinstance(error, http.HTTPError) and error.response is not None:  # from an upload
        status = error.response.status_code
        return StoreError(f"it answered {status}", transient=status >= 500 or status in (408, 429))
    code = getattr(error, "error_code", "")
    transient = code in _TRANSIENT_CODES or "locked" in str(error)
    return StoreError(describe(error), transient=transient, code=code)
