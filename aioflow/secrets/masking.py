"""The secrets that this process knows, and how they are masked in text."""

import base64
import html
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import compress, count
from typing import Any
from urllib.parse import quote, quote_plus

MASK = "***"

listeners: list[Callable[[str], None]] = []
"""Called with each new secret, so that a worker can pass it on to its engine."""

_SENSITIVE_NAME = re.compile(
    r"passw(or)?d|passphrase|secret|token|authorization|credential|keyfile.?dict|service.?account|webhook.?url"
    r"|(api|access|private|account|signing|encryption).?key|connection.?string|(?<![a-z])(pwd|pass)(?![a-z])"
    r"|kube.?config$|client.key.data|key.?json|certificate.?data|keytab$|(?<![a-z])(app|write).?key",
    re.IGNORECASE,
)
# Masking these would blank out ordinary words, and the gaps would tell a reader what the password is.
_COMMON = re.compile(
    r"airflow|aioflow|postgres(ql)?|mysql|root|admin|user|password|default|test|true|false|none|null", re.IGNORECASE
)
_PASSWORD_PLACES = ("password={}", "password='{}'", "PASSWORD={}", '"password": "{}"', "'password': '{}'")
_INSIDE_WORD = re.compile(rb"(?<=[A-Za-z0-9])(?<!\\[bfnrt])(?<!\\u[0-9a-f]{4})(?<!%[0-9A-F]{2})[A-Za-z0-9]")
# The characters that common libraries leave as they are when they percent-encode.
_LEFT_IN_URLS = ("", "/", " +", "!$&'()*+,", "!$&'()*+,;=", "!$&'()*+,;=:", "!#$&'()*+,/:;=?@[]")
# The fields of the engine's own records that hold only ids, those that hold only its own words or the names of
# settings, and those that hold more such records.
_ID_FIELDS = frozenset(
    {"dag_id", "run_id", "dag_run_id", "task_id", "group_id", "id", "group", "parent", "upstream", "downstream"}
    | {"downstream_task_ids", "windows", "cells", "boxes", "edges", "caller", "taken_by"}
)
_WORD_FIELDS = frozenset(
    {"state", "run_type", "kind", "trigger_rule", "default_view", "operator", "operator_name", "timezone", "version"}
    | {"digest", "pool", "queue", "conn_id", "conn_type", "role"}
)
_RECORD_FIELDS = frozenset(
    {"dags", "runs", "dag_runs", "recent_runs", "tasks", "task_instances", "groups", "members", "edge_labels"}
    | {
        "waits",
        "xcom_entries",
        "requests",
        "hitl_details",
        "task_instance",
        "backfills",
        "connections",
        "earlier_tries",
    }
)
_NAME_FIELDS = frozenset({"label", "display_name", "dag_display_name", "task_display_name"})
_GRAM = 4
_SHORT = 2 * _GRAM - 1
_SLICE = 2**14


class _Index:
    """Finds any number of strings in one pass, and takes a new one in constant time.

    Text is read as 4-byte integers. A string of 7 bytes or more covers one of them whole, wherever it starts.
    While all the strings are longer than that, only every second or third integer needs a look.
    Threads may search while another adds, since nothing here is changed in place while it is iterated.
    """

    def __init__(self) -> None:
        self.forms: set[bytes] = set()
        self._places: dict[int, frozenset[tuple[int, int]]] = {}
        self._shifts = 1
        self._stride = 3

    def add(self, form: bytes) -> None:
        self.forms.add(form)
        if len(form) < _SHORT:
            self._shifts = _GRAM
        self._stride = max(1, min(self._stride, (len(form) - _GRAM + 1) // _GRAM))
        for offset in range(min(_GRAM * self._stride, len(form) - _GRAM + 1)):
            gram = int.from_bytes(form[offset : offset + _GRAM], sys.byteorder)
            self._places[gram] = self._places.get(gram, frozenset()) | {(offset, len(form))}

    def _candidates(self, grams: memoryview) -> Iterator[int]:
        """In slices, between which other threads can run."""
        stride = self._stride
        for first in range(0, len(grams), _SLICE * stride):
            some = grams[first : first + _SLICE * stride : stride]
            if not self._places.keys().isdisjoint(some):
                yield from compress(count(first, stride), map(self._places.__contains__, some))

    def spans(self, data: bytes) -> Iterator[tuple[int, int]]:
        for shift in range(self._shifts):
            grams = memoryview(data)[shift : len(data) - (len(data) - shift) % _GRAM].cast("I")
            for number in self._candidates(grams):
                for offset, length in self._places[grams[number]]:
                    start = shift + number * _GRAM - offset
                    end = start + length
                    if start < 0 or end > len(data) or data[start:end] not in self.forms:
                        continue
                    # A short secret turns up by chance inside longer words and numbers.
                    if length >= _SHORT or not (_INSIDE_WORD.match(data, start) or _INSIDE_WORD.match(data, end)):
                        yield start, end


_known: set[str] = set()
_index = _Index()


def register(secret: str | None) -> None:
    """Mask this text from now on, as it is and in the forms that URLs, JSON, `repr`, HTML and shells give it.

    A secret shows as `***` in logs, errors, events, rendered fields and the API. Connections' passwords are secrets
    without this call, and so are extras, variables and JSON fields with a sensitive name: one with a word such as
    `password`, `secret`, `token`, `authorization`, `credential`, `api_key` or `private_key`.

    A secret of 4 to 6 bytes is masked only as a whole word. A shorter one, or a stock word such as `postgres`, is
    masked only in a URL or after `password=`. One that a task has cut up or hashed is not found. Ids and XCom keys are
    stored and listed as they are, so keep secrets out of them. A secret in a DAG's source is shown until the engine
    knows it as one.
    """
    if not secret or secret in _known:
        return
    _known.add(secret)
    # The line break that ends a key's file also ends the log's line.
    for form in {form.rstrip("\r\n") for form in _forms(secret)}:
        if len(data := _encode(form)) >= _GRAM:
            _index.add(data)
            # `masked_json` looks for it in text that is already encoded.
            _index.add(json.dumps(form)[1:-1].encode())
    for listener in tuple(listeners):
        listener(secret)


def is_too_plain(secret: str) -> bool:
    """Whether it is masked only where the text around it says that it is a password."""
    return len(secret.strip()) < _GRAM or _COMMON.fullmatch(secret) is not None


def _forms(secret: str) -> set[str]:
    data = _encode(secret)
    encoded = {quote(data, safe=safe + percent) for safe in _LEFT_IN_URLS for percent in ("", "%")}
    encoded.add(quote_plus(data))
    if is_too_plain(secret):
        named = (place.format(secret) for place in _PASSWORD_PLACES)
        return {*named, *(f":{form}@" for form in (secret, *encoded))}
    once = _escapes(secret)
    # Logs are written line by line, so a key of several lines is never seen whole.
    lines = {line.strip() for line in secret.splitlines() if len(line.strip()) >= 16 and not line.startswith("-----")}
    return {
        secret.strip(),
        *once,
        *(twice for form in once for twice in _escapes(form)),
        *encoded,
        *lines,
        repr(data)[2:-1],
        html.escape(secret),
        secret.replace("'", "'\"'\"'"),
        secret.replace("'", "''"),
        base64.b64encode(data).decode(),
    }


def _escapes(text: str) -> set[str]:
    # `repr` escapes a single quote only if the whole string also holds a double one.
    return {
        text,
        json.dumps(text)[1:-1],
        json.dumps(text, ensure_ascii=False)[1:-1],
        repr(text)[1:-1],
        repr(text + '"')[1:-2],
    }


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def is_sensitive(name: str) -> bool:
    """Whether a variable, a header or a connection's extra with this name holds a secret."""
    return _SENSITIVE_NAME.search(name) is not None


def register_fields(value: Any, sensitive: bool = False) -> None:
    """Register what JSON data holds under sensitive names, at any depth."""
    if isinstance(value, dict):
        for name, item in value.items():
            register_fields(item, sensitive or is_sensitive(str(name)))
    elif isinstance(value, list | tuple):
        for item in value:
            register_fields(item, sensitive)
    elif sensitive and isinstance(value, str):
        register(value)
        scheme, _, token = value.partition(" ")
        if scheme.lower() in ("bearer", "basic", "token"):
            register(token)
        if value.startswith("{"):
            # Such as a Google key file, whose private key a client may print by itself.
            with suppress(ValueError, RecursionError):
                register_fields(json.loads(value))


def mask_secret(secret: Any, name: str | None = None) -> None:
    """Airflow's call. A dict's fields, and a value that comes with a name, count only if the name is sensitive."""
    register_fields(secret, not isinstance(secret, dict) and (name is None or is_sensitive(name)))


def any_known() -> bool:
    return bool(_known)


def known() -> list[str]:
    return list(_known)


def holds_secret(text: str | bytes) -> bool:
    return bool(_known) and any(_index.spans(_encode(text) if isinstance(text, str) else text))


def mask(text: str) -> str:
    if not _known:
        return text
    data = _encode(text)
    spans = sorted(_index.spans(data))
    return _blank(data, spans) if spans else text


@contextmanager
def masking_echoes(sent: str) -> Iterator[None]:
    """A server's error may quote any piece of what it was sent. This masks pieces of secrets in such an error."""
    try:
        yield
    except Exception as error:
        source = _encode(sent)
        pieces = {
            source[at : at + _GRAM] for start, end in _index.spans(source) for at in range(start, end - _GRAM + 1)
        }
        if pieces:
            error.args = tuple(_blank_pieces(each, pieces) for each in error.args)
        raise


def _blank_pieces(value: Any, pieces: set[bytes]) -> Any:
    if not isinstance(value, str | bytes):
        return value
    data = _encode(value) if isinstance(value, str) else value
    return _blank(data, [(at, at + _GRAM) for at in range(len(data)) if data[at : at + _GRAM] in pieces])


def _blank(data: bytes, spans: list[tuple[int, int]]) -> str:
    kept, position = [], 0
    for start, end in spans:
        if start >= position:
            kept.append(data[position:start])
        position = max(position, end)
    return MASK.encode().join([*kept, data[position:]]).decode("utf-8", "replace")


def mask_value(value: Any) -> Any:
    """A copy of JSON-like data with the secrets in its text masked."""
    if isinstance(value, str):
        return mask(value)
    if isinstance(value, dict):
        return {mask_value(key): mask_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = map(mask_value, value)
        return list(items) if isinstance(value, list) else tuple(items)
    return value


def hide_sensitive(value: Any) -> Any:
    """A copy of JSON data without what it holds under sensitive names, such as a number or a very short password."""
    if isinstance(value, dict):
        return {name: MASK if is_sensitive(name) else hide_sensitive(item) for name, item in value.items()}
    return [hide_sensitive(item) for item in value] if isinstance(value, list) else value


def mask_variable(key: str, value: str) -> str:
    if is_sensitive(key):
        return MASK
    # JSON is read first, since masking its text could leave it unreadable.
    with suppress(ValueError, RecursionError):
        if (hidden := mask_value(hide_sensitive(data := json.loads(value)))) != data:
            value = json.dumps(hidden)
    return mask(value)


def masked_json(record: Any, to_json: Callable[[Any], str]) -> str:
    """`mask_record` as JSON in ASCII. One search of the whole text costs far less than one of each string."""
    text = to_json(record)
    return to_json(mask_record(record)) if holds_secret(text) else text


def mask_record(record: Any, mask_field: Callable[[str, Any], Any] | None = None) -> Any:
    """As `mask_value`, but a record's structure stays whole: its fields' names, states, ids and names made of ids.

    Only the engine's own fields are spared. A field of the same name in a conf or an XCom is masked.
    """
    if isinstance(record, list):
        return list(map(mask_record, record))
    if not isinstance(record, dict):
        return mask_value(record)
    ids = [value for name, value in record.items() if name in _ID_FIELDS and isinstance(value, str)]
    masked = {}
    for name, value in record.items():
        is_made_of_id = name in _NAME_FIELDS and any(f".{one}".endswith(f".{value}") for one in ids)
        if name in _ID_FIELDS or is_made_of_id or (name in _WORD_FIELDS and isinstance(value, str)):
            masked[name] = value
        elif name == "params" and isinstance(value, dict) and all(map(_is_param, value.values())):
            masked[name] = {param: _mask_param(about) for param, about in value.items()}
        else:
            masked[name] = (mask_field or _mask_field)(name, value)
    return masked


def _mask_field(name: str, value: Any) -> Any:
    return mask_record(value) if name in _RECORD_FIELDS else mask_value(value)


def _is_param(about: Any) -> bool:
    return isinstance(about, dict) and "required" in about and isinstance(about.get("schema"), dict)


def _mask_param(about: dict[str, Any]) -> dict[str, Any]:
    schema = {word: item if word in ("type", "format") else mask_value(item) for word, item in about["schema"].items()}
    return {name: mask_value(item) for name, item in about.items()} | {"schema": schema}
