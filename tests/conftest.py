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
