"""Synchronous rounds, with a thread for each worker."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ps
from tests import training
from tests.local import LocalCluster
from tests.training import counter, ones


def run(cluster, workers, work, **options):
    clients = [
        cluster.connect(mode="sync", rank=r, workers=workers, **options) for r in range(workers)
    ]

    def own(client):
        with client:
            return work(client)

    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(own, clients))


def mean_of(pushes):
    """What a single worker with everyone's batches would push."""
    merged = {}
    for name in pushes[0]:
        parts = [push[name] for push in pushes]
        if isinstance(parts[0], ps.BagGradient):
            parts = [training.row_for_each_id(part) for part in parts]
        if isinstance(parts[0], ps.GradientSlice):
            ids = np.concatenate([part.indices for part in parts])
            values = np.concatenate([part.values for part in parts]) / len(parts)
            merged[name] = ps.GradientSlice(ids, values)
        else:
            merged[name] = np.mean(parts, axis=0)
    return merged


def pushes_of(step):
    return [training.gradients(step + 300 * rank) for rank in range(4)]


def test_four_workers_equal_one_with_all_their_batches():
    wanted = {name: training.IDS for name in training.TABLES if name != "half"}
    wanted |= dict.fromkeys(training.PARAMETERS)
    with LocalCluster(1) as cluster, cluster.connect() as client:
        training.create(client)
        for step in range(6):
            client.push(mean_of(pushes_of(step)))
        expected, total = client.pull_many(wanted), client.state("storm")["S"]

    def work(client):
        training.create(client)
        for step in range(6):
            pulled = client.push_pull(pushes_of(step)[client.rank], wanted)
        return pulled, client.state("storm")

    with LocalCluster(3) as cluster:
        for pulled, state in run(cluster, 4, work):
            assert state == {"step": 6, "S": pytest.approx(total, rel=1e-6)}
            for name, values in expected.items():
                np.testing.assert_allclose(pulled[name], values, rtol=1e-5, atol=1e-5, err_msg=name)


def test_rounds_depend_on_neither_arrival_nor_shards_nor_restarts_nor_scaling():
    def outcome(shards, transport, disturb):
        with LocalCluster(shards) as cluster, cluster.connect() as operator:
            training.create(operator)

            def work(client):
                rng = np.random.default_rng([shards, client.rank])
                for step in range(6):
                    time.sleep(rng.uniform(0, 0.03))
                    if disturb and step == client.rank + 1:  # while the others are in the round
                        [lambda: cluster.restart(0), lambda: operator.scale(4)][step % 2]()
                    client.push(pushes_of(step)[client.rank])

            run(cluster, 4, work, transport=transport)
            return training.everything(operator)

    first = outcome(1, "shm", False)
    assert not training.differences(outcome(5, "grpc", False), first)
    assert not training.differences(outcome(2, "tcp", True), first)


def test_dense_sparse_and_absent_gradients_mix_in_a_round():
    gradients = [{"w": np.full((2, 1), 3.0)}, {"w": ps.GradientSlice([1, 1], [[3], [3]])}, {}]

    def work(client):
        client.create_parameter("w", np.zeros((2, 1)), optimizer=ps.Sgd(lr=1.0))
        client.push(gradients[client.rank])
        return client.pull("w").tolist()

    with LocalCluster(2) as cluster:
        assert run(cluster, 3, work) == [[[-1], [-3]]] * 3


def test_workers_may_outnumber_any_pool(transport):
    with LocalCluster(2) as cluster, cluster.connect() as client:
        counter(client)
        run(
            cluster,
            64,
            lambda own: [own.push(ones([own.rank])) for _ in range(2)],
            transport=transport,
        )
        assert (client.pull("count", np.arange(64)) == 2 / 64).all()


def test_a_slow_worker_is_waited_for_and_a_late_one_joins():
    with LocalCluster(2, worker_timeout=1.5) as cluster:
        first = cluster.connect(mode="sync", rank=0, workers=2)
        counter(first)
        first.push(ones([0]))  # alone, once rank 1 has failed to appear
        with cluster.connect(mode="sync", rank=1, workers=2) as late:
            waiting = first.push_async(ones([0]))
            time.sleep(3)  # its beats keep it in the group
            assert not waiting.done()
            late.push(ones([1]))
            waiting.result()
        assert first.pull("count", [0, 1]).tolist() == [[1.5], [0.5]]
        first.close()


def test_a_timeout_names_the_worker_and_the_push_still_counts_once():
    with LocalCluster(2) as cluster, cluster.connect(mode="sync", rank=1, workers=2) as stuck:
        counter(stuck)
        with cluster.connect(mode="sync", rank=0, workers=2, timeout=2) as client:
            with pytest.raises(ps.UnavailableError, match="worker of rank 1"):
                client.push(ones([0]))
            stuck.push(ones([1]))
            stuck.close()
            client.push(ones([0]))
            assert client.pull("count", [0, 1]).tolist() == [[1.5], [0.5]]


def test_a_group_has_one_shape_at_a_time():
    with LocalCluster(1) as cluster:
        with cluster.connect(mode="sync", rank=0, workers=2):  # noqa: SIM117
            with pytest.raises(ps.ConflictError, match="2 synchronous workers"):
                cluster.connect(mode="sync", rank=1, workers=3)
        for total in (1, 2):  # one job after another
            run(cluster, 3, lambda client: (counter(client), client.push(ones([0]))))
            with cluster.connect() as client:
                assert client.pull("count", 0).item() == total
