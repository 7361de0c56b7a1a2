"""HTTP errors that `except requests.RequestException` and its kin also catch, as files written for Airflow expect."""

from typing import Any

from aioflow.connections.http_response import HttpError, HttpStatusError, HttpUnreachable
from aioflow.connections.services import require

_theirs: Any = require("requests.exceptions", "Errors in the style of requests", "requests")

JSONDecodeError = _theirs.JSONDecodeError


class HTTPError(HttpStatusError, _theirs.HTTPError):  # type: ignore[misc]
    pass


class ConnectionError(HttpUnreachable, _theirs.ConnectionError):  # type: ignore[misc]
    pass


class Timeout(HttpUnreachable, _theirs.ReadTimeout):  # type: ignore[misc]
    pass


class SSLError(HttpError, _theirs.SSLError):  # type: ignore[misc]
    pass


class TooManyRedirects(HttpError, _theirs.TooManyRedirects):  # type: ignore[misc]
    pass
