"""The files by which commands find a cluster that `shardwell up` started."""

import shutil
from pathlib import Path

import pytest

from ps.cluster import up_files
from ps.errors import LaunchError, NotFoundError, StorageError

FIXTURE = Path(__file__).parent / "fixtures/up-v1/up.json"
EXPECTED = up_files.ClusterInfo(
    address="127.0.0.1:7400",
    metrics_address="127.0.0.1:7401",
    pid=4242,
    checkpoints="/state/checkpoints",
    tls=None,
)


def test_version_1_is_read_and_written(tmp_path):
    with up_files.claim(tmp_path):
        shutil.copy(FIXTURE, tmp_path)
        assert up_files.read(tmp_path) == EXPECTED
        up_files.write(tmp_path, EXPECTED, "hunter2", "reader")
        assert (tmp_path / up_files.INFO).read_text() == FIXTURE.read_text().strip()
        assert up_files.token(tmp_path) == "hunter2"
        assert up_files.token(tmp_path, up_files.READ_TOKEN) == "reader"
        for name in (up_files.TOKEN, up_files.READ_TOKEN):
            assert (tmp_path / name).stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("text", ['{"version": 2}', '{"version": 1}', "[]", "", '{"version": "1"}'])
def test_a_newer_or_damaged_record_is_refused_by_name(tmp_path, text):
    with up_files.claim(tmp_path):
        (tmp_path / up_files.INFO).write_text(text)
        with pytest.raises(StorageError, match=r"up\.json"):
            up_files.read(tmp_path)


def test_what_a_crash_left_is_no_cluster_and_stops_no_later_one(tmp_path):
    with up_files.claim(tmp_path):
        up_files.write(tmp_path, EXPECTED, "hunter2", "reader")
        (tmp_path / up_files.STOP).touch()
        with pytest.raises(LaunchError, match="in use"):
            up_files.claim(tmp_path)
    with pytest.raises(NotFoundError, match="no cluster is up"):
        up_files.read(tmp_path)
    with up_files.claim(tmp_path):
        assert [file.name for file in tmp_path.iterdir()] == [up_files.LOCK]
