"""How long a value's text must be, found without making it.

A small value can spell out to gigabytes by holding one part many times, as YAML's aliases do.
"""

from datetime import date, datetime
from decimal import Decimal
from itertools import chain
from operator import length_hint
from typing import Any

MAX_DEPTH = 100
TAG = "__aioflow__"
SCALARS = frozenset({int, float, str, bool, type(None)})
# About how many characters one call into C may write or read. No other thread runs meanwhile.
PIECE = 2**18

_TEXTS = (str, bytes, bytearray)
_LISTS = (list, tuple, set, frozenset)
_CONTAINERS = (dict, *_LISTS)
_SHORT = frozenset({int, float, bool, type(None), date, datetime, Decimal})
_NO_DICTS = SCALARS | {list}
_JSON = _NO_DICTS | {dict}
_SIZED = _TEXTS + _CONTAINERS
_ONLY_TEXT, _ONLY_DICTS = frozenset({str}), frozenset({dict})
_flatten = chain.from_iterable

LARGE, SMALL, SMALL_JSON = range(3)


def survey(value: Any, depth: int = 0) -> int:
    """Whether a value is small enough for one piece and, if so, whether JSON holds it with no tags.

    It takes a whole level at a time, so that the work for each item is done in C. Objects count as small.
    """
    level, room, verdict = [value], PIECE, SMALL_JSON
    for _ in range(depth, MAX_DEPTH):
        kinds = set(map(type, level))
        if not kinds <= _JSON:
            verdict, level = SMALL, [each for each in level if isinstance(each, _SIZED)]
        room -= sum(map(length_hint, level), 8 * len(level))
        if room < 0:
            return LARGE
        if kinds <= SCALARS:
            return verdict
        dicts, lists = level, []
        if kinds != _ONLY_DICTS:
            lists = [each for each in level if type(each) not in SCALARS and isinstance(each, _LISTS)]
            dicts = [] if kinds <= _NO_DICTS else [each for each in level if isinstance(each, dict)]
        keys = set().union(*dicts)
        if TAG in keys or not _ONLY_TEXT.issuperset(map(type, keys)):
            verdict = SMALL
            lists += dicts
        elif keys:
            # Only when some key is long is it worth finding out how often.
            longest = max(map(len, keys))
            room -= longest * sum(map(len, dicts)) if longest < 64 else sum(map(len, _flatten(dicts)))
        level = [*_flatten(map(dict.values, dicts)), *_flatten(lists)]
    return SMALL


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
