"""The fixtures that the tests of `ps.torch` share."""

import pytest
import torch

from tests.local import LocalCluster


@pytest.fixture(autouse=True)
def _seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def cluster():
    with LocalCluster(shards=2) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with cluster.connect() as client:
        yield client
