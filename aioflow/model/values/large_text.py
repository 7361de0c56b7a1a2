"""The stored text of a large value: JSON in pieces, and binary data beside it.

One call into C holds up every thread, so a large value is written and read a piece at a time. Its text is

    &<length of head>,<length of body>,<id>=<size>,...:<head><body>

The head is JSON in which a tag stands for each long list, dict or text, and names the spans of the body that hold it.
A span of a list or a dict also has its number of items, so that a mapping reads only the piece that it needs.
Each id and size is of some binary data, which is not in the text, but beside it: in memory on a `LargeText`, and in the
store in a binary column. Where there is no room for that, `whole` appends it in base64.
"""

import asyncio
import os
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any, TypeVar

from aioflow.model.values import json_text
from aioflow.model.values.value_size import LARGE, MAX_DEPTH, PIECE, SMALL_JSON, TAG, least_size, survey
from aioflow.secrets import masking

T = TypeVar("T")

MARK = "&"
_LONG = f'{{"{TAG}":"long '
_LONG_TEXT, _LONG_LIST = f'{_LONG}text"', f'{_LONG}list"'
# Fewer bytes than this cost less in base64 than beside the text.
_LEAST_BINARY = 4096


class LargeText(str):
    """Its length counts its binary data, since lengths are what the engine budgets memory by."""

    binary: Mapping[str, bytes] = {}

    def __len__(self) -> int:
        return super().__len__() + sum(map(len, self.binary.values()))

    def __reduce__(self) -> tuple[Any, ...]:
        return LargeText, (str.__str__(self),), {"binary": self.binary}


def binary_of(text: str) -> Mapping[str, bytes]:
    return text.binary if type(text) is LargeText else {}


def whole(text: str) -> str:
    """Plain text that decodes to the same value."""
    return "".join([text, *map(base64_of, binary_of(text).values())])


def base64_of(data: bytes) -> str:
    return "".join([b64encode(data[at : at + 3 * PIECE]).decode() for at in range(0, len(data), 3 * PIECE)])


def holds_secret(text: str) -> bool:
    return masking.holds_secret(text) or any(map(masking.holds_secret, binary_of(text).values()))


async def off_loop_if_large(size: int, function: Callable[..., T], *args: Any) -> T:
    """Call a function that passes over so many bytes. Commits wait for it, so it never queues in the host's pool."""
    if size <= PIECE:
        return function(*args)
    thread = ThreadPoolExecutor(1, "aioflow value")
    called = thread.submit(function, *args)
    thread.shutdown(wait=False)
    return await asyncio.wrap_future(called)


def join_binary(texts: Iterable[str]) -> bytes:
    """The binary data of some texts, for one column. What several of them share is there once."""
    return b"".join({name: data for text in texts for name, data in binary_of(text).items()}.values())


def attach_binary(texts: Mapping[str, str], joined: bytes) -> dict[str, str]:
    """Undo `join_binary`, given the texts in the same order."""
    attached, found, at = dict(texts), dict[str, bytes](), 0
    for key, text in texts.items():
        if text[0] == MARK and (layout := _Layout(text)).sizes and layout.end == len(text):
            for name, size in layout.sizes.items():
                if name not in found:
                    found[name], at = joined[at : at + size], at + size
            attached[key] = large = LargeText(text)
            large.binary = {name: found[name] for name in layout.sizes}
    return attached


def has_tags(text: str) -> bool:
    """Whether a value needs any besides those that only say where its pieces are."""
    return TAG in text and (text[0] != MARK or text.count(TAG) > text.count(_LONG))


def is_string(text: str) -> bool:
    return text.startswith(_LONG_TEXT, _Layout(text).head)


class _Layout:
    def __init__(self, text: str) -> None:
        self.head = text.index(":") + 1
        head, body, *binary = text[1 : self.head - 1].split(",")
        self.body = self.head + int(head)
        self.end = self.body + int(body)
        self.sizes = {name: int(size) for name, _, size in (each.partition("=") for each in binary)}

    @cached_property
    def in_base64(self) -> dict[str, tuple[int, int]]:
        """Where `whole` has put each piece of binary data."""
        ends = accumulate(((size + 2) // 3 * 4 for size in self.sizes.values()), initial=self.end)
        return dict(zip(self.sizes, pairwise(ends), strict=True))


class TooLong(Exception):
    """A `Writer` has passed its limit."""


class Writer:
    """Gathers the body and binary data of one value. Its methods give the JSON that stands for what they took."""

    def __init__(self, value: Any, limit: int, keeps_binary: bool = True) -> None:
        self._value, self._limit = value, limit
        self._large_parts: dict[int, Any] = {}
        self._body: list[str] = []
        self._length = 0
        self._room = limit
        self._keeps_binary = keeps_binary
        self.binary: dict[str, bytes] = {}

    def add_binary(self, data: bytes) -> Any:
        self._take_room(len(data))
        if not self._keeps_binary or len(data) < _LEAST_BINARY:
            return base64_of(data)
        # With a random id, two texts are equal only if their data is.
        self.binary[name := os.urandom(8).hex()] = data
        return {TAG: "binary", "value": name}

    def add_stored(self, text: str) -> dict[str, Any]:
        self.binary |= binary_of(text)
        return {TAG: "stored", "value": self._append(text)}

    def add_pieces(self, whole: list[Any] | dict[Any, Any], as_json: Callable[[Any, int], Any]) -> dict[str, Any]:
        """`as_json` gets each piece that needs tags or is large, with its survey. A large one has just one item."""
        self._refuse_repeats(whole)
        kind = list if type(whole) is list else dict
        items = whole if isinstance(whole, list) else list(whole.items())
        spans, at, count = [], 0, 1024
        while at < len(items):
            piece = kind(items[at : at + count])
            if (size := survey(piece)) == LARGE and len(piece) > 1:
                count = len(piece) // 2
                continue
            data = piece if size == SMALL_JSON else as_json(piece, size)
            spans.append([*self._append(json_text.dumps(data)), len(piece)])
            at, count = at + len(piece), count + count // 16 + 1
        return {TAG: f"long {kind.__name__}", "value": spans}

    def shrink(self, data: Any) -> Any:
        """JSON's own types, with what is large among them moved to the body."""
        if survey(data) != LARGE:
            return data
        if type(data) is str:
            # With no quotes between them, so that a search finds a secret that lies across two.
            spans = [self._append(json_text.dumps(part)[1:-1]) for part in _slices(data)]
            return {TAG: "long text", "value": spans}
        if type(data) is dict and (TAG in data or len(data) == 1):
            return {key: self.shrink(item) for key, item in data.items()}
        return [self.shrink(data[0])] if len(data) == 1 else self.add_pieces(data, lambda piece, _: self.shrink(piece))

    def text(self, data: Any) -> str:
        """`data` has only JSON's own types, and is not large."""
        head = json_text.dumps(data)
        if not self._body and not self.binary:
            return head
        sizes = "".join(f",{name}={len(data)}" for name, data in self.binary.items())
        text = "".join([f"{MARK}{len(head)},{self._length}{sizes}:", head, *self._body])
        if self.binary:
            text = LargeText(text)
            text.binary = self.binary
        return text

    def _refuse_repeats(self, part: Any) -> None:
        """A small value can spell out to gigabytes by holding one part many times, as YAML's aliases do.

        Counting that takes longer than writing most values, so it is done only once a large part has come twice.
        """
        if id(part) in self._large_parts:
            value, self._value = self._value, None
            if least_size(value, self._limit, MAX_DEPTH, {}) > self._limit:
                raise TooLong
        self._large_parts[id(part)] = part

    def _append(self, text: str) -> list[int]:
        self._take_room(len(text))
        self._body.append(text)
        start, self._length = self._length, self._length + str.__len__(text)
        return [start, self._length]

    def _take_room(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise TooLong


def _slices(text: str) -> Iterator[str]:
    """JSON reads two surrogates in a row as one character, so no cut lies between them."""
    at = 0
    while part := text[at : at + PIECE]:
        if len(part) > 1 and "\ud800" <= part[-1] < "\udc00":
            part = part[:-1]
        yield part
        at += len(part)


Builders = Mapping[str, Callable[[Any], Any]]


class Reader:
    """`parse` reads JSON, and builds the tags that it is given besides its own."""

    def __init__(
        self,
        text: str,
        parse: Callable[[str, Builders], Any],
        binary: Callable[[str], bytes] | None = None,
        most_pieces: int | None = None,
    ) -> None:
        self._text, self._parse, self._most_pieces = text, parse, most_pieces
        self._layout = _Layout(text)
        self._outer_binary = binary

    def value(self) -> Any:
        return self._parse(self._head, self._builders())

    def spans_of_list(self) -> list[list[int]]:
        """Empty unless the value is a list in pieces."""
        if not self._text.startswith(_LONG_LIST, self._layout.head):
            return []
        spans: list[list[int]] = self._parse(self._head, {**self._builders(), "long list": list})
        return spans if len(spans[0]) > 2 else []

    def piece(self, span: list[int]) -> Any:
        return self._parse(self._cut(span), self._builders())

    @property
    def _head(self) -> str:
        return self._text[self._layout.head : self._layout.body]

    def _builders(self) -> Builders:
        """They are not kept, since the cycle would hold the text until the next full collection."""
        most = self._most_pieces
        return {
            "binary": self._binary,
            "stored": self._stored,
            "long text": lambda spans: "".join([json_text.loads(f'"{self._cut(span)}"') for span in spans[:most]]),
            "long list": lambda spans: list(chain.from_iterable(map(self.piece, spans[:most]))),
            "long dict": lambda spans: dict(chain.from_iterable(self.piece(span).items() for span in spans[:most])),
        }

    def _cut(self, span: list[int]) -> str:
        return self._text[self._layout.body + span[0] : self._layout.body + span[1]]

    def _stored(self, span: list[int]) -> Any:
        if (part := self._cut(span))[0] != MARK:
            return self._parse(part, {})
        return Reader(part, self._parse, self._binary, self._most_pieces).value()

    def _binary(self, name: str) -> bytes:
        text = self._text
        if self._layout.end == str.__len__(text):
            return binary_of(text)[name] if self._outer_binary is None else self._outer_binary(name)
        start, end = self._layout.in_base64[name]
        return b"".join([b64decode(text[at : min(at + 4 * PIECE, end)]) for at in range(start, end, 4 * PIECE)])
