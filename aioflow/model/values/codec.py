"""XCom, `conf` and signals as JSON, with tags for the types that JSON lacks. Nothing is pickled.

orjson would silently turn a tuple into a list, so a value is first surveyed, and only what JSON lacks is walked in
Python.
"""

import asyncio
import json
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from json.encoder import encode_basestring_ascii
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from aioflow.exceptions import UnstorableValue
from aioflow.model.runtime.pending import Pending, WouldBlock, force
from aioflow.model.values import json_text, large_text, stored_objects
from aioflow.model.values.large_text import LargeText, base64_of
from aioflow.model.values.value_size import (
    LARGE,
    MAX_DEPTH,
    PIECE,
    SCALARS,
    SMALL,
    SMALL_JSON,
    TAG,
    WITH_OBJECTS,
    survey,
)

MAX_BYTES = 256 * 2**20
# For a `conf`, a signal or an answer.
MAX_INPUT_BYTES = 16 * 2**20

_DECODED_TOGETHER = 256
# The standard library reads this much before the checks that orjson needs are done.
_SHORT_TEXT = 32
# A longer text is not decoded together with others.
_SMALL_TEXT = 2000
# `spell_out` gives a longer list a line for each so many items, under "#" and its length. Schemas 1 and 2 stored it so.
_LINE = 2000
# A list with fewer items is walked sooner than it is surveyed.
_WORTH_A_SURVEY = 8
_TEXT_KEYS, _CLASSES, _PLAIN_JSON, _NOTED, _HURRIED = 1, 2, 4, 8, 16
_NOTE = "noted"
_NOTED_TEXT = f'{{"{TAG}":"{_NOTE}"'
_IN_PIECES = f",{large_text.MARK}"
_TEXT = frozenset({str})
_BINARY = ("bytes", "dataframe")
_ALWAYS_STRICT = SCALARS - {float}
_passing_on = ContextVar("aioflow_passing_on", default=False)
_with_classes = ContextVar("aioflow_with_classes", default=False)
to_json = json_text.standard_dumps


class TooLargeToHurry(WouldBlock):
    """The value must be encoded in a thread."""


def encode(
    value: Any,
    as_in_airflow: bool = False,
    *,
    plain_json: bool = False,
    again: bool = False,
    note_classes: bool = False,
    limit: int = 0,
    binary: bool = False,
    hurried: bool = False,
) -> str:
    """Turn a value into stored text.

    In Airflow, dict keys become text, and Pydantic models and numpy numbers keep their classes. They also keep them
    when a value that was decoded is encoded `again`. A value is refused as soon as its text has passed the `limit`.
    With `plain_json`, tuples in its lists and dicts become lists, as in Airflow 2.
    With `note_classes`, models and Enums of text or numbers are plain data to all but `decode_with_classes`.
    With `binary` the text may be a `LargeText`, whose binary data the caller must keep.
    If `hurried`, a value that would hold up the loop raises `TooLargeToHurry`.
    """
    if type(value) is int and -(2**63) < value < 2**63:
        return str(value)
    size, limit = survey(value), limit or MAX_BYTES
    try:
        if size == SMALL_JSON:
            text = json_text.dumps(value)
        else:
            style = _TEXT_KEYS | _CLASSES if as_in_airflow else _CLASSES if again else _NOTED if note_classes else 0
            style |= _PLAIN_JSON * (plain_json and not isinstance(value, tuple)) | _HURRIED * hurried
            writer = large_text.Writer(value, limit, binary)
            text = writer.text(_fit(value, size, 0, style, writer))
    except large_text.TooLong:
        raise _too_large(limit) from None
    except UnstorableValue:
        raise
    except ValueError as error:
        raise UnstorableValue(f"This value cannot be stored: {error}. Pass it as text instead.") from None
    if len(text) > limit:
        raise _too_large(limit)
    return text


def join_items(texts: Mapping[str, str]) -> str:
    """The text of a dict, from those of its items, each of which it holds as it is. No key may be `TAG`."""
    if all(text[0] not in "#&" for text in texts.values()) and sum(map(len, texts.values())) < PIECE:
        return "{" + ",".join([f"{encode_basestring_ascii(key)}:{text}" for key, text in texts.items()]) + "}"
    if sum(map(len, texts.values())) > MAX_BYTES:
        raise _too_large(MAX_BYTES)
    writer = large_text.Writer(texts, MAX_BYTES)
    return writer.text(writer.shrink({key: writer.add_stored(text) for key, text in texts.items()}))


def spell_out(value: Any) -> str:
    """Text that is the same for equal values in every release, to take a digest of."""
    try:
        if type(value) is not list or len(value) <= _LINE:
            return to_json(_tag(value, 0, 0, None))
        lines = (spell_out(value[at : at + _LINE]) for at in range(0, len(value), _LINE))
        return "\n".join([f"#{len(value)}", *lines])
    except ValueError as error:
        raise UnstorableValue(str(error)) from None


def _too_large(limit: int) -> UnstorableValue:
    return UnstorableValue(
        f"This value is over the limit of {limit >> 20} MB. Write it to a file or a database, and pass its address."
    )


def decode(text: str, builders: large_text.Builders | None = None) -> Any:
    """Rebuild a value. Each call gives a fresh copy, so one reader cannot change what another sees."""
    first = text[0]
    if first == "#":
        return [item for line in text.split("\n")[1:] for item in decode(line)]
    if first == large_text.MARK:
        return large_text.Reader(text, decode).value()
    if len(text) > _SHORT_TEXT and TAG not in text:
        return json_text.loads(text)
    if builders:
        return json.loads(text, object_hook=partial(_untag_piece, builders))
    return _scan(text, 0)[0]


async def decode_in_turn(texts: Sequence[str], decode: Callable[[str], Any] = decode) -> list[Any]:
    """For the loop: texts that would hold it up are decoded in a thread."""
    values = (decode(text) for text in texts)
    return await asyncio.to_thread(list, values) if sum(map(len, texts)) > PIECE else list(values)


def decode_with_classes(text: str) -> Any:
    """As `decode`, and what was stored with `note_classes` gets its class back."""
    if len(text) < _SMALL_TEXT and "{" not in text:
        return decode(text)
    token = _with_classes.set(True)
    try:
        return decode(text)
    finally:
        _with_classes.reset(token)


@contextmanager
def passing_on() -> Iterator[None]:
    """What is decoded in this block is only to be encoded again, so users' objects are not built."""
    token = _passing_on.set(True)
    try:
        yield
    finally:
        _passing_on.reset(token)


def decode_each(texts: Sequence[str]) -> Iterator[Any]:
    """Rebuild many values, several times faster than one by one."""
    for at in range(0, len(texts), _DECODED_TOGETHER):
        some = texts[at : at + _DECODED_TOGETHER]
        # Large values are decoded only when they are reached.
        joined = f",{','.join(some)}" if max(map(len, some)) < _SMALL_TEXT else _IN_PIECES
        yield from map(decode, some) if _IN_PIECES in joined else decode(f"[{joined[1:]}]")


def decode_start(text: str) -> Any:
    """As `decode`, but of each long list, dict or text only the first piece."""
    if text[0] == large_text.MARK:
        return large_text.Reader(text, decode, most_pieces=1).value()
    return decode(text.split("\n", 2)[1] if text[0] == "#" else text)


def plain(value: Any) -> Any:
    """Reduce a decoded value to strict JSON, for display: a tuple becomes a list, and a date its ISO text."""
    kind = type(value)
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, float) and value - value != 0:
        return str(value)
    if kind in SCALARS:
        return value
    if kind is dict or isinstance(value, Mapping):
        return {
            key if type(key) is str else _key_text(key): item if type(item) in _ALWAYS_STRICT else plain(item)
            for key, item in value.items()
        }
    if isinstance(value, (list, tuple, set, frozenset)):
        return [item if type(item) in _ALWAYS_STRICT else plain(item) for item in value]
    if isinstance(value, (date, time)):
        return value.isoformat()
    if isinstance(value, bytes):
        return b64encode(value).decode()
    parts = stored_objects.with_class(value)
    if parts is not None:
        return plain(parts[1][1])
    fields = stored_objects.fields_of(value)
    return str(value) if fields is None else plain(fields)


def may_have_items(text: str) -> bool:
    """False for what was plain text or a number, an Enum of those included."""
    if text[0] == large_text.MARK:
        return not large_text.is_string(text)
    return text[0] in "#[{" and not (text.startswith(_NOTED_TEXT) and type(decode(text)) in SCALARS)


def _fit(value: Any, size: int, depth: int, style: int, writer: large_text.Writer) -> Any:
    """As `_tag`, with what is large moved to the writer. `size` is its survey, which for plain data is all the work."""
    if size == SMALL_JSON:
        return value
    if size == LARGE and style & _HURRIED:
        raise TooLargeToHurry
    if size == LARGE and (type(value) is list or isinstance(value, dict)) and len(value) > 1 and depth < MAX_DEPTH:
        return writer.add_pieces(value, partial(_fit, depth=depth, style=style, writer=writer))
    data = _tag(value, depth, style, writer, _tag_any_size if size == LARGE else _tag)
    return data if size == SMALL else writer.shrink(data)


def _tag_any_size(value: Any, depth: int, style: int, writer: large_text.Writer | None) -> Any:
    if writer is None or (size := survey(value, depth)) == WITH_OBJECTS:
        return _tag(value, depth, style, writer)
    return _fit(value, size, depth, style, writer)


def _tag(
    value: Any, depth: int, style: int, writer: large_text.Writer | None, inner: Callable[..., Any] | None = None
) -> Any:
    """The same value in JSON's own types. Its parts go to `inner`, if they may be large."""
    kind, inner = type(value), inner or _tag
    if kind in SCALARS:
        return value
    if depth >= MAX_DEPTH:
        raise UnstorableValue(f"This value is nested more than {MAX_DEPTH} deep, or contains itself. Flatten it.")
    if kind is list:
        if SCALARS.issuperset(map(type, value)):
            return value
        if inner is _tag and len(value) >= _WORTH_A_SURVEY and survey(value, depth) == SMALL_JSON:
            return value
        return [item if type(item) in SCALARS else inner(item, depth + 1, style, writer) for item in value]
    depth += 1
    if kind not in _PARTS and not isinstance(value, dict) and isinstance(value, Mapping):
        return _tag_any_size(dict(value.items()), depth - 1, style, writer)
    if isinstance(value, dict):
        if style & _TEXT_KEYS:
            value = {_airflow_key(key, style): item for key, item in value.items()}
        if TAG not in value and _TEXT.issuperset(map(type, value)):
            if kind is dict and SCALARS.issuperset(map(type, value.values())):
                return value
            return {
                key: item if type(item) in SCALARS else inner(item, depth, style, writer) for key, item in value.items()
            }
        of_keys = style & (_CLASSES | _NOTED)
        pairs = [[_tag(key, depth, of_keys, None), inner(item, depth, style, writer)] for key, item in value.items()]
        return {TAG: "dict", "value": pairs}
    if style & _PLAIN_JSON and isinstance(value, tuple):
        return inner(list(value), depth, style, writer)
    if kind in _PARTS:
        name, content = _PARTS[kind](value)
    elif style & _NOTED and (noted := stored_objects.with_note(value)):
        return {TAG: _NOTE, "value": _tag_any_size(noted, depth, style & _HURRIED, writer)}
    elif style & _HURRIED and stored_objects.is_frame(value):
        raise TooLargeToHurry
    elif style & (_CLASSES | _NOTED) and isinstance(value, Enum) and not isinstance(value, tuple(_PARTS)):
        name, content = stored_objects.enum_parts(value)
    else:
        name, content = (style & _CLASSES and stored_objects.with_class(value)) or _take_apart(value)
        inner = _tag_any_size
    if type(content) is bytes and name in _BINARY:
        return {TAG: name, "value": base64_of(content) if writer is None else writer.add_binary(content)}
    if type(content) is not str:
        content = inner(content, depth, style & ~_PLAIN_JSON if name else style, writer)
    return {TAG: name, "value": content} if name else content


def _take_apart(value: Any) -> tuple[str, Any]:
    """Give a tag and simpler content. With an empty tag, the content stands for the value."""
    for base in value.__class__.__mro__:
        if base in _PARTS:
            return _PARTS[base](value)
    if isinstance(value, Sequence):
        return "", list(value)
    kind = type(value)
    if (parts := stored_objects.take_apart(value)) is not None:
        return parts
    if kind is Pending:
        return "", force(value)
    if hasattr(kind, "model_dump"):
        return "", value.model_dump(mode="json", by_alias=True)
    if kind.__module__ == "numpy" and getattr(value, "ndim", None) == 0 and type(value.item()) in SCALARS:
        return "", value.item()
    hint = "Pass its .value instead." if isinstance(value, Enum) else "Convert it to a dict, a list, text or a number."
    raise UnstorableValue(f"A value of type {kind.__module__}.{kind.__qualname__} cannot be stored. {hint}")


def _datetime_parts(value: datetime) -> tuple[str, Any]:
    if value != value:
        # pandas' NaT, whose text no date can be read from.
        return "", None
    zone = getattr(value.tzinfo, "key", None)
    return "pendulum" if hasattr(value, "in_timezone") else "datetime", [value.isoformat(), zone]


_PARTS: dict[type, Callable[[Any], tuple[str, Any]]] = {
    str: lambda value: ("", str.__str__(value)),
    int: lambda value: ("", int.__int__(value)),
    float: lambda value: ("", float.__float__(value)),
    tuple: lambda value: ("tuple", list(value)),
    set: lambda value: ("set", list(value)),
    frozenset: lambda value: ("frozenset", list(value)),
    datetime: _datetime_parts,
    date: lambda value: ("date", value.isoformat()),
    time: lambda value: ("time", value.isoformat()),
    timedelta: lambda value: ("timedelta", [value // timedelta(seconds=1), timedelta.microseconds.__get__(value)]),
    bytes: lambda value: ("bytes", bytes.__bytes__(value)),
    bytearray: lambda value: ("bytes", bytes(value)),
    memoryview: lambda value: ("bytes", bytes(value)),
    LargeText: lambda value: ("", large_text.whole(value)),
    Decimal: lambda value: ("decimal", str(value)),
    UUID: lambda value: ("uuid", str(value)),
}


def _key_text(key: Any) -> str:
    if isinstance(key, str):
        return str.__str__(key)
    return json.dumps(key) if type(key) in SCALARS else str(plain(key))


def _airflow_key(key: Any, style: int) -> str:
    return str(key) if (key is None or type(key) is bool) and not style & _PLAIN_JSON else _key_text(key)


def _datetime(parts: list[Any]) -> datetime:
    moment = datetime.fromisoformat(parts[0])
    return moment.astimezone(ZoneInfo(parts[1])) if parts[1] else moment


def _pendulum(parts: list[Any]) -> datetime:
    import pendulum

    return pendulum.instance(_datetime(parts), tz=None)


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "dict": dict,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "datetime": _datetime,
    "pendulum": _pendulum,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "timedelta": lambda parts: timedelta(seconds=parts[0], microseconds=parts[1]),
    "bytes": stored_objects.binary_content,
    "decimal": Decimal,
    "uuid": UUID,
    _NOTE: lambda parts: stored_objects.from_note(*parts) if _with_classes.get() else parts[1],
    **stored_objects.BUILDERS,
}


def _untag(found: dict[str, Any]) -> Any:
    if TAG not in found:
        return found
    if found[TAG] in stored_objects.BUILDERS and _passing_on.get():
        return stored_objects.Unbuilt(found[TAG], found["value"])
    return _BUILDERS[found[TAG]](found["value"])


def _untag_piece(builders: large_text.Builders, found: dict[str, Any]) -> Any:
    return builders[found[TAG]](found["value"]) if found.get(TAG) in builders else _untag(found)


_scan: Callable[[str, int], tuple[Any, int]] = json.JSONDecoder(object_hook=_untag).scan_once  # type: ignore[attr-defined]
