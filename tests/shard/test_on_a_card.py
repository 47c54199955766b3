"""Whole clusters on a real GPU, against the bits of a CPU."""

import pytest

from tests import training
from tests.kernels.backends import backend_for
from tests.local import LocalCluster

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _card():
    backend_for("cuda")


@pytest.mark.parametrize("device", ["cuda", ["cuda", "cpu"]], ids=["gpus", "mixed"])
def test_recovery_scaling_and_a_checkpoint_change_no_bit(undisturbed, transport, device, tmp_path):
    with LocalCluster(2, device=device) as cluster, cluster.connect(transport=transport) as client:
        training.create(client)
        training.train(client, range(3))
        cluster.restart(0)
        training.train(client, range(3, 6))
        cluster.compact()
        client.scale(3)
        training.train(client, range(6, 9))
        client.save(tmp_path / "saved")
        cluster.restart(2)
        training.train(client, range(9, 12))
        assert not training.differences(training.everything(client), undisturbed)
    restored = LocalCluster(1, device="cuda", restore=tmp_path / "saved")
    with restored, restored.connect() as client:
        training.train(client, range(9, 12))
        assert not training.differences(training.everything(client), undisturbed)
