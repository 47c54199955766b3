import shutil
from pathlib import Path

import pytest

from ps.cluster import record
from ps.errors import LaunchError, NotFoundError, StorageError

FIXTURE = Path(__file__).parent / "fixtures/up-v1/up.json"
EXPECTED = record.Record(
    address="127.0.0.1:7400",
    metrics_address="127.0.0.1:7401",
    pid=4242,
    checkpoints="/state/checkpoints",
    tls=None,
)


def test_version_1_is_read_and_written(tmp_path):
    with record.claim(tmp_path):
        shutil.copy(FIXTURE, tmp_path)
        assert record.read(tmp_path) == EXPECTED
        record.write(tmp_path, EXPECTED, "hunter2")
        assert (tmp_path / record.RECORD).read_text() == FIXTURE.read_text().strip()
        assert record.read_token(tmp_path) == "hunter2"
        assert (tmp_path / record.TOKEN).stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("text", ['{"version": 2}', '{"version": 1}', "[]", "", '{"version": "1"}'])
def test_a_newer_or_damaged_record_is_refused_by_name(tmp_path, text):
    with record.claim(tmp_path):
        (tmp_path / record.RECORD).write_text(text)
        with pytest.raises(StorageError, match=r"up\.json"):
            record.read(tmp_path)


def test_what_a_crash_left_is_no_cluster_and_stops_no_later_one(tmp_path):
    with record.claim(tmp_path):
        record.write(tmp_path, EXPECTED, "hunter2")
        (tmp_path / record.STOP).touch()
        with pytest.raises(LaunchError, match="in use"):
            record.claim(tmp_path)
    with pytest.raises(NotFoundError, match="no cluster is up"):
        record.read(tmp_path)
    with record.claim(tmp_path):
        assert [file.name for file in tmp_path.iterdir()] == [record.LOCK]
