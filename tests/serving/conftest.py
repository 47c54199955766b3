import pytest

from tests import training
from tests.local import LocalCluster


@pytest.fixture
def cluster():
    with LocalCluster(2) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with cluster.connect() as client:
        yield client


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A checkpoint of `tests.training`'s model, which is an increment with deletions."""
    folder = tmp_path_factory.mktemp("saved")
    with LocalCluster(2) as cluster, cluster.connect() as client:
        training.create(client)
        training.train(client, range(4))
        client.save(folder / "full")
        training.train(client, range(4, 6))
        client.delete("adam", training.IDS[::3])
        client.save(folder / "increment", base=folder / "full")
    return folder / "increment"
