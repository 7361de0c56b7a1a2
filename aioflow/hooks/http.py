"""HTTP requests through a connection."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from aioflow.connections import http
from aioflow.connections.http import Response
from aioflow.connections.services import require
from aioflow.hooks.base import BaseHook
from aioflow.hooks.support import threaded
from aioflow.model.host import dual
from aioflow.model.settings.connection import Connection, fetch_connections


class HttpHook(BaseHook):
    """Sends requests through a connection. With `http_conn_id=None`, endpoints are full URLs.

    A connection such as `https://login:password@api.example.com/v1` gives the address and basic auth. Its extras are
    sent as headers, except for these options, which `extra_options` can also set:

    - `timeout`: seconds for the whole request (60), or None.
    - `max_bytes`: the largest body after decompression (64 MiB). Bodies are always read whole.
    - `allow_redirects`, `max_redirects` (30): a redirect to another server carries no credentials or headers.
    - `verify`, `cert`: `verify` may be the path of a CA certificate, and otherwise follows `REQUESTS_CA_BUNDLE`,
      `CURL_CA_BUNDLE` or `SSL_CERT_FILE`.
    - `proxies`, `trust_env`: `HTTP_PROXY` and its kin apply, except to loopback addresses.
    - `check_response`: whether a status of 400 or more raises.

    A process sends up to 32 requests to one host at a time (`AIOFLOW_HTTP_PER_HOST`), and 512 in all. No cookie is
    kept, and a POST or PATCH is never repeated. Responses have the attributes of `requests.Response`. Errors are
    `HttpError` and its subclasses, which the matching errors of `requests` also catch.

    With an `adapter`, or a subclass's `get_conn`, requests go through a `requests.Session` instead, with no pool, size
    cap or cancelling. Sessions and `retry_args` need the `requests` extra.
    """

    conn_name_attr = "http_conn_id"
    default_conn_name = "http_default"
    conn_type = "http"
    default_host = ""
    default_headers: Mapping[str, Any] = {}
    """For subclasses. They win over the connection's headers, and a call's own win over them."""
    _connection: Connection | None = None
    _base_url: str | None = None

    def __init__(
        self,
        method: str = "POST",
        http_conn_id: str | None = default_conn_name,
        auth_type: Callable[..., Any] | None = None,
        tcp_keep_alive: bool = True,
        tcp_keep_alive_idle: int = 120,
        tcp_keep_alive_count: int = 20,
        tcp_keep_alive_interval: int = 30,
        adapter: Any = None,
    ) -> None:
        super().__init__()
        self.method = method.upper()
        self.http_conn_id = http_conn_id
        self.auth_type = auth_type
        self.adapter = adapter
        self.keep_alive = (
            (tcp_keep_alive_idle, tcp_keep_alive_count, tcp_keep_alive_interval) if tcp_keep_alive else None
        )

    @property
    def connection(self) -> Connection | None:
        connection = self._connection or (self.get_connection(self.http_conn_id) if self.http_conn_id else None)
        if self.default_host and not (connection and connection.host):
            connection = copy.copy(connection or Connection())
            connection.host = self.default_host
        if self._base_url:
            connection = copy.copy(connection or Connection())
            connection.host, connection.port, connection.schema = self._base_url, None, None
        return connection

    @connection.setter
    def connection(self, connection: Connection) -> None:
        self._connection = connection

    @property
    def base_url(self) -> str:
        return http.url_for(self.connection, None)

    @base_url.setter
    def base_url(self, url: str | None) -> None:
        self._base_url = url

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
        await fetch_connections(self)
        arguments = {"params" if self.method in ("GET", "HEAD") else "data": data, **request_kwargs}
        if self.adapter is not None or getattr(self.get_conn, "__func__", None) is not HttpHook.get_conn:
            response: Response = await self._send_in_session(endpoint, headers, extra_options or {}, arguments)
            return response
        connection = self.connection
        arguments = {
            "auth": self._auth(connection),
            "keep_alive": self.keep_alive,
            **(extra_options or {}),
            **arguments,
        }
        url = self.url_from_endpoint(endpoint)
        if self.default_headers:
            headers = {**self.default_headers, **(headers or {})}
        return await http.request(self.method, url, connection=connection, headers=headers, **arguments)

    @threaded
    def _send_in_session(
        self, endpoint: str | None, headers: Any, extra_options: Mapping[str, Any], arguments: dict[str, Any]
    ) -> Any:
        session = self.get_conn(headers)
        request = _requests().Request(self.method, self.url_from_endpoint(endpoint), headers, **arguments)
        return self.run_and_check(session, session.prepare_request(request), {**extra_options, "check_response": False})

    @threaded
    def run_and_check(self, session: Any, prepped_request: Any, extra_options: Mapping[str, Any] | None = None) -> Any:
        """Send a prepared request of `requests`, in a session such as `get_conn` gives."""
        given = extra_options or {}
        options = http.settings_of(self.connection, given)[0]
        # What the call leaves out stays as the session has it, since a subclass may have set it there.
        verify = options.verify if given.keys() & {"verify", "verify_ssl"} else None
        if "max_redirects" in given:
            session.max_redirects = options.max_redirects
        settings = session.merge_environment_settings(
            prepped_request.url, _proxies(options), options.stream, verify, given.get("cert")
        )
        response = session.send(
            prepped_request, timeout=options.timeout, allow_redirects=options.allow_redirects, **settings
        )
        if options.check_response:
            self.check_response(response)
        return response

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
        session = _requests().Session()
        connection = self.connection
        options, stored_headers = http.settings_of(connection, extra_options or {})
        session.auth = self._auth(connection)
        session.headers.update({name: str(value) for name, value in stored_headers.items()})
        session.headers.update({**self.default_headers, **(headers or {})})
        session.verify, session.cert = options.verify, options.cert
        session.trust_env, session.max_redirects = options.trust_env, options.max_redirects
        session.proxies = _proxies(options)
        if self.adapter is not None:
            for scheme in ("http://", "https://"):
                session.mount(scheme, self.adapter)
        return session

    @dual
    async def test_connection(self) -> tuple[bool, str]:
        try:
            connection, headers = self.connection, self.default_headers
            response = await http.request(
                "GET", None, connection=connection, headers=headers, auth=self._auth(connection)
            )
            response.raise_for_status()
        except Exception as error:
            return False, str(error)
        return True, f"The server answered {response.status_code}."

    def _auth(self, connection: Connection | None) -> Any:
        login = (connection.login, connection.password or "") if connection and connection.login else None
        return login if self.auth_type is None else self.auth_type(*(login or ()))


def _requests() -> Any:
    return require("requests", "HttpHook.get_conn", "requests")


def _proxies(options: http.Options) -> dict[str, str]:
    return {"all": options.proxy} if isinstance(options.proxy, str) else dict(options.proxy or {})
