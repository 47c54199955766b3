"""A manifest's state keeps its stored form, and a malformed one is refused when it is opened."""

import json

import pytest

from ps.errors import StorageError
from ps.storage.checkpoint.manifest import MANIFEST, Checkpoint
from ps.storage.checkpoint.state import CheckpointState
from ps.storage.fs.documents import write_document
from tests.shared import ROOT
from tests.simulator.disk import Disk


@pytest.fixture
def manifest():
    return json.loads((ROOT / "tests/fixtures/v1/full" / MANIFEST).read_text())["data"]


@pytest.mark.parametrize("extra", [{}, {"ahead_of_state": True}])
def test_the_state_is_written_as_it_was_read(manifest, extra):
    stored = manifest["state"] | extra
    state = CheckpointState.from_json(stored)
    assert state.ahead_of_state == bool(extra)
    assert json.dumps(state.to_json()) == json.dumps(stored)


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("era", "1"),
        ("cluster", 1),
        ("shards", 99),
        ("ahead_of_state", "no"),
        ("layout.runs", [[0, 2**64]]),
        ("layout.runs", [[0, 2**64], [0, 4096 - 2**64]]),
        ("layout.runs", [[99, 4096]]),
        ("parameters.w.step", 1.5),
        ("parameters.w.rows", -1),
        ("parameters.w.home", 99),
        ("parameters.w.sum", "1"),
        ("parameters.w.sparse", 0),
        ("parameters.w.spec.name", "items"),
        ("parameters.w.spec.shape", [0]),
    ],
)
def test_a_malformed_state_is_refused_by_name(manifest, place, value):
    *parents, key = place.split(".")
    data, disk = manifest["state"], Disk()
    for parent in parents:
        data = data[parent]
    data[key] = value
    write_document(disk.folder("/a"), MANIFEST, "checkpoint", manifest)
    with pytest.raises(StorageError, match=r"/a/manifest\.json is damaged"):
        Checkpoint.open("/a", opener=disk.folder)
