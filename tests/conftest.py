import gc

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


# A slow file that started last would leave the other core idle. The first of these runs several
# Rays, so those that come beside it are of a single process.
FIRST = ("deploy/test_hosts.py", "simulator/", "kernels/", "optim/", "storage/", "train/")


def pytest_collection_modifyitems(items):
    def place(item):
        matches = (i for i, start in enumerate(FIRST) if item.nodeid.startswith(f"tests/{start}"))
        return next(matches, len(FIRST))

    items.sort(key=place)
    gc.freeze()  # Otherwise every full collection would walk all the modules and tests again.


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
