"""The digest by which a replay knows a call. Equal arguments must give the same one in every process, and no others."""

import json
from collections.abc import Mapping
from enum import Enum
from hashlib import blake2b
from typing import Any

from aioflow.exceptions import UnstorableValue
from aioflow.model.values import codec, stored_objects
from aioflow.model.values.value_size import TAG

_SCALARS = frozenset({str, int, float, bool, type(None)})


def digest_of(*parts: Any) -> str:
    """Of values that are stored as plain JSON. Any other must first be made `exact`."""
    return blake2b(_to_json(parts).encode(), digest_size=8).hexdigest()


def exact(value: Any) -> Any:
    """JSON that keeps a value's types. Its stored form will not do, since that has sets and dicts in any order."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is list:
        return list(map(exact, value))
    if kind is dict and TAG not in value and all(type(key) is str for key in value):
        return {key: exact(part) for key, part in value.items()}
    return {TAG: [kind.__name__, _contents(value)]}


def _contents(value: Any) -> Any:
    kind = type(value)
    if not hasattr(kind, "serialize"):
        if isinstance(value, Enum):
            return [value.name or exact(value.value)]
        if (fields := stored_objects.fields_of(value)) is not None:
            return exact(fields)
        if hasattr(kind, "model_dump"):
            return _as_stored(value, value.model_dump(mode="json", by_alias=False))
        if isinstance(value, set | frozenset | Mapping):
            members = value.items() if isinstance(value, Mapping) else value
            return sorted(_to_json(exact(member)) for member in members)
        if isinstance(value, list | tuple):
            return list(map(exact, value))
    try:
        return codec.spell_out(value)
    except UnstorableValue:
        return codec.encode(value, note_classes=True)


def _as_stored(value: Any, dumped: Any) -> Any:
    """A model's JSON, with the lists that stand for sets in order."""
    if isinstance(value, set | frozenset) and isinstance(dumped, list):
        return sorted(map(_to_json, dumped))
    if hasattr(type(value), "model_dump") and hasattr(value, "root"):
        return _as_stored(value.root, dumped)
    if isinstance(value, list | tuple) and isinstance(dumped, list) and len(value) == len(dumped):
        return list(map(_as_stored, value, dumped))
    if isinstance(value, dict) and isinstance(dumped, dict) and len(value) == len(dumped):
        return dict(zip(dumped, map(_as_stored, value.values(), dumped.values()), strict=True))
    if isinstance(dumped, dict):
        return {name: _as_stored(getattr(value, name, None), part) for name, part in dumped.items()}
    return dumped


_to_json = json.JSONEncoder(default=exact, sort_keys=True).encode
