"""JSON in ASCII, by orjson wherever that gives what the standard library would."""

import json
from typing import Any

import orjson

standard_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_MAY_PASS_64_BITS = b"0" * 19


def dumps(data: Any) -> str:
    """`data` holds only JSON's own types. orjson refuses huge integers and surrogates, and writes NaN as null."""
    try:
        text = orjson.dumps(data)
    except TypeError:
        return standard_dumps(data)
    if not text.isascii() or (b"null" in text and orjson.loads(text) != data):
        return standard_dumps(data)
    return text.decode()


def loads(text: str) -> Any:
    """orjson refuses NaN and surrogates, and reads a huge integer as a float."""
    if _MAY_PASS_64_BITS not in text.encode().translate(_DIGITS_TO_ZERO):
        try:
            return orjson.loads(text)
        except ValueError:
            pass
    return json.loads(text)
