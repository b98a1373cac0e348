"""The parts of MLflow that are not its documented API. tests/tracking pins them."""

import sys
from typing import Any


def request_once(uri: str, method: str, path: str, **options: Any) -> Any:
    """One HTTP request, with the credentials, certificates and headers that MLflow would use."""
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    credentials = get_default_host_creds(uri)
    return http_request(credentials, path, method, max_retries=0, raise_on_status=False, **options)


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
