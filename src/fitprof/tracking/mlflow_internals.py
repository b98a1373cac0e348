"""The parts of MLflow that are not its documented API. tests/tracking pins them."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlflow import MlflowClient

_overrides: ContextVar[dict[str, object] | None] = ContextVar("overrides", default=None)
_patching = threading.Lock()


@contextmanager
def variables_in_this_thread(values: dict[str, object]) -> Iterator[None]:
    """Overrides MLflow's variables. Setting them in the environment would change the user's own
    calls, and those of another run."""
    for name in values:
        _allow_override(name)
    token = _overrides.set(values)
    try:
        yield
    finally:
        _overrides.reset(token)


@cache
def _allow_override(name: str) -> None:
    from mlflow import environment_variables

    def get(original: Callable[[], object]) -> object:
        values = _overrides.get() or {}
        return values[name] if name in values else original()

    variable = getattr(environment_variables, name)
    variable.get = partial(get, variable.get)


def client(uri: str) -> "MlflowClient":
    """MLflow's client. Older versions would make an empty ./mlruns for a database, which then
    keeps their default store from being set up there."""
    from unittest.mock import patch

    from mlflow import MlflowClient

    if not uri.startswith(("sqlite", "postgresql", "mysql", "mssql")):
        return MlflowClient(uri)
    with _patching, patch("mlflow.store.tracking.sqlalchemy_store.mkdir", create=True):
        return MlflowClient(uri)


def artifacts(artifact_uri: str, uri: str) -> Any:
    """A run's artifact repository. An older client would look at the global tracking URI."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
    from mlflow.utils.uri import add_databricks_profile_info_to_artifact_uri as with_profile

    return get_artifact_repository(with_profile(artifact_uri, uri), uri)


def close_databases() -> None:
    """Closes the idle connections that MLflow keeps. A store that is in use connects again."""
    for engine in list(_engines().values()):
        engine.dispose()


def forget_stores(latest_uri: str) -> None:
    """Empties MLflow's caches of stores, none of which may be in use.

    The latest one's engine stays: for a new one, SQLAlchemy compiles and keeps each query again.
    """
    from mlflow.tracking._tracking_service.utils import _tracking_store_registry as registry

    registry._get_store_with_resolved_uri.cache_clear()
    for uri in _engines().keys() - {latest_uri}:
        del _engines()[uri]


def _engines() -> Any:
    module = sys.modules.get("mlflow.store.tracking.sqlalchemy_store")
    if (store := getattr(module, "SqlAlchemyStore", None)) is None:
        return {}
    older = "_db_uri_sql_alchemy_engine_map"
    return getattr(store, older if hasattr(store, older) else "_engine_map")


@cache
def latest_schema_revision() -> str:
    """The revision that a store has when all its migrations have run."""
    from mlflow.store.db.utils import _get_latest_schema_revision

    return str(_get_latest_schema_revision())


def variables_for_child(uri: str) -> dict[str, str]:
    """A Databricks notebook's credentials, which a new process cannot find for itself."""
    if not (uri.startswith("databricks") and "mlflow" in sys.modules):
        return {}
    from mlflow.utils.databricks_utils import get_databricks_env_vars

    return dict(get_databricks_env_vars(uri))


def databricks_workspace(uri: str) -> str | None:
    """The address of the workspace's pages."""
    if uri.startswith("databricks"):
        with suppress(Exception):  # a link is not worth a run
            from mlflow.utils.databricks_utils import get_databricks_host_creds, get_workspace_url

            return str(get_workspace_url() or get_databricks_host_creds(uri).host).rstrip("/")
    return None


def databricks_user(uri: str) -> str | None:
    with suppress(Exception):  # each way to sign in has exceptions of its own
        from mlflow.utils.databricks_utils import get_databricks_host_creds
        from mlflow.utils.rest_utils import http_request

        me = "/api/2.0/preview/scim/v2/Me"
        answer = http_request(get_databricks_host_creds(uri), me, "GET", max_retries=0, timeout=8)
        return str(answer.json()["userName"])
    return None


def notebook_experiment_id(uri: str) -> str | None:
    """A Databricks notebook is an experiment, unless it lies in a repository."""
    if not (uri.startswith("databricks") and "DATABRICKS_RUNTIME_VERSION" in os.environ):
        return None
    from mlflow.utils import databricks_utils as databricks

    if not databricks.is_in_databricks_notebook() or databricks.is_in_databricks_repo_notebook():
        return None
    return str(databricks.get_notebook_id())
