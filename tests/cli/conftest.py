"""The commands that run a cluster are tested with the certificates of the cluster's own tests."""

from tests.cluster.conftest import tls

__all__ = ["tls"]
