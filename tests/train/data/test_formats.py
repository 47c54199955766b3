"""Parquet, raw Criteo, libSVM, the real data sets and the generated log."""

import csv
import gzip
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.datasets import dump_svmlight_file, load_svmlight_file
from sklearn.metrics import roc_auc_score

from ps.train.data import write_click_log
from tests.shared import shared
from tests.train.data.support import (
    HEADER,
    NUMERIC,
    as_csv,
    everything,
    id_of,
    open_data,
    read,
    refusal,
    save,
    table,
)

CRITEO_HEADER = ["Label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]


def parquet(folder, columns, **how):
    pq.write_table(pa.table(columns), folder / "data.parquet", **how)
    return str(folder / "data.parquet")


@pytest.mark.parametrize("shuffle_rows", [16, 1000])
def test_parquet_gives_the_batches_of_the_csv(tmp_path, shuffle_rows):
    columns = dict(zip(HEADER, zip(*table()[1:], strict=True), strict=True))
    stored = {
        "Views": [int(views) if views else None for views in columns["views"]],
        "price": pa.array(map(float, columns["price"]), pa.float32()),
        "tags": [tags.split("|") if tags else None for tags in columns["tags"]],
        "city": pa.array([city or None for city in columns["city"]]).dictionary_encode(),
        "user_id": pa.array(columns["user_id"], pa.large_string()),
        "label": [label == "1" for label in columns["label"]],
        "__index_level_0__": range(60),
    }
    paths = parquet(tmp_path, stored, row_group_size=25), save(tmp_path, as_csv(table()))
    ours, clean = (open_data(path, numeric=NUMERIC, shuffle_rows=shuffle_rows) for path in paths)
    assert everything(ours) == everything(clean)


@pytest.mark.parametrize(
    ("values", "texts"),
    [
        (pa.array([7, -1, None], pa.int8()), ["7", "-1", ""]),
        (pa.array([2**64 - 1], pa.uint64()), ["18446744073709551615"]),
        ([7.0, 1e15, 0.5, math.nan, None], ["7", "1000000000000000", "0.5", "", ""]),
        ([b"007"], ["007"]),
        ([True], ["true"]),
        (pa.nulls(1), [""]),
        ([[7, 8], [], None, [None, 9]], ["7|8", "", "", "9"]),
        (pa.array([[7, 8]], pa.list_(pa.int32(), 2)), ["7|8"]),
    ],
)
def test_a_parquet_value_has_the_id_of_its_text(tmp_path, values, texts):
    rows = read(open_data(parquet(tmp_path, {"label": [1] * len(texts), "x": values})))
    assert [row[2][0] for row in rows] == [[id_of("x", v) for v in t.split("|")] for t in texts]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"label": [1, None], "x": [1, 2]}, "row 2: in column 'label', the label is missing"),
        ({"label": [1, 0], "x": [1, math.inf]}, "row 2: in column 'x', 'inf' is beyond"),
        ({"label": [1], "x": [1], "y": [{"a": 1}]}, "pass --ignore y"),
        ({"label": [1], "x": [1], "y": [b"\xff"]}, "pass --ignore y"),
    ],
)
def test_bad_parquet_values(tmp_path, columns, expected):
    assert expected in refusal(parquet(tmp_path, columns), numeric=["x"])


def test_a_parquet_file_that_is_cut_short(tmp_path):
    path = parquet(tmp_path, {"label": [1], "x": [1]})
    save(tmp_path, (tmp_path / "data.parquet").read_bytes()[:-20], "data.parquet")
    assert "data.parquet: the file is damaged or cut short" in refusal(path)


def expected_criteo(line):
    label, *cells = line.split("\t")
    counts = [float(cell or 0) for cell in cells[:13]]
    return (
        float(label),
        pytest.approx([math.copysign(math.log1p(abs(count)), count) for count in counts]),
        [[id_of(f"c{place + 1}", cell)] for place, cell in enumerate(cells[13:])],
        [],
    )


@pytest.fixture
def criteo(tmp_path):
    write_click_log(tmp_path / "day_0", 200, seed=0, format="criteo")
    return tmp_path / "day_0"


def test_criteo_with_empty_last_fields_and_negative_counts(criteo):
    text = criteo.read_text()
    assert "\t\n" in text and "\t-2\t" in text
    assert read(open_data(criteo)) == [expected_criteo(line) for line in text.splitlines()]


@pytest.mark.parametrize("delimiter", ["\t", ","])
@pytest.mark.parametrize(
    ("top", "options"),
    [
        ([], {}),
        ([["Day 0"]], {}),
        ([["Day 0", *[""] * 39], [""] * 40], {}),
        ([CRITEO_HEADER], {}),
        ([["y", *(f"feature_{n}" for n in range(39))]], {"format": "criteo"}),
    ],
)
def test_copies_of_criteo(tmp_path, criteo, delimiter, top, options):
    rows = [line.split("\t") for line in criteo.read_text().splitlines()]
    copy = open_data(save(tmp_path, as_csv(top + rows, delimiter=delimiter)), **options)
    assert everything(copy) == everything(open_data(criteo))


def test_criteo_without_labels_can_be_scored(tmp_path, criteo):
    train = open_data(criteo)
    path = save(tmp_path, "".join(line[2:] for line in criteo.read_text().splitlines(True)))
    rows = read(open_data(path, schema=train.schema, need_label=False))
    assert rows == [(None, *row[1:]) for row in read(train)]
    assert "no column 'label'" in refusal(path)


def test_criteo_whose_lines_were_stripped_is_refused(tmp_path, criteo):
    lines = [line.strip() for line in criteo.read_text().splitlines()]
    short = next(number for number, line in enumerate(lines, 1) if line.count("\t") < 39)
    assert f"line {short}: expected 40 fields" in refusal(save(tmp_path, "\n".join(lines)))


def test_forty_other_columns_are_not_taken_for_criteo(tmp_path):
    path = save(tmp_path, as_csv([[f"f{n}" for n in range(40)], [1] * 40, [0] * 40]))
    assert "no column 'label'" in refusal(path)


def test_the_real_criteo_sample():
    path = shared("data/criteo-1tb-1k/sample.tsv")
    rows = read(open_data(path))
    assert rows == [expected_criteo(line) for line in path.read_text().splitlines()]
    assert sum(row[0] for row in rows) == 21


def test_the_real_movielens_file():
    path = shared("data/movielens-like/test.csv.gz")
    dataset = open_data(path, ignore=["timestamp"])
    with gzip.open(path, "rt") as file:
        expected = [
            [[id_of(name, v) for v in row[name].split("|")] for name in dataset.schema.categorical]
            for row in csv.DictReader(file)
        ]
    assert dataset.count() == 9995
    assert [row[2] for row in read(dataset)] == expected


@pytest.mark.parametrize("shuffle_rows", [8, 1000])
def test_libsvm_as_scikit_learn_reads_it(tmp_path, shuffle_rows):
    random = np.random.default_rng(0)
    matrix = random.normal(size=(50, 12)) * 10.0 ** random.integers(-9, 9, (50, 12))
    matrix[random.random(matrix.shape) < 0.8] = 0
    path = str(tmp_path / "data.svm")
    dump_svmlight_file(matrix, random.choice([-1, 1], 50), path, comment="c", query_id=range(50))
    matrix, labels = load_svmlight_file(path, zero_based=True, dtype=np.float32)
    expected = [
        (float(y > 0), [], [[id_of("features", str(i)) for i in x.indices]], [x.data.tolist()])
        for x, y in zip(matrix, labels, strict=True)
    ]
    dataset = open_data(path, shuffle_rows=shuffle_rows)
    assert dataset.schema.weighted and dataset.schema.categorical == ("features",)
    assert any(row[2] == [[]] for row in expected)
    assert read(dataset, 7) == expected
    assert sorted(read(dataset, 7, seed=1)) == sorted(expected)


def test_one_hot_libfm_has_a_column_for_each_field(tmp_path):
    train = open_data(save(tmp_path, "-1 1:1 20:1\r\n1 2:1 21:1 # a remark\r\n", "train.libfm"))
    assert train.schema.categorical == ("field_1", "field_2")
    one, two, twenty = (id_of("features", index) for index in ("1", "2", "20"))
    assert read(train)[0] == (0, [], [[one], [twenty]], [[1], [1]])
    test = open_data(
        save(tmp_path, "20:1\n1:1\t2:.5  20:2\n"), schema=train.schema, need_label=False
    )
    assert read(test) == [
        (None, [], [[twenty], []], [[1], []]),
        (None, [], [[one], [two, twenty]], [[1], [0.5, 2]]),
    ]
    [batch] = test.batches(5, keep=test.columns)
    assert batch.text == {
        "label": [""] * 2,
        "field_1": ["20:1", "1:1"],
        "field_2": ["", "2:.5 20:2"],
    }


@pytest.mark.parametrize("pair", ["7", "7:", ":1", "a:1", "1:7:1", "7:nan", "7:1,5", "7:1x"])
def test_a_bad_libsvm_pair(tmp_path, pair):
    message = refusal(save(tmp_path, f"1 1:1\n\n0 2:1 {pair}\n"))
    assert "data.csv, line 3: " in message
    assert pair.removeprefix("7:") in message


def test_generated_logs_share_interactions_that_a_linear_model_cannot_see(tmp_path):
    def log(seed, rows):
        write_click_log(tmp_path / f"{seed}.csv.gz", rows, seed=seed)
        [batch] = open_data(tmp_path / f"{seed}.csv.gz", ignore=["tags", "hour", "device"]).batches(
            rows
        )
        return batch

    train, test = log(0, 100_000), log(1, 5000)
    known = [np.unique(ids) for ids in train.ids]
    seen, asked = (tuple(map(np.searchsorted, known, batch.ids)) for batch in (train, test))
    clicks = np.zeros([len(ids) for ids in known])
    np.add.at(clicks, seen, train.labels - train.labels.mean())
    left, sizes, right = np.linalg.svd(clicks, full_matrices=False)
    factored = (left[:, :5] * sizes[:5]) @ right[:5]
    linear = clicks.mean(axis=0) + clicks.mean(axis=1)[:, None]
    assert roc_auc_score(test.labels, factored[asked]) > 0.75
    assert roc_auc_score(test.labels, linear[asked]) < 0.62


def test_a_generated_log_depends_only_on_its_seed(tmp_path):
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        write_click_log(tmp_path / name, 100, seed=seed)
    a, b, c = ((tmp_path / name).read_bytes() for name in "abc")
    assert a == b != c
