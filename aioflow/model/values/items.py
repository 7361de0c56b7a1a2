"""The items of a stored list or dict, for a mapping. A long list is decoded a piece at a time, as it is needed."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from aioflow.model.values import codec, large_text, stored_objects
from aioflow.model.values.value_size import SCALARS


class Items:
    """A dict gives its key and value pairs."""

    __slots__ = ("_mean_size", "_open", "_reader", "_spans", "_starts", "length")

    def __init__(self, text: str) -> None:
        self._open: dict[int, Sequence[Any]] = {}
        self._spans: list[list[int]] = []
        if text[0] == large_text.MARK:
            self._reader = large_text.Reader(text, codec.decode)
            self._spans = self._reader.spans_of_list()
        if not self._spans:
            with codec.passing_on():
                value = codec.decode(text)
            if type(value) is stored_objects.Unbuilt:
                value = codec.decode(text)
            self._open[0] = tuple(value.items() if isinstance(value, dict) else value)
        self._starts = [0, *accumulate([span[2] for span in self._spans] or [len(self._open[0])])]
        self.length = self._starts[-1]
        self._mean_size = len(text) // (self.length or 1)

    def size(self, index: int) -> int:
        """About how many characters an item has."""
        if not self._spans or index >= self.length:
            return self._mean_size
        _, end, count = self._spans[number := bisect_right(self._starts, index) - 1]
        # What is long inside a piece lies between the piece before and itself.
        return (end - (self._spans[number - 1][1] if number else 0)) // count

    def __getitem__(self, index: int) -> Any:
        number = bisect_right(self._starts, index) - 1
        piece = self._open.get(number)
        if piece is None:
            if (span := self._spans[number])[2] == 1:
                return self._reader.piece(span)[0]
            with codec.passing_on():
                piece = self._open[number] = tuple(self._reader.piece(span))
        return _copy(piece[index - self._starts[number]])


def _copy(value: Any) -> Any:
    """A deep copy of a decoded value."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind is dict:
        return {
            key if type(key) is str else _copy(key): item if type(item) in SCALARS else _copy(item)
            for key, item in value.items()
        }
    return kind(map(_copy, value)) if kind in (list, tuple) else codec.decode(codec.encode(value, again=True))
