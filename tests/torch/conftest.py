"""The fixtures that the tests of `ps.torch` share."""

import pytest
import torch

import ps.torch
from tests.local import LocalCluster
from tests.torch.twins import DeepFM, on_servers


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


@pytest.fixture
def twin():
    return DeepFM()


@pytest.fixture
def model(twin):
    return on_servers(twin)


@pytest.fixture
def pairs(client, model, twin):
    return [
        (model, ps.torch.Optimizer(client, model, ps.Sgd(0.5))),
        (twin, torch.optim.SGD(twin.parameters(), 0.5)),
    ]
