"""Whether a value is large, and whether it needs tags, found without making its text."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from gc import get_referents
from itertools import chain, compress
from operator import length_hint
from typing import Any
from uuid import UUID

MAX_DEPTH = 100
TAG = "__aioflow__"
SCALARS = frozenset({int, float, str, bool, type(None)})
# About how many characters one call into C may write or read. No other thread runs meanwhile.
PIECE = 2**18
# About how many characters a tag adds. Making one also takes as long as writing many does.
_TAGGED = 64

_SHORT = frozenset({int, float, bool, type(None), date, datetime, time, timedelta, Decimal, UUID})
_NO_DICTS = SCALARS | {list}
_JSON = _NO_DICTS | {dict}
_TEXTS = (str, bytes, bytearray)
_CONTAINERS = (dict, list, tuple, set, frozenset)
_SIZED = _TEXTS + _CONTAINERS
_ONLY_TEXT, _ONLY_DICTS = frozenset({str}), frozenset({dict})
_flatten = chain.from_iterable
_is_dict = dict.__instancecheck__

LARGE, WITH_OBJECTS, SMALL, SMALL_JSON = range(4)
"""A value `WITH_OBJECTS` is small but for what is inside those. One that is `SMALL` needs tags."""


def survey(value: Any, depth: int = 0) -> int:
    """Whether a value is small enough for one piece and, if so, whether JSON holds it with no tags.

    It takes a whole level at a time, so that the work for each item is done in C.
    """
    level, room, verdict = [value], PIECE, SMALL_JSON
    dicts: list[Any] = []
    for _ in range(depth, MAX_DEPTH):
        kinds = set(map(type, level))
        if not kinds <= _JSON:
            sized = {kind for kind in kinds if issubclass(kind, _SIZED)}
            verdict = min(verdict, SMALL if kinds - sized <= _SHORT else WITH_OBJECTS)
            types = list(map(type, level))
            room -= _TAGGED * (len(types) - sum(map(_JSON.__contains__, types)))
            level = list(compress(level, map(sized.__contains__, types)))
        room -= sum(map(length_hint, level), 8 * len(level))
        if room < 0:
            return LARGE
        if kinds <= SCALARS:
            break
        if not kinds <= _NO_DICTS:
            dicts += level if kinds == _ONLY_DICTS else filter(_is_dict, level)
        # The items of all its lists and the values of all its dicts, with any keys that are not plain text.
        level = get_referents(*level)
    else:
        return WITH_OBJECTS
    if not dicts or not (keys := set().union(*dicts)):
        return verdict
    if TAG in keys or not _ONLY_TEXT.issuperset(map(type, keys)):
        verdict = min(verdict, SMALL)
    elif (longest := max(map(len, keys))) < 64:
        # Only when some key is long is it worth finding out how often.
        return LARGE if longest * sum(map(len, dicts)) > room else verdict
    return LARGE if sum(map(length_hint, _flatten(dicts))) > room else verdict


def least_size(value: Any, enough: int, levels: int, known: dict[int, int]) -> int:
    """It stops counting past `enough`, and looks only so many levels deep. `known` holds the parts seen so far."""
    if not isinstance(value, _CONTAINERS):
        return len(value) if isinstance(value, _TEXTS) else 0
    size = known.get(name := id(value))
    if size is None and levels:
        known[name] = 0
        size = 2 * len(value)
        for part in () if size > enough else chain(value, value.values()) if isinstance(value, dict) else value:
            if type(part) is str:
                size += len(part)
            elif type(part) not in _SHORT:
                size += least_size(part, enough, levels - 1, known)
                if size > enough:
                    break
        known[name] = size
    return size or 0
