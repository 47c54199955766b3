"""Writes click logs from a hidden model, for the demo and for measurements.

Most of the signal is in how a user's taste fits an item, which a linear model cannot see.
"""

import gzip
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ps.arrays import Doubles, Ints
from ps.errors import InvalidError
from ps.train.data.header import CRITEO_COUNTS, CRITEO_HASHES

_CHUNK_ROWS = 2**16
_USERS, _ITEMS, _TASTES, _HOURS = 500, 400, 4, 24
_DEVICES = ("phone", "desktop", "tablet", "tv")
_TAGS = ("books", "cars", "food", "games", "music", "news", "sport", "travel")
# How many values each categorical Criteo column has, after the two for the user and the item.
_VOCABULARIES = (4, 12, 30, 100, 300, 1_000, 10_000, 100_000) * 3
_HEX = np.frombuffer(bytes(range(256)).hex().encode(), np.uint16)


class _HiddenModel:
    """The users' tastes and the items' traits, which all logs share whatever their seed."""

    def __init__(self) -> None:
        random = np.random.default_rng(20_240_229)
        self.tastes = random.normal(size=(_USERS, _TASTES))
        self.traits = random.normal(size=(_ITEMS, _TASTES))
        self.appeal = random.normal(0, 0.4, _ITEMS)
        tags = [random.choice(_TAGS, random.integers(1, 4), replace=False) for _ in range(_ITEMS)]
        self.tags = pa.array(["|".join(chosen) for chosen in tags])

    def visits(self, random: np.random.Generator, count: int) -> tuple[Ints, Ints, Doubles]:
        """Draw `count` visits: their users, their items and the log odds of a click."""
        users = (_USERS * random.random(count) ** 1.5).astype(np.int64)
        items = (_ITEMS * random.random(count) ** 1.5).astype(np.int64)
        fit = (self.tastes[users] * self.traits[items]).sum(axis=1)
        return users, items, 1.5 * fit + self.appeal[items] - 1


def write_click_log(
    path: str | os.PathLike[str], rows: int, *, seed: int, format: str = "csv"
) -> None:
    """Write `rows` clicks as CSV with a header, or as raw Criteo; gzipped if `path` ends in .gz."""
    if format not in ("csv", "criteo") or rows < 1:
        raise InvalidError(
            f"a click log needs the format csv or criteo and rows >= 1, not {format!r} and {rows}"
        )
    style = pyarrow.csv.WriteOptions(
        include_header=False, delimiter="," if format == "csv" else "\t", quoting_style="none"
    )
    zipped = os.fspath(path).endswith(".gz")
    with gzip.open(path, "wb", compresslevel=1) if zipped else open(path, "wb") as file:
        for number, table in enumerate(_tables(rows, seed, format)):
            if format == "csv" and number == 0:
                file.write(",".join(table.column_names).encode() + b"\n")
            pyarrow.csv.write_csv(table, file, style)


def _tables(rows: int, seed: int, format: str) -> Iterator[Any]:
    model, random = _HiddenModel(), np.random.default_rng(seed % 2**64)
    for start in range(0, rows, _CHUNK_ROWS):
        users, items, odds = model.visits(random, min(_CHUNK_ROWS, rows - start))
        if format == "csv":
            columns, effect = _shop_columns(model, random, users, items)
        else:
            columns, effect = _criteo_columns(random, users, items)
        clicks = random.logistic(size=len(users)) < odds + effect
        yield pa.table({"label": clicks.astype(np.int8), **columns})


def _shop_columns(
    model: _HiddenModel, random: np.random.Generator, users: Ints, items: Ints
) -> tuple[dict[str, Any], Doubles]:
    """The CSV log's feature columns, and what they add to the log odds."""
    devices = random.integers(len(_DEVICES), size=len(users))
    hours = random.integers(_HOURS, size=len(users))
    columns = {
        "user_id": pc.binary_join_element_wise("u", pa.array(users).cast(pa.string()), ""),
        "item_id": pc.binary_join_element_wise("i", pa.array(items).cast(pa.string()), ""),
        "tags": model.tags.take(items),
        "device": pa.array(_DEVICES).take(devices),
        "hour": hours,
    }
    return columns, 0.3 * np.sin(2 * np.pi * hours / _HOURS) - 0.1 * devices


def _criteo_columns(
    random: np.random.Generator, users: Ints, items: Ints
) -> tuple[dict[str, Any], Doubles]:
    """The Criteo log's feature columns, and what they add to the log odds.

    Like the real data set, they have skewed values, empty cells, and negative and huge counts.
    """
    count = len(users)
    columns, effect = {}, np.zeros(count)
    for place, name in enumerate(CRITEO_COUNTS):
        size = random.random(count, np.float32) ** 3
        missing = random.random(count, np.float32) < 0.2
        counts = np.exp(size * (place + 2)).astype(np.int64) - (3 if place == 1 else 1)
        columns[name] = pa.array(counts, mask=missing)
        effect += np.where(missing, 0, size) * (-1) ** place * 0.4
    values = [users, items] + [
        (size ** random.random(count, np.float32)).astype(np.int64) for size in _VOCABULARIES
    ]
    for place, (name, value) in enumerate(zip(CRITEO_HASHES, values, strict=True)):
        missing = random.random(count, np.float32) < (0.4 if place == 25 else 0.1 * (place > 1))
        columns[name] = _hex(value + (place << 20), missing)
    return columns, effect


def _hex(values: Ints, missing: Any) -> Any:
    """Each value scrambled into eight hexadecimal digits, or empty where it is missing."""
    mixed = (values + 1).astype(np.uint32) * np.uint32(0x9E3779B1)
    digits = _HEX[(mixed ^ (mixed >> 15))[~missing].astype("<u4").view(np.uint8)]
    bounds = np.append(0, 8 * np.cumsum(~missing)).astype(np.int32)
    return pa.StringArray.from_buffers(len(values), pa.py_buffer(bounds), pa.py_buffer(digits))
