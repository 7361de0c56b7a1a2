"""The digest by which a replay knows a call. Equal arguments must give the same one in every process."""

import json
from collections.abc import Mapping
from enum import Enum
from hashlib import blake2b
from typing import Any

from aioflow.exceptions import UnstorableValue
from aioflow.model.values import codec, stored_objects


def digest_of(*parts: Any) -> str:
    return blake2b(_text(parts).encode(errors="surrogatepass"), digest_size=8).hexdigest()


def _text(value: Any) -> str:
    try:
        return _to_json(value)
    except TypeError:
        # Some dict in it has keys that JSON does not take, or cannot sort.
        if isinstance(value, dict):
            return f"{{{','.join(sorted(map(_text, value.items())))}}}"
        return f"[{','.join(map(_text, value if isinstance(value, list | tuple) else _parts(value)))}]"


def _parts(value: Any) -> list[Any]:
    """Objects are opened here, since their stored form lists a set in an order that differs between processes."""
    kind = type(value)
    if isinstance(value, set | frozenset):
        return ["set", sorted(map(_text, value))]
    if not hasattr(kind, "serialize") and (fields := stored_objects.fields_of(value)) is not None:
        return [kind.__name__, fields]
    if hasattr(kind, "model_dump") and not hasattr(kind, "serialize"):
        return [kind.__name__, _as_stored(value, value.model_dump(mode="json", by_alias=False))]
    if isinstance(value, Enum):
        return [kind.__name__, value.name]
    if isinstance(value, Mapping):
        return ["mapping", dict(value)]
    try:
        return [codec.spell_out(value)]
    except UnstorableValue:
        return [codec.encode(value, note_classes=True)]


def _as_stored(value: Any, dumped: Any) -> Any:
    """A model's JSON, with the lists that stand for sets in order."""
    if isinstance(value, set | frozenset) and isinstance(dumped, list):
        return sorted(map(_text, dumped))
    if hasattr(type(value), "model_dump") and hasattr(value, "root"):
        return _as_stored(value.root, dumped)
    if isinstance(value, list | tuple) and isinstance(dumped, list) and len(value) == len(dumped):
        return list(map(_as_stored, value, dumped))
    if isinstance(value, dict) and isinstance(dumped, dict) and len(value) == len(dumped):
        return dict(zip(dumped, map(_as_stored, value.values(), dumped.values()), strict=True))
    if isinstance(dumped, dict):
        return {name: _as_stored(getattr(value, name, None), part) for name, part in dumped.items()}
    return dumped


_to_json = json.JSONEncoder(default=_parts, sort_keys=True).encode
