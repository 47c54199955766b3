"""Shuffling, the split among workers, resuming and memory."""

import gzip
import os
import pickle
import subprocess
import sys
import tempfile
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ps.errors import LimitError
from ps.train.data import write_click_log
from ps.train.data.arrange import arrange
from ps.train.data.batch import Batch, offsets_of
from tests.train.data.support import (
    as_csv,
    everything,
    id_of,
    open_data,
    read,
    rows_of,
    save,
    table,
)


def numbered(count, label=lambda row: row % 2):
    return "label,row\n" + "".join(f"{int(label(row))},{row}\n" for row in range(count))


def numbers(dataset, batch_size, **how):
    return [list(map(int, b.text["row"])) for b in dataset.batches(batch_size, keep=["row"], **how)]


@given(
    count=st.integers(1, 120),
    batch_size=st.integers(1, 9),
    workers=st.integers(1, 5),
    shuffle_rows=st.sampled_from([3, 16, 50, 1000]),
    seed=st.none() | st.integers(-5, 2**70),
    skip=st.integers(0, 12),
)
def test_workers_together_are_one_worker_with_a_larger_batch(
    tmp_path, count, batch_size, workers, shuffle_rows, seed, skip
):
    dataset = open_data(save(tmp_path, numbered(count)), shuffle_rows=shuffle_rows)
    steps = numbers(dataset, batch_size * workers, seed=seed)
    order = [row for step in steps for row in step]
    assert (order if seed is None else sorted(order)) == list(range(count))
    assert all(len(step) == batch_size * workers for step in steps[:-1])
    for rank in range(workers):
        expected = [step[rank::workers] for step in steps if len(step) > rank]
        how = {"rank": rank, "workers": workers, "seed": seed}
        assert numbers(dataset, batch_size, **how) == expected
        assert numbers(dataset, batch_size, skip=skip, **how) == expected[skip:]
        whole = [step[rank * batch_size :][:batch_size] for step in steps[skip:]]
        dealt = numbers(dataset, batch_size, skip=skip, whole_batches=True, **how)
        assert dealt == [batch for batch in whole if batch]


@given(
    counts=st.lists(st.lists(st.sampled_from([1, 1, 1, 0, 3]), min_size=1), min_size=1, max_size=4),
    weighted=st.booleans(),
    seed=st.integers(0, 99),
)
def test_arranged_rows_keep_their_values(counts, weighted, seed):
    rng, parts = np.random.default_rng(seed), []
    for sizes in map(np.array, counts):
        labels, numeric = rng.random(len(sizes), np.float32), rng.random((len(sizes), 2), "f4")
        ids = [rng.integers(2**62, size=size) for size in (len(sizes), sizes.sum())]
        weights = [None, rng.random(sizes.sum(), np.float32) if weighted else None]
        parts.append(Batch(labels, numeric, ids, [None, offsets_of(sizes)], weights))
    rows = [row for part in parts for row in rows_of(part)]
    places = rng.permutation(len(rows))
    arranged = rows_of(arrange(parts, places))
    assert [arranged[place] for place in places] == rows


@pytest.mark.parametrize("shuffle_rows", [16, 1024, 5000])
def test_how_rows_are_divided_into_files_does_not_matter(tmp_path, shuffle_rows):
    header, *rows = table(1500 if shuffle_rows > 16 else 200)
    whole = open_data(save(tmp_path, as_csv([header, *rows])), shuffle_rows=shuffle_rows)
    parts = tmp_path / "parts [v2]"
    parts.mkdir()
    save(parts, "", "_SUCCESS")
    save(parts, as_csv([header, *rows[:33]]), "part-1.csv")
    save(parts, as_csv([header]), "part-2.csv")
    save(parts, as_csv(row[::-1] for row in [header, *rows[33:34]]), "part-3.csv")
    save(parts, gzip.compress(as_csv([header, *rows[34:101]]).encode()), "part-9.csv.gz")
    save(parts, as_csv([header, *rows[101:]], delimiter=";"), "part-10.csv")
    expected = everything(whole)
    for pattern in (parts, tmp_path / "parts*" / "part-*"):
        assert everything(open_data(pattern, shuffle_rows=shuffle_rows)) == expected


@pytest.mark.parametrize("store", [bytes, gzip.compress])
def test_a_file_sorted_by_label_is_mixed_from_start_to_end(tmp_path, store):
    content = numbered(40_000, label=lambda row: row < 2000)
    dataset = open_data(save(tmp_path, store(content.encode())), shuffle_rows=4096)
    batches = np.array(numbers(dataset, 1000, seed=0))
    clicks = (batches < 2000).mean(axis=1)
    assert clicks.min() > 0.02 and clicks.max() < 0.08
    # Like users in a file sorted by user, runs of 100 rows are spread over the epoch.
    assert min(len(set(batch // 100)) for batch in batches) > 200


def test_each_seed_gives_its_own_order(tmp_path):
    dataset = open_data(save(tmp_path, numbered(500)), shuffle_rows=64)
    first, again, other = (numbers(dataset, 50, seed=seed) for seed in (0, 0, 1))
    assert first == again
    assert len(set(first[0]) & set(other[0])) < 20


def test_a_pickled_dataset_reads_the_same_from_another_folder(tmp_path, monkeypatch):
    save(tmp_path, gzip.compress(as_csv(table()).encode()))
    monkeypatch.chdir(tmp_path)
    dataset = open_data("data.csv", shuffle_rows=8)
    expected = everything(dataset)
    monkeypatch.chdir("/")
    assert everything(pickle.loads(pickle.dumps(dataset))) == expected


def test_batches_have_the_documented_types(tmp_path):
    dataset = open_data(save(tmp_path, as_csv(table())), numeric=["price", "views"])
    for batch in dataset.batches(25, seed=0):
        assert batch.labels.dtype == batch.numeric.dtype == np.float32
        assert batch.numeric.shape == (len(batch.labels), 2)
        assert [offsets is None for offsets in batch.offsets] == [True, False, True]
        assert batch.offsets[1][[0, -1]].tolist() == [0, len(batch.ids[1])]
        assert all(array.dtype == np.int64 for array in [*batch.ids, batch.offsets[1]])
        for array in (batch.labels, batch.numeric, *batch.ids):
            assert array.flags.c_contiguous and array.flags.writeable


@pytest.mark.parametrize(
    ("content", "label"),
    [
        ("user\n007\n", None),
        ("Scores wanted\nuser,note\n007,x\n", None),
        ("user,click\n007,\n", None),
        ("user,click\n007,1\n" + "8,0\n" * 6000 + "9,?\n", None),
        ("user,click\n007,1\n", 1),
    ],
    ids=["absent", "title", "empty", "unknown far down", "good"],
)
def test_a_file_to_score_needs_no_labels(tmp_path, content, label):
    schema = open_data(save(tmp_path, "click,user\n1,a\n", "train.csv"), label="click").schema
    dataset = open_data(save(tmp_path, content), schema=schema, need_label=False)
    batch = next(dataset.batches(1, keep=["User"]))
    assert rows_of(batch) == [(label, [], [[id_of("user", "007")]], [])]
    assert batch.text == {"User": ["007"]}


def test_an_abandoned_epoch_leaves_no_thread_or_open_file(tmp_path):
    dataset = open_data(save(tmp_path, numbered(500)), shuffle_rows=16)
    before = set(threading.enumerate()), len(os.listdir("/proc/self/fd"))
    for seed in (None, 0):
        next(dataset.batches(1, seed=seed))
    assert set(threading.enumerate()) <= before[0]
    assert len(os.listdir("/proc/self/fd")) <= before[1]


def test_no_room_for_the_shuffled_copy(tmp_path, monkeypatch):
    dataset = open_data(save(tmp_path, gzip.compress(numbered(50).encode())), shuffle_rows=8)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(LimitError, match="set TMPDIR"):
        read(dataset, seed=0)


PEAK = """
import re, sys
from ps.train.data import Dataset, ReadOptions
dataset = Dataset.open([sys.argv[1]], ReadOptions(shuffle_rows=int(sys.argv[2])))
assert sum(map(len, dataset.batches(1024, seed=0))) == dataset.count()
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.parametrize(
    ("name", "rows", "shuffle_rows"),
    [
        ("log.tsv", 70_000, 2**14),
        pytest.param("log.tsv", 500_000, 2**18, marks=pytest.mark.long),
        pytest.param("log.tsv.gz", 500_000, 2**18, marks=pytest.mark.long),
    ],
)
def test_ten_times_the_rows_need_no_more_memory(tmp_path, name, rows, shuffle_rows):
    def peak(count):
        write_click_log(tmp_path / name, count, seed=0, format="criteo")
        command = [sys.executable, "-c", PEAK, tmp_path / name, str(shuffle_rows)]
        return int(subprocess.run(command, check=True, capture_output=True).stdout)

    small, large = peak(rows), peak(10 * rows)
    (tmp_path / name).unlink()
    assert large < 1.1 * small
