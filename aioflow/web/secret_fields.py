"""Showing a setting's field without its secrets, and putting back those that an edit leaves unchanged.

JSON is never parsed and written again, which would respell its numbers and accents. Only its secrets are cut out of
the text, or put back into it. A secret's place is a JSON pointer that begins with the field, such as /extra/token.
"""

import json
import re
from collections.abc import Collection, Generator
from contextlib import suppress
from typing import NamedTuple

from aioflow.exceptions import InvalidRequest
from aioflow.secrets.masking import MASK, holds_secret, is_sensitive, mask, mask_variable

_BETWEEN = re.compile(r"[\s,:]*")
_read = json.JSONDecoder().raw_decode


class _Member(NamedTuple):
    place: str
    name: str | None
    """None in a list."""
    start: int
    end: int


class Shown(NamedTuple):
    text: str
    secrets: dict[str, str]
    """By place, the text that was cut out."""


def shown(field: str, text: str, is_secret: bool = False) -> Shown:
    whole = MASK if is_secret else mask_variable("", text)
    if whole == text and not is_secret:
        return Shown(text, {})
    members = [] if is_secret else _members(field, text)
    secrets, pieces = {}, []
    end = 0
    for member in members:
        if member.start >= end and (hidden := _hidden(member, text[member.start : member.end])):
            secrets[member.place], end = text[member.start : member.end], member.end
            pieces.append((member, hidden))
    masked = _spliced(text, pieces)
    is_ambiguous = len({member.place for member in members}) < len(members)
    if not secrets or is_ambiguous or holds_secret(masked) or any(holds_secret(one.name or "") for one in members):
        return Shown(whole, {f"/{field}": text})
    return Shown(masked, secrets)


def restored(field: str, typed: str | None, old: Shown, unchanged: Collection[str] | None) -> str | None:
    """What was typed, with the secrets that are `unchanged`. If that is None, they are those that repeat `old`."""
    if not old.secrets:
        if typed != old.text:
            refuse_masked(field, typed)
        return typed
    if (whole := f"/{field}") in old.secrets:
        if typed == old.text if unchanged is None else whole in unchanged:
            if typed not in (None, "", old.text):
                raise _refusal(field, "It has a new value, but its secret is marked as unchanged. Choose one.")
            return old.secrets[whole]
        is_exact = unchanged is not None and old.text == MASK
        if typed and (not typed.strip("* \n") or (MASK in typed and not is_exact)):
            raise _still_masked(field)
        return typed
    typed = typed or ""
    before = {member.place: old.text[member.start : member.end] for member in _members(field, old.text)}
    members = _members(field, typed)
    now = {member.place: typed[member.start : member.end] for member in members}
    kept = {place for place in old.secrets if _same(now.get(place), before[place])}
    if unchanged is not None:
        if lost := set(unchanged).intersection(old.secrets) - kept:
            what = f"The secret at {min(lost).removeprefix(f'{whole}/')} is marked as unchanged, but"
            cause = "it was renamed, removed or typed over" if members else "this is no longer JSON"
            raise _refusal(field, f"{what} {cause}. Put it back as it was, or unmark it and write it out in full.")
        kept &= set(unchanged)
    items = {place: text for place, text in before.items() if place.rpartition("/")[2].isdecimal()}
    for place, text in items.items():
        has_moved = not _same(now.get(place), text) and any(_same(now.get(place), other) for other in items.values())
        if has_moved and any(secret.startswith(f"{place}/") for secret in kept):
            raise _refusal(field, "Items of a list have moved, and their secrets cannot follow. Write those in full.")
    rest = _spliced(typed, [(member, "") for member in members if member.place in kept])
    # Asterisks that were the user's own may stay.
    own = _spliced(old.text, [(member, "") for member in _members(field, old.text) if member.place in old.secrets])
    if any(len(re.findall(stars, rest)) > len(re.findall(stars, own)) for stars in (r"\*{3}", r'"\*+"')):
        raise _still_masked(field)
    return _spliced(typed, [(member, old.secrets[member.place]) for member in members if member.place in kept]) or None


def refuse_masked(field: str, typed: str | None) -> None:
    """A copy of another setting, as it was shown, would store asterisks in place of that one's secrets."""
    text = typed or ""
    named = (text[one.start : one.end] for one in _members(field, text) if one.name and is_sensitive(one.name))
    if text == MASK or json.dumps(MASK) in named:
        raise _still_masked(field)


def _same(first: str | None, second: str) -> bool:
    return first is not None and json.dumps(json.loads(first)) == json.dumps(json.loads(second))


def _hidden(member: _Member, text: str) -> str | None:
    if member.name is not None and is_sensitive(member.name):
        return json.dumps(MASK)
    value = None if text[0] in "{[" else json.loads(text) if text[0] == '"' else text
    return json.dumps(mask(value), ensure_ascii=False) if value and holds_secret(value) else None


def _members(field: str, text: str) -> list[_Member]:
    """All the values in a JSON object or list, each before what it holds. Other text has none."""
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(text), dict | list):
            found = _inside(text, len(text) - len(text.lstrip()), f"/{field}")
            return sorted(found, key=lambda member: member.start)
    return []


def _inside(text: str, at: int, place: str) -> Generator[_Member, None, int]:
    """Returns where the value that begins at `at` ends."""
    if text[at] not in "{[":
        return _read(text, at)[1]
    is_object, at, index = text[at] == "{", at + 1, 0
    while text[at := _skip(text, at)] not in "}]":
        name = None
        if is_object:
            name, at = _read(text, at)
        inner = f"{place}/{index if name is None else name.replace('~', '~0').replace('/', '~1')}"
        start = _skip(text, at)
        at, index = (yield from _inside(text, start, inner)), index + 1
        yield _Member(inner, name, start, at)
    return at + 1


def _skip(text: str, at: int) -> int:
    return found.end() if (found := _BETWEEN.match(text, at)) else at


def _spliced(text: str, pieces: list[tuple[_Member, str]]) -> str:
    parts: list[str] = []
    at = 0
    for member, piece in pieces:
        parts += text[at : member.start], piece
        at = member.end
    return "".join([*parts, text[at:]])


def _still_masked(field: str) -> InvalidRequest:
    return _refusal(field, "The new value still has asterisks where a secret was. Write it out in full.")


def _refusal(field: str, problem: str) -> InvalidRequest:
    return InvalidRequest(f"body.{field}: {problem} Nothing was changed.")
