"""Compares what a model server has with what it should."""

import time

import numpy as np

import ps
from tests import training
from tests.cluster.support import wait_until
from tests.scans import stored_weights

QUICK = 0.02  # This interval keeps the tests from waiting.


def follow(cluster, **options):
    options = {"token": cluster.read_token, "interval": QUICK} | options
    return ps.serve(follow=cluster.address, **options)


def reader_of(server, **options):
    return ps.connect(server.address, token=server.token, **options)


def catch_up(source):
    """Waits until a server, or its client, has every write that has been acknowledged so far."""
    since = time.monotonic()

    def done():
        passed = time.monotonic() - since
        lag = source.status()["lag_seconds"]
        return lag is not None and lag < passed

    wait_until(done)


def weights(source):
    """Every stored row, the reading of ids with or without one, and every parameter, as bytes."""
    found = stored_weights(source)
    for name, spec in source.parameters().items():
        if spec["kind"] == "parameter":
            continue
        found[name, "pulled"] = source.pull(name, training.IDS).tobytes()
        found[name, "contains"] = source.contains(name, training.IDS).tobytes()
        bags = training.some_bags(np.random.default_rng(2))
        found[name, "pooled"] = source.pull(name, bags).tobytes()
    return found


def assert_caught_up(reader, client):
    catch_up(reader)
    assert reader.parameters() == client.parameters()
    assert not training.differences(weights(reader), weights(client))
