"""A short digest of a value that is the same in every process, to tell whether an input has changed."""

import json
import re
from hashlib import blake2b
from typing import Any

from aioflow.exceptions import UnstorableValue
from aioflow.model.values import codec

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def fingerprint(value: Any) -> str:
    try:
        text = _to_json(value)
    except (TypeError, ValueError, RecursionError):
        # Keys that JSON cannot sort, or a value that contains itself.
        text = str(_stand_in(value))
    return blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def _stand_in(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        # Their order differs between processes.
        return sorted(map(fingerprint, value))
    if hasattr(type(value), "written_form"):
        return value.written_form()
    try:
        return codec.spell_out(value)
    except UnstorableValue:
        return _ADDRESS.sub("", repr(value))


_to_json = json.JSONEncoder(default=_stand_in, sort_keys=True).encode
