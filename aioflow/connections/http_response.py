"""An HTTP response with the interface of `requests.Response`, and the errors of a request."""

import codecs
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any

from aioflow.exceptions import AirflowException
from aioflow.model.support.backoff import seconds_to_wait
from aioflow.model.support.importing import load
from aioflow.secrets import masking as secrets

if TYPE_CHECKING:
    import httpx

# Byte order marks. UTF-32's begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SAMPLE_BYTES = 2**16


class HttpError(AirflowException):
    """A request failed."""


class HttpUnreachable(HttpError):
    """The connection was refused or dropped, or the deadline passed. Asking later may work."""


class HttpTooLarge(HttpError):
    """The body is over the size cap."""


class HttpStatusError(HttpError):
    """The status is 400 or more. As in Airflow, the message starts with the code."""

    def __init__(self, response: "Response") -> None:
        super().__init__(f"{response.status_code}:{response.reason} from {describe(response.request)}")
        self.response = response


def as_requests(own: type[Exception], name: str) -> Any:
    """The subclass that is also the error of this name in `requests`. Only code that imported that can catch one."""
    return load(f"aioflow.connections.requests_errors:{name}") if "requests" in sys.modules else own


def describe(request: "httpx.Request") -> str:
    """The request without its query, where tokens that nobody has registered may be."""
    return secrets.mask(f"{request.method} {str(request.url).partition('?')[0]}")


class Response:
    """It is read whole, so any number of sensors can look at the same one."""

    def __init__(self, raw: "httpx.Response", content: bytes, seconds: float) -> None:
        self._raw = raw
        self.status_code = raw.status_code
        self.headers = raw.headers
        self.request = raw.request
        self.content = content
        self.elapsed = timedelta(seconds=seconds)
        self.history: list[Response] = []

    @cached_property
    def encoding(self) -> str:
        """The one that the server names, or else the likeliest. It can be set."""
        with suppress(LookupError):
            if named := self._raw.charset_encoding:
                "".encode(named)
                return named
        kind = self.headers.get("content-type", "").lower()
        return "utf-8" if "json" in kind else self._guess(is_text=kind.startswith("text/"))

    @property
    def apparent_encoding(self) -> str:
        """The likeliest by the content alone."""
        return self._guess(is_text=False)

    def _guess(self, is_text: bool) -> str:
        for mark, encoding in _MARKS:
            if self.content.startswith(mark):
                return encoding
        with suppress(UnicodeDecodeError):
            self.content.decode()
            return "utf-8"
        # As `requests` has it: text is Latin-1 by HTTP's old rule, and the rest is left to its detector.
        if not is_text:
            with suppress(ImportError):
                if detected := load("charset_normalizer:detect")(self.content[:_SAMPLE_BYTES])["encoding"]:
                    return "iso-8859-1" if detected == "ascii" else str(detected)
        return "iso-8859-1"

    @property
    def ok(self) -> bool:
        return self.status_code < 400

    @property
    def reason(self) -> str:
        return self._raw.reason_phrase

    @property
    def url(self) -> str:
        return str(self.request.url)

    @property
    def text(self) -> str:
        return self.content.decode(self.encoding, "replace")

    @property
    def cookies(self) -> "httpx.Cookies":
        return self._raw.cookies

    @property
    def links(self) -> dict[str | None, dict[str, str]]:
        return self._raw.links

    @property
    def is_redirect(self) -> bool:
        return self._raw.has_redirect_location and bool(self.headers["location"])

    @property
    def retry_after(self) -> float | None:
        """The seconds that a `Retry-After` header asks for."""
        return seconds_to_wait(self.headers.get("retry-after", ""))

    def json(self, **options: Any) -> Any:
        # Given bytes, `json` tells the Unicode encodings apart and skips a byte order mark.
        try:
            return json.loads(self.content if self.encoding.lower().startswith("utf") else self.text, **options)
        except json.JSONDecodeError as error:
            raise as_requests(json.JSONDecodeError, "JSONDecodeError")(error.msg, error.doc, error.pos) from None

    def raise_for_status(self) -> None:
        if not self.ok:
            raise as_requests(HttpStatusError, "HTTPError")(self)

    def iter_content(self, chunk_size: int | None = None, decode_unicode: bool = False) -> Iterator[Any]:
        body = self.text if decode_unicode else self.content
        size = chunk_size or len(body) or 1
        return (body[start : start + size] for start in range(0, len(body), size))

    def iter_lines(self, chunk_size: int | None = None, decode_unicode: bool = False) -> Iterator[Any]:
        if not decode_unicode:
            return iter(self.content.splitlines())
        # Split as bytes, since text is also split at separators that a line of JSON may hold.
        return (line.decode() for line in self.text.encode(errors="replace").splitlines())

    def close(self) -> None:
        """The connection went back to its pool when the body was read."""

    def __enter__(self) -> "Response":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"<Response [{self.status_code}]>"
