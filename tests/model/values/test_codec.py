"""What the fast parts of the codec could get wrong: JSON's corners, large values in pieces, and binary data."""

import json
import math
import pickle
import random
from collections import OrderedDict
from dataclasses import dataclass
from datetime import date
from enum import IntEnum, StrEnum
from uuid import UUID

import pytest

from aioflow.exceptions import UnstorableValue
from aioflow.model.values import codec, large_text
from aioflow.model.values.fingerprint import fingerprint
from aioflow.model.values.items import Items
from aioflow.model.values.value_size import PIECE

PADDING = "long enough not to count as short text"
BINARY = random.Random(1).randbytes(10_000)
ROWS = [{"id": number, "name": f"customer {number}"} for number in range(20_000)]


@dataclass
class Box:
    content: object


class Size(IntEnum):
    LARGE = 3


class Colour(StrEnum):
    RED = "red"


@pytest.mark.parametrize(
    "odd",
    [
        *(math.nan, math.inf, -math.inf, -0.0, 1e16, 1e-7, 5e-324, 0.1 + 0.2),
        *(2**63, -(2**63) - 1, 2**64, 10**40, -(10**18)),
        *("\ud800", "é\U0001f600\u2028", "\0\x7f", "null", "1" * 30, None),
    ],
    ids=ascii,
)
def test_json_is_read_and_written_as_the_standard_library_does(odd):
    value = [{"odd": odd, "padding": PADDING}]
    text = codec.encode(value)
    assert text.isascii()
    assert repr(json.loads(text)) == repr(codec.decode(text)) == repr(codec.decode(json.dumps(value))) == repr(value)


@pytest.mark.parametrize("odd", [(1, 2), UUID(int=7), date(2024, 1, 2), {1: 2}, {"__aioflow__": "set"}, b"a", {3}])
def test_one_item_that_json_lacks_is_found_among_plain_ones(odd):
    value = {"rows": [*ROWS[:20], {"deep": [odd]}]}
    assert repr(codec.decode(codec.encode(value))) == repr(value)


def test_enums_of_numbers_and_text_keep_their_classes_among_plain_values():
    value = [{"size": Size.LARGE}, {Colour.RED: Colour.RED}]
    assert repr(codec.decode_with_classes(codec.encode(value, note_classes=True))) == repr(value)


LARGE = {
    "text": 'A "line"\\ of é\U0001f600 text\n' * 40_000,
    "list in a dict": {"rows": ROWS},
    "dict": {f"key {number}": number for number in range(50_000)},
    "dict with other keys": dict(enumerate(ROWS)),
    "tuple": tuple(ROWS),
    "object": Box([ROWS, "x" * PIECE * 2, {"inner": ROWS}]),
    "long list of large items": ["y" * 1000] * (4001),
    "long list with bytes": [BINARY, *range(2000)],
    "bytes": BINARY * 100,
    "several bytes": {"a": BINARY, "b": [BINARY[::-1], b"small"], BINARY: 1},
}


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("binary", [False, True])
def test_a_large_value_comes_back_by_every_way_that_its_text_travels(name, binary):
    text = codec.encode(LARGE[name], binary=binary)
    ways = text, large_text.whole(text), pickle.loads(pickle.dumps(text)), codec.decode(codec.encode([text]))[0]
    for arrived in ways:
        assert codec.decode(arrived) == LARGE[name]
    assert codec.decode(codec.join_items({"a": text, "b": "1"})) == {"a": LARGE[name], "b": 1}


def test_no_call_into_c_reads_or_writes_much_of_a_large_value(monkeypatch):
    lengths = []

    def measured(function, text_of):
        def call(given):
            result = function(given)
            lengths.append(len(text_of(given, result)))
            return result

        return call

    monkeypatch.setattr(codec.json_text, "dumps", measured(codec.json_text.dumps, lambda _, text: text))
    monkeypatch.setattr(codec.json_text, "loads", measured(codec.json_text.loads, lambda text, _: text))
    value = {"rows": ROWS * 3, "text": "x" * PIECE * 8}
    assert codec.decode(codec.encode(value)) == value
    assert sum(lengths) > PIECE * 20 and max(lengths) < PIECE * 2


def test_surrogates_pair_up_wherever_a_long_text_is_cut():
    value = "x" * (PIECE - 1) + "\ud83d\ude00\ud83d"
    assert codec.decode(codec.encode(value)) == json.loads(json.dumps(value))


@pytest.mark.parametrize("name", ["dict", "tuple", "long list of large items"])
def test_a_mapping_finds_the_items_of_a_large_value(name):
    value, text = LARGE[name], codec.encode(LARGE[name])
    items, expected = Items(text), list(value.items() if isinstance(value, dict) else value)
    assert codec.may_have_items(text) and not codec.may_have_items(codec.encode(LARGE["text"]))
    assert (items.length, items[0], items[items.length - 1]) == (len(expected), expected[0], expected[-1])


@pytest.mark.parametrize(
    "value",
    [LARGE["text"], LARGE["list in a dict"], Box(ROWS), [[date(2026, 1, 1)] * 100] * 100],
    ids=["text", "dict", "object", "many tags"],
)
def test_a_large_value_is_not_encoded_in_a_hurry(value):
    with pytest.raises(codec.TooLargeToHurry):
        codec.encode(value, hurried=True)


@pytest.mark.parametrize(
    "wrap", [lambda part: [part, part], lambda part: OrderedDict(a=part, b=(part,)), lambda part: {1: part, 2: [part]}]
)
def test_shared_parts_are_refused_before_they_are_spelt_out(wrap):
    value = 1
    for _ in range(40):
        value = wrap(value)
    for shared in value, [{"k" * 10**5: 1}] * 1000:
        with pytest.raises(UnstorableValue, match="limit of 16 MB"):
            codec.encode(shared, limit=codec.MAX_INPUT_BYTES)


def test_a_fingerprint_does_not_depend_on_how_values_are_stored():
    assert codec.spell_out((1e-5, BINARY[:3])) == (
        '{"__aioflow__":"tuple","value":[1e-05,{"__aioflow__":"bytes","value":"9bFl"}]}'
    )
    assert fingerprint(BINARY) == fingerprint(bytearray(BINARY))


def test_a_long_list_of_an_earlier_release_is_read():
    text = '#3\n[1,{"__aioflow__":"tuple","value":[2]}]\n[3]'
    assert codec.decode(text) == [1, (2,), 3] and codec.decode_start(text) == [1, (2,)] and Items(text)[2] == 3


def test_the_start_of_a_large_value_is_read_without_the_rest():
    start = codec.decode_start(codec.encode({"rows": ROWS * 3, "count": 3}))["rows"]
    assert start == ROWS[: len(start)] and 10 < len(start) < len(ROWS)


def test_a_mapping_decodes_only_the_piece_that_it_needs(monkeypatch):
    text, loads, read = codec.encode(ROWS * 3), codec.json_text.loads, []
    monkeypatch.setattr(codec.json_text, "loads", lambda piece: read.append(len(piece)) or loads(piece))
    items = Items(text)
    assert (items.length, items[len(ROWS) + 7], items[len(ROWS) + 7]) == (len(ROWS) * 3, ROWS[7], ROWS[7])
    assert len(read) == 1 and read[0] < PIECE
    with pytest.raises(IndexError):
        items[items.length]
