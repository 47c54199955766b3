import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


# Each takes over half a minute, so one that started last would leave the other core idle.
SLOW_FILES = (
    "deploy/test_hosts.py",
    "train/test_quality.py",
    "cluster/test_recovery.py",
    "train/test_train.py",
)


def pytest_collection_modifyitems(items):
    places = {f"tests/{file}": place for place, file in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))


@pytest.fixture(params=["grpc", "tcp", "shm"])
def transport(request):
    return request.param


@pytest.fixture(scope="session")
def undisturbed():
    """What `tests.training` gives on one shard after 12 steps."""
    from tests import training
    from tests.local import LocalCluster

    with LocalCluster(1) as cluster, cluster.connect() as client:
        training.create(client)
        training.train(client, range(12))
        return training.everything(client)
