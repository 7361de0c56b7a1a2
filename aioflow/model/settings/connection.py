"""A connection: where a system is and how to log in to it, in Airflow's URI and JSON forms."""

import base64
import json
import os
import re
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode

from aioflow.exceptions import AirflowNotFoundException, InvalidRequest
from aioflow.model import providers
from aioflow.model.dialect import AIRFLOW_2
from aioflow.model.host import current_dialect, current_secrets
from aioflow.model.settings.secrets_backend import fetch, from_backend, is_set
from aioflow.secrets import masking

ENV_PREFIXES = ("AIOFLOW_CONN_", "AIRFLOW_CONN_")
FIELDS = ("conn_type", "description", "host", "login", "password", "schema", "port", "extra")

# The second scheme is Airflow's way to keep one in the host, as in `http://https://example.com`.
_URI = re.compile(
    r"(?P<type>[A-Za-z][\w+.-]*):(//(?:(?P<scheme>[A-Za-z][\w+.-]*)://)?"
    r"(?:(?P<login>[^:/?]*)(?::(?P<password>[^/?]*))?@)?"
    r"(?P<host>\[[^\]]*\]|[^:/?@]*)(?::(?P<port>\d*))?(?:/(?P<schema>[^?]*))?(?:\?(?P<query>.*))?)?"
)
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Connection:
    """Where a system is, and how to log in to it.

    Its text is a URI, `type://login:password@host:port/schema?name=value`, or a JSON object of its fields. In a URI,
    percent-encode any `/`, `?` or `%` in the password. `extra_dejson` has the extras as a dict, and `get_hook()` gives
    the hook for its type.
    """

    def __init__(
        self,
        conn_id: str | None = None,
        conn_type: str | None = None,
        description: str | None = None,
        host: str | None = None,
        login: str | None = None,
        password: str | None = None,
        schema: str | None = None,
        port: int | str | None = None,
        extra: str | dict[str, Any] | None = None,
        uri: str | None = None,
    ) -> None:
        self.conn_id = conn_id or ""
        self.conn_type = _normal_type(conn_type)
        self.description = description
        self.host = host
        self.login = login
        self.password = password
        self.schema = schema
        self.port = self._check_port(port)
        self.extra = extra if extra is None or isinstance(extra, str) else json.dumps(extra, default=str)
        if uri is not None:
            if any((conn_type, host, login, password, schema, port, extra)):
                raise self._invalid("has both a URI and separate fields. Give one or the other.")
            self._read_uri(uri.strip())
        if _SURROGATE.search(f"{self.login}{self.password}"):
            raise self._invalid("has a login or password that is not valid UTF-8. Give it in that encoding.")
        if not current_dialect(AIRFLOW_2).keeps_blank_fields:
            for name in ("description", "host", "login", "password", "schema", "extra"):
                setattr(self, name, getattr(self, name) or None)
        # A bad extra is refused by whatever reads it.
        with suppress(InvalidRequest):
            self.register_secrets()

    @classmethod
    def parse(cls, conn_id: str, text: str) -> "Connection":
        """Read a URI or JSON. No error repeats the text, which may hold a password."""
        return cls.from_json(text, conn_id) if text.lstrip().startswith("{") else cls(conn_id, uri=text)

    @classmethod
    def from_json(cls, value: str, conn_id: str | None = None) -> "Connection":
        try:
            fields = json.loads(value)
        except ValueError as error:
            raise cls(conn_id)._invalid(f"is not valid JSON: {error}.") from None
        return cls.from_dict(fields, conn_id)

    @classmethod
    def from_dict(cls, fields: dict[str, Any], conn_id: str | None = None) -> "Connection":
        fields = dict(fields)
        named = fields.pop("conn_id", None)
        conn_id = conn_id or named
        if (decoded := fields.pop("extra_dejson", None)) and not fields.get("extra"):
            fields["extra"] = decoded
        if unknown := sorted(map(str, fields.keys() - {*FIELDS, "uri"})):
            raise cls(conn_id)._invalid(f"has the unknown field {unknown[0]!r}. The fields are {', '.join(FIELDS)}.")
        for name, value in fields.items():
            if type(value) is int:
                fields[name] = str(value)
            elif not isinstance(value, str | None) and not (name == "extra" and isinstance(value, dict)):
                raise cls(conn_id)._invalid(f"has a {type(value).__name__} as its {name}. Write it as text, in quotes.")
        connection = cls(conn_id, **fields)
        connection.extra_dejson  # noqa: B018 - refuses a bad extra now, not in some task
        return connection

    @staticmethod
    def get_connection_from_secrets(conn_id: str) -> "Connection":
        return get_connection(conn_id)

    get = get_connection_from_secrets

    @staticmethod
    async def async_get(conn_id: str) -> "Connection":
        await fetch_connection(conn_id)
        return get_connection(conn_id)

    @property
    def extra_dejson(self) -> dict[str, Any]:
        """The extras, as a dict."""
        try:
            extra = json.loads(self.extra or "{}")
        except ValueError:
            extra = None
        if not isinstance(extra, dict):
            raise self._invalid('has an extra that is not a JSON object. Write it like {"name": "value"}.')
        return extra

    def get_hook(self, *, hook_params: dict[str, Any] | None = None) -> Any:
        """The hook for this type of connection."""
        return providers.hook_for(self, **(hook_params or {}))

    def get_password(self) -> str | None:
        return self.password

    def set_password(self, value: str | None) -> None:
        self.password = value
        self.register_secrets()

    def set_extra(self, value: str | None) -> None:
        self.extra = value
        self.register_secrets()

    def get_extra_dejson(self, nested: bool = False) -> dict[str, Any]:
        """With `nested`, values that are JSON text are decoded too."""
        extra = self.extra_dejson
        for name, value in extra.items() if nested else ():
            with suppress(ValueError, TypeError):
                extra[name] = json.loads(value)
        return extra

    def get_extra(self) -> str | None:
        return self.extra

    def to_dict(self) -> dict[str, Any]:
        """The fields that are set, without the id."""
        return {name: value for name in FIELDS if (value := getattr(self, name)) is not None}

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    def as_json(self) -> str:
        """As Airflow writes it, with `extra` as an object."""
        fields = {name: value for name, value in self.to_dict().items() if name != "extra"}
        return json.dumps(fields | ({"extra": extra} if (extra := self.extra_dejson) else {}))

    def masked(self) -> dict[str, Any]:
        """All fields, fit to be shown."""
        self.register_secrets()
        shown = {name: getattr(self, name) for name in FIELDS}
        shown.update(password=self.password and masking.MASK, extra=masking.hide_sensitive(self.extra_dejson))
        return {"conn_id": self.conn_id, **masking.mask_value(shown)}

    def get_uri(self) -> str:
        """The connection as a URI, with its password."""
        scheme, separator, host = (self.host or "").rpartition("://")
        uri = f"{(self.conn_type or '').replace('_', '-')}://{scheme}{separator}"
        if self.login or self.password:
            uri += quote(self.login or "", safe="")
            uri += f":{quote(self.password, safe='')}@" if self.password else "@"
        uri += quote(host, safe="")
        uri += f":{self.port}" if self.port else ""
        uri += f"/{quote(self.schema, safe='')}" if self.schema else ""
        if extra := self.extra_dejson:
            flat = all(isinstance(value, str) for value in extra.values())
            uri += ("?" if self.schema else "/?") + urlencode(extra if flat else {"__extra__": self.extra})
        return uri

    def register_secrets(self) -> None:
        if self.password:
            masking.register(str(self.password))
            masking.register(base64.b64encode(f"{self.login or ''}:{self.password}".encode()).decode())
        if self.extra:
            masking.register_fields(self.extra_dejson)

    def __repr__(self) -> str:
        return self.conn_id

    def _read_uri(self, uri: str) -> None:
        match = _URI.fullmatch(uri)
        # The second is what `user:password@https://host` comes to.
        if match is None or (match["port"] == "" and (match["schema"] or "").startswith("/")):
            raise self._invalid(
                "is neither JSON nor a URI like type://login:password@host:port/schema?name=value. "
                "Percent-encode any / ? or % in the password."
            )
        parts = {name: unquote(part) for name, part in match.groupdict().items() if part}
        self.conn_type = _normal_type(parts["type"])
        self.login, self.password, self.schema = (
            parts.get("login", match["login"]),
            parts.get("password"),
            parts.get("schema", ""),
        )
        # Only brackets that are not percent-encoded belong to the URI, around an IPv6 address.
        self.host = unquote((match["host"] or "").strip("[]"))
        if "scheme" in parts:
            self.host = f"{parts['scheme']}://{parts.get('host', '')}"
        self.port = self._check_port(parts.get("port"))
        if query := dict(parse_qsl(match["query"] or "", keep_blank_values=True)):
            self.extra = query.get("__extra__") or json.dumps(query)

    def _check_port(self, port: int | str | None) -> int | None:
        if port is None or port == "":
            return None
        if not str(port).strip().isdecimal() or int(port) > 65535:
            raise self._invalid("has a port that is not a number from 0 to 65535.")
        return int(port)

    def _invalid(self, problem: str) -> InvalidRequest:
        return InvalidRequest(f"Connection {self.conn_id!r} {problem}")


def _normal_type(conn_type: str | None) -> str | None:
    name = conn_type and conn_type.strip().lower().replace("-", "_")
    return "postgres" if name == "postgresql" else name


def from_environment(prefixes: tuple[str, ...], name: str) -> str | None:
    for prefix in prefixes:
        if (value := os.environ.get(prefix + name.upper())) is not None:
            return value
    return None


def _backends_connection(backend: Any, conn_id: str) -> str | None:
    found = backend.get_connection(conn_id=conn_id)
    return None if found is None else str(found.to_json())


def get_connection(conn_id: str) -> Connection:
    """The connection as it is now, from the first source that has it.

    1. The secrets back end that `AIRFLOW__SECRETS__BACKEND` names. Code on a loop may get an answer that is 30 s old.
    2. `AIOFLOW_CONN_NAME`, and then `AIRFLOW_CONN_NAME`.
    3. The engine's `secrets("connection", name)`. It gives text or None, and must be quick, since the loop calls it.
    4. The store.
    """
    conn_id = str(conn_id)
    text = from_backend(_backends_connection, conn_id) or from_environment(ENV_PREFIXES, conn_id)
    if not text and (source := current_secrets()) is not None:
        text = source.connection(conn_id)
    if not text:
        raise AirflowNotFoundException(
            f"The connection {conn_id!r} is not defined. Add it with `aioflow connections set {conn_id} URI`, "
            f"or set {ENV_PREFIXES[0]}{conn_id.upper()}."
        )
    return Connection.parse(conn_id, text)


def find_connection(conn_id: str | None) -> Connection | None:
    """Like `get_connection`, for callers that can do without one."""
    try:
        return get_connection(conn_id) if conn_id else None
    except AirflowNotFoundException:
        return None


async def fetch_connection(conn_id: str) -> None:
    """Ask the secrets back end in a thread, so that `get_connection` need not block the loop."""
    await fetch(_backends_connection, str(conn_id))


async def fetch_connections(user: Any) -> None:
    """Before an operator, hook or check runs on a loop: fetch what its `*conn_id` attributes name."""
    if is_set():
        names = [*getattr(user, "__dict__", ()), *getattr(user, "__dataclass_fields__", ())]
        for conn_id in {str(value) for name in names if name.endswith("conn_id") and (value := getattr(user, name))}:
            await fetch_connection(conn_id)
