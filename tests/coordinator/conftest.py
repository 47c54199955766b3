"""A shared cluster, in which each test has namespaces of its own."""

import contextlib
import itertools

import pytest

from tests.local import LocalCluster

_numbers = itertools.count()


@pytest.fixture(scope="package")
def shared_cluster():
    with LocalCluster(3) as cluster:
        yield cluster


@pytest.fixture
def connect(shared_cluster):
    """Connects to this test's namespace, or with a `suffix` to another that is its own too."""
    own = f"test{next(_numbers)}"
    with contextlib.ExitStack() as stack:
        yield lambda suffix="", **options: stack.enter_context(
            shared_cluster.connect(namespace=own + suffix, **options)
        )
        with shared_cluster.connect() as operator:
            namespaces = operator.status()["namespaces"]
    for namespace, about in namespaces.items():
        if about["parameters"]:
            with shared_cluster.connect(namespace=namespace) as client:
                client.drop(*about["parameters"])
