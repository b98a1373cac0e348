"""The parts of MLflow that are not its documented API. tests/tracking pins them."""

import os
import sys
from contextlib import suppress
from typing import Any


def request_once(uri: str, method: str, path: str, **options: Any) -> Any:
    """One HTTP request, with the credentials, certificates and headers that MLflow would use."""
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    credentials = get_default_host_creds(uri)
    return http_request(credentials, path, method, max_retries=0, raise_on_status=False, **options)


def client(uri: str) -> Any:
    """MLflow's client. Older versions would make an empty ./mlruns for a database, which then
    keeps their default store from being set up there."""
    from unittest.mock import patch

    from mlflow import MlflowClient

    if not uri.startswith(("sqlite", "postgresql", "mysql", "mssql")):
        return MlflowClient(uri)
    with patch("mlflow.store.tracking.sqlalchemy_store.mkdir", create=True):
        return MlflowClient(uri)


def artifacts(artifact_uri: str, uri: str) -> Any:
    """A server's own artifacts. An older client would look for them at the global tracking URI."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    return get_artifact_repository(artifact_uri, uri)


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
