"""`ps.load(path, mmap=True)`."""

import gc
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ps
from ps.storage.fs.opener import open_folder
from tests.storage.saves import deleted, parameter, rows, save, span, table

_SOME = st.lists(st.integers(-6, 6), unique=True, max_size=8)


def mappings(path):
    return Path("/proc/self/maps").read_text().count(str(path))


@given(st.lists(st.tuples(_SOME, _SOME), min_size=1, max_size=4))
def test_any_chain_reads_as_a_dict(tmp_path_factory, links):
    top, base, expected = tmp_path_factory.mktemp("chain"), None, {}
    for number, (gone, written) in enumerate(links):
        chunks = [deleted("t", gone)] if base and gone else []
        for half in (written[::2], written[1::2]):
            chunks += [rows("t", half, [10 * number + id_ for id_ in half])] if half else []
        folder = open_folder(str(top / str(number)))
        base = save(
            folder, f"id{number}", chunks, base=base, specs=[table("t")], opener=open_folder
        )
        expected = {id_: row for id_, row in expected.items() if id_ not in gone}
        expected |= {id_: 10 * number + id_ for id_ in written}
    for mmap in (False, True):
        found = ps.load(base[0], mmap=mmap).pull("t", np.arange(-7, 8))
        assert found[:, 0].tolist() == [expected.get(id_, 0.5) for id_ in range(-7, 8)]


def test_it_holds_no_descriptor_outlasts_its_files_and_lets_go(tmp_path):
    chunks = [rows("t", [id_], [id_]) for id_ in range(300)]
    chunks += [span("p", 2, [[3]]), span("p", 0, [[1], [2]])]
    save(open_folder(str(tmp_path / "a")), "id", chunks, specs=[table("t"), parameter("p", 3)])
    before, model = psutil.Process().num_fds(), ps.load(tmp_path / "a", mmap=True)
    model.pull_many({"t": [0], "p": None})
    assert psutil.Process().num_fds() <= before and mappings(tmp_path) == 302
    shutil.rmtree(tmp_path / "a")
    found = model.pull_many({"t": np.arange(300), "p": None})
    assert model.pull("p", [2, 0]).tolist() == [3, 1]
    del model
    gc.collect()
    assert mappings(tmp_path) == 0
    assert found["t"][:, 0].tolist() == [*range(300)] and found["p"].tolist() == [1, 2, 3]


def test_damage_and_bad_arguments_are_refused(tmp_path):
    save(open_folder(str(tmp_path)), "id", [rows("t", [1], [1]), rows("t", [2], [2])])
    file = max(tmp_path.glob("chunk-*"))
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    with pytest.raises(ps.StorageError, match=f"{file.name} is damaged"):
        ps.load(tmp_path, mmap=True).pull("t", [1])
    with pytest.raises(ps.InvalidError, match="needs a local folder"):
        ps.load("memory://saved", mmap=True)
    with pytest.raises(ps.InvalidError, match="mmap"):
        ps.load(tmp_path, mmap="r")


_MEASURE = """
import json, re, sys, numpy as np, ps
def private():
    return 1024 * int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1])
load, ids = ps.load, np.random.default_rng(0).integers(0, int(sys.argv[2]), 1000)
before = private()
model = load(sys.argv[1], mmap=True)
assert (model.pull("t", ids) == ids[:, None]).all()
print(json.dumps(private() - before))
"""


@pytest.mark.parametrize("count", [500_000, pytest.param(8_000_000, marks=pytest.mark.long)])
def test_a_thousand_rows_take_a_small_share_of_the_table_in_memory(tmp_path, count):
    blocks = np.arange(count).reshape(-1, 5000)
    chunks = (rows("t", ids, np.repeat(ids, 64)) for ids in blocks)
    save(open_folder(str(tmp_path)), "id", chunks, specs=[table("t", 64)])
    added = json.loads(
        subprocess.check_output([sys.executable, "-c", _MEASURE, tmp_path, str(count)])
    )
    shutil.rmtree(tmp_path)
    assert added <= 0.15 * count * 64 * 4
