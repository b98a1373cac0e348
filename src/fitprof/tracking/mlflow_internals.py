"""The parts of MLflow that are not its documented API. tests/tracking pins them."""

from typing import Any


def request_once(uri: str, method: str, path: str, **options: Any) -> Any:
    """One HTTP request, with the credentials, certificates and headers that MLflow would use."""
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    credentials = get_default_host_creds(uri)
    return http_request(credentials, path, method, max_retries=0, raise_on_status=False, **options)
