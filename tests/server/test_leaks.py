"""Whatever opens a socket closes it, and leaves none to the garbage collector."""

import gc
import warnings

import pytest

import ps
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
