"""HTTP requests through a connection."""

from collections.abc import Callable, Mapping
from typing import Any

from aioflow.connections import http
from aioflow.connections.http import Response
from aioflow.connections.services import require
from aioflow.hooks.base import BaseHook
from aioflow.model.connection import Connection
from aioflow.model.host import dual


class HttpHook(BaseHook):
    """With `http_conn_id=None`, endpoints are full URLs."""

    conn_name_attr = "http_conn_id"
    default_conn_name = "http_default"
    conn_type = "http"

    def __init__(
        self,
        method: str = "POST",
        http_conn_id: str | None = default_conn_name,
        auth_type: Callable[..., Any] | None = None,
        tcp_keep_alive: bool = True,
        tcp_keep_alive_idle: int = 120,
        tcp_keep_alive_count: int = 20,
        tcp_keep_alive_interval: int = 30,
    ) -> None:
        super().__init__()
        self.method = method.upper()
        self.http_conn_id = http_conn_id
        self.auth_type = auth_type
        self.keep_alive = (
            (tcp_keep_alive_idle, tcp_keep_alive_count, tcp_keep_alive_interval) if tcp_keep_alive else None
        )

    @property
    def connection(self) -> Connection | None:
        return self.get_connection(self.http_conn_id) if self.http_conn_id else None

    @property
    def base_url(self) -> str:
        return self.url_from_endpoint(None)

    def url_from_endpoint(self, endpoint: str | None) -> str:
        return http.url_for(self.connection, endpoint)

    @dual
    async def run(
        self,
        endpoint: str | None = None,
        data: Any = None,
        headers: Mapping[str, Any] | None = None,
        extra_options: Mapping[str, Any] | None = None,
        **request_kwargs: Any,
    ) -> Response:
        """Send a request. A status of 400 or more raises, unless the option `check_response` is false."""
        response = await self.send(endpoint, data, headers, extra_options, **request_kwargs)
        if http.settings_of(self.connection, extra_options or {})[0].check_response:
            self.check_response(response)
        return response

    async def send(
        self,
        endpoint: str | None = None,
        data: Any = None,
        headers: Mapping[str, Any] | None = None,
        extra_options: Mapping[str, Any] | None = None,
        **request_kwargs: Any,
    ) -> Response:
        """Send a request, whatever status comes back. For GET and HEAD, `data` is the query."""
        connection = self.connection
        arguments = {
            "params" if self.method in ("GET", "HEAD") else "data": data,
            "auth": self._auth(connection),
            "keep_alive": self.keep_alive,
            **(extra_options or {}),
            **request_kwargs,
        }
        return await http.request(self.method, endpoint, connection=connection, headers=headers, **arguments)

    def check_response(self, response: Response) -> None:
        if not response.ok:
            self.log.error("HTTP %s %s: %s", response.status_code, response.reason, response.text[:2000])
            raise http.HttpStatusError(response)

    @dual
    async def run_with_advanced_retry(self, _retry_args: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """`run`, retried as these arguments of `tenacity.Retrying` say."""

        async def attempt() -> Any:
            return await self.run(*args, **kwargs)

        tenacity = require("tenacity", "Retrying a request with retry_args", "requests")
        return await tenacity.AsyncRetrying(**_retry_args)(attempt)

    def get_conn(self, headers: Mapping[str, Any] | None = None, extra_options: Mapping[str, Any] | None = None) -> Any:
        """A blocking `requests.Session` with the connection's credentials. It is not pooled and has no caps."""
        session = require("requests", "HttpHook.get_conn", "requests").Session()
        connection = self.connection
        options, stored_headers = http.settings_of(connection, extra_options or {})
        session.auth = self._auth(connection)
        session.headers.update({name: str(value) for name, value in stored_headers.items()}, **(headers or {}))
        session.verify, session.cert = options.verify, options.cert
        session.trust_env, session.max_redirects = options.trust_env, options.max_redirects
        session.proxies = {"all": options.proxy} if isinstance(options.proxy, str) else dict(options.proxy or {})
        return session

    @dual
    async def test_connection(self) -> tuple[bool, str]:
        try:
            response = await http.request("GET", None, connection=self.connection, auth=self._auth(self.connection))
            response.raise_for_status()
        except Exception as error:
            return False, str(error)
        return True, f"The server answered {response.status_code}."

    def _auth(self, connection: Connection | None) -> Any:
        login = (connection.login, connection.password or "") if connection and connection.login else None
        return login if self.auth_type is None else self.auth_type(*(login or ()))
