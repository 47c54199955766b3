import itertools

import pytest

from tests.local import LocalCluster

_numbers = itertools.count()


@pytest.fixture(scope="package")
def cluster():
    with LocalCluster(3) as shared:
        yield shared


@pytest.fixture
def client(cluster, transport):
    with cluster.connect(transport=transport) as connected:
        yield connected


@pytest.fixture
def name():
    """One that the shared cluster has not seen."""
    return f"p{next(_numbers)}"
