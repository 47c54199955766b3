"""What the logs say of a shard's starts, recoveries and failures."""

import logging
import re
import shutil
import time

import pytest

from tests.cluster.support import wait_until
from tests.local import LocalCluster
from tests.training import counter, ones


@pytest.fixture
def logged(caplog):
    """Returns the matches of a pattern among the messages so far."""
    caplog.set_level(logging.INFO, "ps")
    return lambda pattern: re.findall(f"^{pattern}$", "\n".join(caplog.messages), re.M)


def test_starts_and_recoveries_are_logged_with_what_they_loaded(logged, tmp_path):
    with LocalCluster(1) as cluster, cluster.connect() as client:
        assert logged("shard 0 starts with epoch 1, from an empty state")
        assert logged(r"shard 0 serves at 127.0.0.1:\d+ after [\d.]+ s")
        counter(client)
        client.push(ones(range(1000)))
        client.push(ones(range(1000)))
        cluster.stop(0)
        time.sleep(0.5)
        cluster.start(0)
        client.save(tmp_path)
    assert logged(r"shard 0 restarts \(restart 1\) with epoch 2, from its snapshot and log")
    assert logged(r"shard 0 recovered in [\d.]+ s: (.*)")[-1] == (
        "1 tables and parameters with 1,000 rows in 46,000 bytes, after replaying 3 records"
    )
    (away,) = logged(r"shard 0 is back at \S+ after ([\d.]+) s \(restart 1\)")
    assert float(away) >= 0.5
    LocalCluster(1, restore=tmp_path).shutdown()
    assert logged(f"shard 0 starts with epoch 1, from the checkpoint {re.escape(str(tmp_path))}")


def test_a_failure_to_recover_is_logged_by_the_shard_and_the_coordinator(logged, tmp_path):
    with LocalCluster(1, state_dir=tmp_path) as cluster:
        cluster.stop(0)
        shutil.rmtree(tmp_path / "shard-0000")
        cluster.start(0)
        wait_until(lambda: logged("shard 0 cannot serve: .*missing.*"), 30)
        assert logged(r"shard 0 failed to recover after [\d.]+ s: .*missing.*")
