"""A small table, ways to save it, and ways to compare what is read."""

import csv
import io
import random

import numpy as np
import pytest
import xxhash

from ps.errors import InvalidError
from ps.train.data import Dataset, ReadOptions

HEADER = ["label", "user_id", "city", "tags", "price", "views"]
NUMERIC = ("price", "views")
USERS = ["007", "7", "26e81396", "728e0073", "18446744073709551999", "-1", "1.50", "V", "NA"]
CITIES = ["Köln", "São Paulo", "Paris, TX", 'The "Apple"', "", "a;b"]
TAGS = ["news", "news|sport", "(no genres listed)", "a|b|c|d", ""]


def table(count=60):
    draw = random.Random(0)
    rows = [
        [
            draw.choice("01"),
            draw.choice(USERS),
            draw.choice(CITIES),
            draw.choice(TAGS),
            f"{draw.uniform(-5, 3000):.2f}",
            draw.choice(["", "-2", "0", "17", "1600000"]),
        ]
        for _ in range(count)
    ]
    return [list(HEADER), *rows]


def as_csv(rows, **style):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **style}).writerows(rows)
    return text.getvalue()


def save(folder, content, name="data.csv"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def open_data(*paths, schema=None, need_label=True, **options):
    return Dataset.open(paths, ReadOptions(**options), schema, need_label=need_label)


def id_of(column, value):
    """The documented hash, by the xxhash library."""
    digest = xxhash.xxh64_intdigest(value.encode(), xxhash.xxh64_intdigest(column.encode()))
    return int(np.uint64(digest).astype(np.int64))


def rows_of(batch):
    """Each row as (label, numbers, ids of each column, weights of each column)."""
    rows = []
    for row in range(len(batch)):
        spans = [
            slice(row, row + 1) if o is None else slice(*o[row : row + 2]) for o in batch.offsets
        ]
        rows.append(
            (
                None if batch.labels is None else float(batch.labels[row]),
                batch.numeric[row].tolist(),
                [ids[span].tolist() for ids, span in zip(batch.ids, spans, strict=True)],
                [w[s].tolist() for w, s in zip(batch.weights, spans, strict=True) if w is not None],
            )
        )
    return rows


def read(dataset, batch_size=1000, **how):
    return [row for batch in dataset.batches(batch_size, **how) for row in rows_of(batch)]


def everything(dataset):
    """All that a model could see of a dataset."""
    batches = [batch for seed in (None, 3) for batch in dataset.batches(7, seed=seed)]
    shapes = [[offsets is None for offsets in batch.offsets] for batch in batches]
    return dataset.schema.features, dataset.count(), shapes, [rows_of(batch) for batch in batches]


def refusal(*paths, **options):
    with pytest.raises(InvalidError) as caught:
        open_data(*paths, **options).count()
    return str(caught.value)
