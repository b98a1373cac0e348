"""What every way into fitprof shares: the settings, the results, and the failure boundary."""

import functools
from collections.abc import Callable
from dataclasses import replace
from inspect import isfunction
from pathlib import Path
from typing import Any, TypeVar, cast

from fitprof.guard import Guard
from fitprof.notifier import Notifier
from fitprof.profile import Profile
from fitprof.record.redact import hide_keys
from fitprof.session.outcome import Mailbox
from fitprof.session.session import Session
from fitprof.settings import Settings, SettingsError, check_names, typed_as, whole_number

Hook = TypeVar("Hook", bound=Callable[..., None])


def guarded(hook: Hook) -> Hook:
    """The failure boundary, for a method that a framework calls."""

    @functools.wraps(hook)
    def call(self: "BaseProfiler", /, *args: Any, **kwargs: Any) -> None:
        try:
            hook(self, *args, **kwargs)
        except Exception as error:  # noqa: BLE001
            self._guard().fail(error)

    return cast(Hook, call)


class BaseProfiler:
    """The object that a user holds. It runs one session at a time, and keeps the results."""

    @typed_as(Settings)
    def __init__(self, **settings: Any) -> None:
        check_names(settings)
        self._settings = Settings(**settings)
        self._check_settings()
        hide_keys(self._settings.secret_keys)
        self._mailbox = Mailbox()
        self._session: Session | None = None
        self._requests: list[int] = []

    def _check_settings(self) -> None:
        """Raises for a setting that this loop cannot follow."""
        for name in ("spans", "loggers"):
            if getattr(self._settings, name):
                raise SettingsError(f"fitprof setting {name} needs a Lightning Trainer")

    def _results_wanted(self) -> None:
        """Comes before `run_id` and `run_dir` are read."""

    @property
    def profile(self) -> Profile | None:
        """The last fit, with the evaluations after it under `stages`; else the last evaluation."""
        return self._mailbox.get().profile

    @property
    def run_id(self) -> str | None:
        """The id of that profile's MLflow run. Early in a run, this waits for it to be created."""
        self._results_wanted()
        session = self._session
        return self._mailbox.get().run_id or (session.wait_for_run() if session else None)

    @property
    def run_dir(self) -> Path | None:
        """That profile's folder."""
        self._results_wanted()
        folder = self._mailbox.get().run_dir
        return Path(folder) if folder else None

    def trace_next(self, steps: int) -> None:
        """Records one more trace, of the next `steps` steps that no other trace covers."""
        self._requests.append(whole_number("steps", steps, 1))
        self._pass_requests()

    def _pass_requests(self) -> None:
        while self._requests and self._session and self._session.events:
            self._session.trace_next(self._requests.pop(0))

    def _guard(self) -> Guard:
        notifier = Notifier(verbose=False, strict=self._settings.strict)
        return self._session.guard if self._session else Guard("profiling", notifier)

    def _finish(self, error: BaseException | None) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.finish(error)

    def __getstate__(self) -> dict[str, Any]:
        self._mailbox.get()
        settings = self._settings
        if self._session is not None:  # a spawned worker may take it along, and no lambda pickles
            local = {
                name: getattr(Settings, name) for name, v in vars(settings).items() if _local(v)
            }
            settings = replace(settings, **local)
        return vars(self) | {"_session": None, "_settings": settings}


def _local(value: Any) -> bool:
    """Whether it is a function that another process could not import."""
    return callable(value) and not (isfunction(value) and "<" not in value.__qualname__)
