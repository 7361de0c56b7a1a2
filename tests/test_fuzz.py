"""Seeded fuzzing of the parsers that aioflow has of its own. Each gives a result or one of aioflow's errors."""

import json
import random
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest

from aioflow import DAG, Connection
from aioflow.exceptions import AirflowException
from aioflow.loading.loader import load_path
from aioflow.model.schedules.schedule import manual_interval
from aioflow.model.values import codec, large_text, value_size
from aioflow.model.values.items import Items

ODD_TEXT = ["", "__aioflow__", "value", "#3", "!x", "\n", "\0", "\ud800", "naïve ✓", '"', "\\", "{{ x }}"]


@dataclass(frozen=True)
class Point:
    x: object


def mutate(rng, text, alphabet):
    pieces = list(text)
    for _ in range(rng.randint(1, 4)):
        at = rng.randint(0, len(pieces))
        pieces[at : at + rng.randint(0, 2)] = rng.choices(alphabet, k=rng.randint(0, 2))
    return "".join(pieces)


def hashable(rng):
    zone = rng.choice([None, UTC, ZoneInfo("Asia/Tokyo")])
    return rng.choice(
        [
            *ODD_TEXT,
            *(None, True, 0, -1, 2**70, 2.0, float("inf"), b"\xff", Decimal("1.10"), UUID(int=7), (1, "a"), Point(1)),
            *(date(2024, 2, 29), time(1, 2), datetime(2024, 1, 1, 3, tzinfo=zone), timedelta(days=-1, microseconds=5)),
        ]
    )


def value(rng, depth=0):
    kind = rng.choice([None, None, list, tuple, dict, set, frozenset, Point]) if depth < 4 else None
    size = range(rng.randint(0, 4))
    if kind in (list, tuple):
        return kind(value(rng, depth + 1) for _ in size)
    if kind is dict:
        return {hashable(rng): value(rng, depth + 1) for _ in size}
    if kind is Point:
        return Point(value(rng, depth + 1))
    return kind(hashable(rng) for _ in size) if kind else hashable(rng)


def test_any_storable_value_comes_back_equal_and_shows_as_strict_json():
    rng = random.Random(1)
    for _ in range(3000):
        original = value(rng)
        restored = codec.decode(codec.encode(original))
        assert restored == original and type(restored) is type(original)
        json.dumps(codec.plain(restored), allow_nan=False)


@pytest.mark.parametrize("piece", [40, 300])
def test_any_value_comes_back_equal_when_it_is_cut_in_pieces(monkeypatch, piece):
    for module in (value_size, large_text):
        monkeypatch.setattr(module, "PIECE", piece)
    monkeypatch.setattr(large_text, "_LEAST_BINARY", 1)
    rng, cut = random.Random(piece), 0
    for _ in range(400):
        original = [rng.choice([value(rng), "é" * 400, [1.5] * 50, {"key": "plain"}]) for _ in range(rng.randint(0, 9))]
        text = codec.encode(original, binary=rng.random() < 0.5)
        items, cut = Items(text), cut + text.startswith(large_text.MARK)
        assert codec.decode(text) == codec.decode(large_text.whole(text)) == original
        assert [items[index] for index in range(items.length)] == original
        assert list(codec.decode_each(["1", text])) == [1, original]
    assert cut > 200


def test_data_that_looks_like_a_tag_stays_data():
    for tag in ("tuple", "dataclass", "nonsense"):
        forged = {"__aioflow__": tag, "value": ["os:system", {}]}
        assert codec.decode(codec.encode([forged])) == [forged]


def test_a_mangled_connection_is_refused_or_survives_storing():
    rng, parsed = random.Random(2), 0
    seeds = ["postgres://me:p%40ss@db.test:5432/shop?sslmode=require", '{"conn_type": "http", "port": 80, "extra": {}}']
    for _ in range(4000):
        with suppress(AirflowException):
            connection = Connection.parse("c", mutate(rng, rng.choice(seeds), ':/@?&=%[]{}",#0a \0\n'))
            assert Connection.parse("c", connection.to_json()).to_json() == connection.to_json()
            parsed += 1
    assert 500 < parsed < 4000


@pytest.mark.filterwarnings("ignore:In the schedule")
def test_a_mangled_schedule_is_refused_or_gives_an_interval():
    rng, parsed = random.Random(3), 0
    seeds = ["0 12 * * *", "*/15 8-17 1,15 * MON-FRI", "10 0 L * *", "0 0 * * 6#2", "@daily"]
    for _ in range(2500):
        with suppress(AirflowException):
            dag = DAG(
                "d", schedule=mutate(rng, rng.choice(seeds), "*/-,#LWR?@ 0139x²"), start_date=datetime(2024, 1, 1)
            )
            start, end = manual_interval(dag, 1.9e9)
            assert start <= end
            parsed += 1
    assert 100 < parsed < 2500


def test_a_mangled_import_is_reported_with_its_line_or_loads(tmp_path):
    rng = random.Random(4)
    seeds = [
        "from airflow.operators.bash import BashOperator",
        "import airflow.utils.dates",
        "from airflow.sdk import *",
    ]
    for number in range(200):
        line = mutate(rng, rng.choice(seeds), "._*, ab")
        (tmp_path / f"f{number}.py").write_text(f"from airflow import DAG\n{line}\nDAG('d{number}', schedule=None)\n")
    loaded = load_path(tmp_path)
    assert len(loaded.dags) + len(loaded.errors) == 200
    assert loaded.dags and {error.line for error in loaded.errors} == {2}
