"""The certificates for the tests that launch a cluster with TLS."""

import pytest

import ps
from tests.transport.certificates import issue


@pytest.fixture
def tls(tmp_path):
    return ps.Tls(**issue(tmp_path / "certificates"), mutual=True)
