"""The stored text of a large value: JSON in pieces, and binary data beside it.

One call into C holds up every thread, so a large value is written and read a piece at a time. Its text is

    &<length of head>,<length of body>,<id>=<size>,...:<head><body>

The head is JSON in which a tag stands for each long list, dict or text, and names the spans of the body that hold it.
Each id and size is of some binary data, which is not in the text, but beside it: in memory on a `LargeText`, and in the
store in a binary column. Where there is no room for that, `whole` appends it in base64.
"""

import asyncio
import os
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any, TypeVar

from aioflow.model.values import json_text
from aioflow.model.values.value_size import LARGE, PIECE, TAG, survey
from aioflow.secrets import masking

T = TypeVar("T")

MARK = "&"
_LONG_TEXT = f'{{"{TAG}":"long text"'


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


def is_string(text: str) -> bool:
    return text.startswith(_LONG_TEXT, _Layout(text).head)


class _Layout:
    def __init__(self, text: str) -> None:
        self.head = text.index(":") + 1
        head, body, *binary = text[1 : self.head - 1].split(",")
        self.body = self.head + int(head)
        self.end = self.body + int(body)
        self.sizes = {name: int(size) for name, _, size in (each.partition("=") for each in binary)}


class Writer:
    """Gathers a body and binary data. Its methods give the JSON that stands for what they took."""

    def __init__(self) -> None:
        self._body: list[str] = []
        self._length = 0
        self.binary: dict[str, bytes] = {}

    def add_binary(self, data: bytes) -> dict[str, Any]:
        # With a random id, two texts are equal only if their data is.
        self.binary[name := os.urandom(8).hex()] = data
        return {TAG: "binary", "value": name}

    def add_stored(self, text: str) -> dict[str, Any]:
        self.binary |= binary_of(text)
        return {TAG: "stored", "value": self._append(text)}

    def text(self, data: Any, is_small: bool = False) -> str:
        """`data` has only JSON's own types."""
        head = json_text.dumps(data if is_small else self._shrink(data))
        if not self._body and not self.binary:
            return head
        sizes = "".join(f",{name}={len(data)}" for name, data in self.binary.items())
        text = "".join([f"{MARK}{len(head)},{self._length}{sizes}:", head, *self._body])
        if self.binary:
            text = LargeText(text)
            text.binary = self.binary
        return text

    def _append(self, text: str) -> list[int]:
        self._body.append(text)
        start, self._length = self._length, self._length + str.__len__(text)
        return [start, self._length]

    def _shrink(self, data: Any) -> Any:
        if survey(data) != LARGE:
            return data
        if type(data) is str:
            # With no quotes between them, so that a search finds a secret that lies across two.
            spans = [self._append(json_text.dumps(part)[1:-1]) for part in _slices(data)]
            return {TAG: "long text", "value": spans}
        if type(data) is dict and TAG in data:
            return data | {"value": self._shrink(data["value"])}
        items = data if type(data) is list else list(data.items())
        spans = [self._append(json_text.dumps(piece)) for piece in self._pieces(items, type(data))]
        return {TAG: f"long {type(data).__name__}", "value": spans}

    def _pieces(self, items: list[Any], kind: type) -> Iterator[Any]:
        at, count = 0, 1024
        while at < len(items):
            piece = kind(items[at : at + count])
            if survey(piece) != LARGE:
                yield piece
            elif len(piece) > 1:
                count = len(piece) // 2
                continue
            else:
                yield [self._shrink(items[at])] if kind is list else {items[at][0]: self._shrink(items[at][1])}
            at, count = at + len(piece), count + count // 8 + 1


def _slices(text: str) -> Iterator[str]:
    """JSON reads two surrogates in a row as one character, so no cut lies between them."""
    at = 0
    while part := text[at : at + PIECE]:
        if len(part) > 1 and "\ud800" <= part[-1] < "\udc00":
            part = part[:-1]
        yield part
        at += len(part)


Builders = Mapping[str, Callable[[Any], Any]]


def read(text: str, parse: Callable[[str, Builders], Any], binary: Mapping[str, bytes] | None = None) -> Any:
    """`parse` reads JSON, and builds the tags that it is given besides its own."""
    layout = _Layout(text)
    found, at = dict(binary or binary_of(text)), layout.end
    for name, size in layout.sizes.items() if at < str.__len__(text) else ():
        start, at = at, at + (size + 2) // 3 * 4
        found[name] = b"".join([b64decode(text[cut : min(cut + 4 * PIECE, at)]) for cut in range(start, at, 4 * PIECE)])

    def cut(span: list[int]) -> str:
        return text[layout.body + span[0] : layout.body + span[1]]

    def pieces(spans: list[list[int]]) -> Iterator[Any]:
        return (parse(cut(span), builders) for span in spans)

    builders: dict[str, Callable[[Any], Any]] = {
        "binary": found.__getitem__,
        "stored": lambda span: read(part, parse, found) if (part := cut(span))[0] == MARK else parse(part, {}),
        "long text": lambda spans: "".join([json_text.loads(f'"{cut(span)}"') for span in spans]),
        "long list": lambda spans: list(chain.from_iterable(pieces(spans))),
        "long dict": lambda spans: dict(chain.from_iterable(map(dict.items, pieces(spans)))),
    }
    try:
        return parse(text[layout.head : layout.body], builders)
    finally:
        # They refer to themselves, and would keep the text until the next full collection.
        builders.clear()
