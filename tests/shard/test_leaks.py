"""Neither a socket nor a stopped shard's rows are left to the garbage collector."""

import contextlib
import gc
import logging
import warnings
import weakref

import pytest

import ps
from ps.shard import registration
from ps.tables import update
from ps.tables.embedding_table import EmbeddingTable
from tests.cluster.support import wait_until
from tests.kernels.emulator import emulated_gpu
from tests.local import LocalCluster
from tests.training import counter, ones


def use_a_cluster(transport, path):
    with LocalCluster(2) as cluster:
        with cluster.connect(mode="sync", workers=1, transport=transport) as client:
            counter(client)
            with pytest.raises(ps.ConflictError):
                cluster.connect(mode="sync", rank=1, workers=3, transport=transport)
            client.scale(3)
            cluster.restart(1)
            client.push_async(ones(range(99))).result()
            client.save(path)
            client.status()
        cluster.stop_coordinator()
        cluster.start_coordinator()
        with cluster.connect(transport=transport) as client:
            counter(client, "later")


def test_no_socket_is_left_open(transport, tmp_path):
    gc.collect()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResourceWarning)
        use_a_cluster(transport, tmp_path)
        gc.collect()
    assert [str(each.message) for each in caught if each.category is ResourceWarning] == []


@pytest.fixture
def no_collections():
    """Also keeps log records from pytest, whose copies would hold on to their tracebacks."""
    logging.disable()
    gc.disable()
    yield
    gc.enable()
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_reload_first_frees_the_old_rows(no_collections, monkeypatch, device):
    """One push fails once it is logged, and once more when the first reload replays it."""
    rows, alive, failures = weakref.WeakSet(), [], []
    make_table, apply_gradients = EmbeddingTable.__init__, update.apply_gradients

    def watched(self, *arguments):
        alive.append(len(rows))
        make_table(self, *arguments)
        rows.add(self.rows)

    def failing(*arguments):
        if failures:
            raise failures.pop()("for the test")
        apply_gradients(*arguments)

    monkeypatch.setattr(registration, "REPORT_SECONDS", 0.05)
    monkeypatch.setattr(EmbeddingTable, "__init__", watched)
    monkeypatch.setattr(update, "apply_gradients", failing)
    with (
        emulated_gpu() as card,
        LocalCluster(1, device=device) as cluster,
        cluster.connect() as client,
    ):
        counter(client)
        client.push(ones(range(99)))
        used = card.used
        failures += [MemoryError, RuntimeError]
        with contextlib.suppress(ps.LimitError):  # if it asks while the shard has failed
            client.push(ones(range(99)))
        wait_until(lambda: client.status()["shards"][0]["state"] == "serving")
        assert (client.pull("count", range(99)) == 2).all()
        assert (alive, card.used) == ([0, 0, 0], used)


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_edits_free_the_rows_that_they_replace(no_collections, tmp_path, mode):
    bags = ps.Bags([[*range(40)]])
    with LocalCluster(1) as cluster, cluster.connect(mode=mode, workers=1) as client:
        counter(client)
        edits = [
            lambda: client.alter("count", optimizer=ps.Adam(), reset_state=True),
            lambda: client.restore(tmp_path),
            lambda: client.drop("count"),
        ]
        for edit in edits:
            client.push_pull(ones(range(2000)), {"count": range(2000)})
            client.push({"count": ps.BagGradient(bags, client.pull("count", bags))})
            client.save(tmp_path)
            cluster.compact()
            assert len(list(client.scan("count"))) == 1
            shard = cluster.shards[0]._registration.shard
            rows = weakref.ref(shard._parameters.stores["count"].rows)
            edit()
            wait_until(lambda rows=rows: rows() is None)
