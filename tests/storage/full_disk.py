"""Fills the small file system at argv[1], which `test_full_disk.py` has mounted."""

import sys
from pathlib import Path

import numpy as np
import pytest

from ps.errors import LimitError
from ps.storage.checkpoint.export import export
from ps.storage.checkpoint.manifest import Checkpoint, discard
from ps.storage.fs.opener import open_folder
from tests.storage.exports import FORMATS
from tests.storage.logs import Toy, record
from tests.storage.saves import rows, save, table


def main(path):
    top, ballast = open_folder(path), Path(path, "ballast")
    full = pytest.raises(LimitError, match=f"{path}/.*(No space left|free some disk space)")
    chunk = rows("t", range(5000), np.ones(5000))
    ballast.write_bytes(bytes(600_000))
    save(top.child("saved"), "good", [chunk], specs=[table("t")])
    toy = Toy(top.child("shard"), 1, fresh=True, segment_bytes=100_000)
    with full:
        for number in range(100_000):
            promised = toy.log.headroom()
            toy.push(number)
    assert number > 1000 and promised < sum(map(len, record(number)))
    with full:
        toy.log.reserve(1 << 20)
    with full:
        toy.snapshot()
    with full:
        save(top.child("saved"), "bad", [chunk], specs=[table("t")])
    discard(top.child("saved"), "bad")
    checkpoint = Checkpoint.open(f"{path}/saved")
    checkpoint.verify()
    assert checkpoint.manifest.id == "good" and len(checkpoint.folder.names()) == 2
    for file_format in FORMATS:
        with full:
            export(checkpoint, f"{path}/out", file_format)
        assert "out" not in top.names()
    ballast.unlink()
    toy.push(number)
    assert Toy(top.child("shard"), 2).applied == list(range(number + 1))


if __name__ == "__main__":
    main(sys.argv[1])
