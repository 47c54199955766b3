"""Rollbacks on real Ray, with a kill -9 while a restore is under way."""

import pytest

import ps
from tests import training
from tests.cluster.support import in_thread, kill_coordinator, kill_shard, wait_until
from tests.scans import scanned

pytestmark = pytest.mark.ray


def test_a_rollback_and_a_table_restored_alone_continue_bit_for_bit(undisturbed, tmp_path):
    with (
        ps.launch(2, state_dir=tmp_path / "state") as cluster,
        ps.connect(cluster.address) as client,
        ps.connect(cluster.address) as operator,
        ps.connect(cluster.address, namespace="alone") as alone,
    ):
        training.create(client)
        training.train(client, range(3))
        client.save(tmp_path / "full")
        training.train(client, range(3, 6))
        client.save(tmp_path / "increment", base=tmp_path / "full")
        training.train(client, range(20, 24))
        client.delete("adam", training.IDS[::2])
        client.alter("storm", optimizer=ps.Adam(), reset_state=True)
        client.drop("each")

        # The restore cannot end before the shard is back, so the coordinator dies in its course.
        stored = tmp_path / "state" / "cluster.json"
        kill_shard(client, 1)
        restoring = in_thread(operator.restore, tmp_path / "increment")
        wait_until(lambda: restoring.done() or b'"creating":null' not in stored.read_bytes())
        assert not restoring.done(), restoring.result()
        kill_coordinator(cluster)
        restoring.result()
        training.train(client, range(6, 9))

        alone.restore(tmp_path / "increment", names=["half"], rename={"half": "new"})
        kill_shard(client, 0)  # It has both restores in its log.
        training.train(client, range(9, 12))
        for step in range(6, 12):
            alone.push({"new": training.gradients(step)["half"]})
        assert not training.differences(training.everything(client), undisturbed)
        assert scanned(alone, "new") == scanned(client, "half")
        status = client.status()
        assert [status["restarts"], *(shard["restarts"] for shard in status["shards"])] == [1, 1, 1]
