"""Bags through the numpy client. The oracle is the same work done with a row for each id."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ps
from tests import training
from tests.kernels.backends import OPTIMIZERS
from tests.kernels.emulator import emulated_gpu
from tests.local import LocalCluster
from tests.training import IDS, row_for_each_id, some_bags


def pooled_by_hand(client, name, bags, **options):
    rows = client.pull(name, bags.ids, **options)
    rows = rows if bags.weights is None else rows * bags.weights[:, None]
    sums = np.zeros((len(bags), rows.shape[1]), np.float32)
    np.add.at(sums, np.repeat(np.arange(len(bags)), bags.sizes), rows)
    return sums / np.maximum(bags.sizes, 1).astype("f4")[:, None] if bags.mode == "mean" else sums


def traffic(client, call):
    def total():
        return sum(shard["bytes_in"] + shard["bytes_out"] for shard in client.status()["shards"])

    first, second = total(), total()  # Asking is traffic too.
    call()
    return total() - second - (second - first)


def columns(client, name):
    found = {"w": client.pull(name, IDS), **client.state(name, IDS)}
    return {symbol: np.asarray(value).tobytes() for symbol, value in found.items()}


@st.composite
def bags(draw, pool):
    ids = st.sampled_from(IDS.tolist()[-40:])
    lists = draw(st.lists(st.lists(ids, max_size=draw(st.sampled_from([2, 40]))), max_size=5))
    flat, sizes = [i for bag in lists for i in bag], np.array([len(bag) for bag in lists], int)
    kind = draw(st.sampled_from(["sum", "mean", "weighted"]))
    weights = np.cos(np.arange(len(flat))) if kind == "weighted" else None
    mode = kind.replace("weighted", "sum")
    return ps.Bags(flat, sizes.cumsum() - sizes, weights=weights, mode=mode, pool=pool)


@pytest.mark.parametrize("pool", ["worker", "shards"])
def test_a_pull_pools_what_a_pull_of_rows_gives(client, name, pool):
    client.create_table(name, 19, optimizer=ps.Sgd(0.1), init=ps.Normal(std=1))
    client.push({name: ps.GradientSlice(IDS[::2], np.ones((151, 19)))})

    @given(bags(pool))
    def check(bags):
        found, expected = client.pull(name, bags), pooled_by_hand(client, name, bags)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * (pool == "shards"))

    check()


@pytest.mark.parametrize("dedup", ["sum", "mean", None])
def test_a_push_is_one_of_rows_bit_for_bit(client, name, dedup):
    for table in (name, name + " twin"):
        client.create_table(table, 19, optimizer=ps.Adam(0.1, dedup=dedup), init=ps.Zeros())

    @given(bags("worker"), st.integers(0, 99))
    def check(bags, seed):
        gradient = ps.BagGradient(bags, np.random.default_rng(seed).normal(size=(len(bags), 19)))
        client.push({name: gradient, name + " twin": row_for_each_id(gradient)})
        assert columns(client, name) == columns(client, name + " twin")

    check()


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_every_optimizer_takes_bags(cluster, name, optimizer):
    rng, twin = np.random.default_rng(0), name + " twin"
    with cluster.connect() as client:
        for table in (name, twin):
            client.create_table(table, 8, optimizer=optimizer, init=ps.Constant(0.5))
        for _ in range(4):
            gradient = ps.BagGradient(some_bags(rng), rng.normal(size=(4, 8)))
            client.push({name: gradient, twin: row_for_each_id(gradient)})
        assert columns(client, name) == columns(client, twin)


def as_rows(gradients):
    bagged = {name: g for name, g in gradients.items() if isinstance(g, ps.BagGradient)}
    return gradients | {name: row_for_each_id(gradient) for name, gradient in bagged.items()}


def trained(form, device="cpu", workers=1, **options):
    """Everything after each worker has pushed six of the gradients of `tests.training`."""
    with LocalCluster(2, device=device) as cluster:
        clients = [cluster.connect(rank=r, workers=workers, **options) for r in range(workers)]
        training.create(clients[0])

        def work(rank):
            for step in range(6):
                clients[rank].push(form(training.gradients(step + 7 * rank)))

        threads = [threading.Thread(target=work, args=[rank]) for rank in range(workers)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert clients[0].state("adam")["step"] == 6
        found = training.everything(clients[0])
        for client in clients:
            client.close()
        return found


@pytest.mark.parametrize(
    "options",
    [
        {"wire": "bfloat16"},
        {"mode": "sync", "workers": 3},
        {"max_staleness": 1},
        {"device": "numpy"},
        {"device": "cuda"},
    ],
    ids=str,
)
def test_bags_equal_rows_in_every_mode_and_on_every_backend(options):
    with emulated_gpu():
        found = trained(dict, **options)
        assert not training.differences(found, trained(as_rows, **options))


def test_shards_pool_the_same_bits_everywhere_and_after_a_recovery(tmp_path):
    def pooled(client):
        wanted = {n: some_bags(np.random.default_rng(1), "shards") for n in training.TABLES}
        return {name: rows.tobytes() for name, rows in client.pull_many(wanted).items()}

    found = []
    for device in ("cpu", "numpy", "cuda"):
        with emulated_gpu(), LocalCluster(2, device=device) as cluster:
            with cluster.connect() as client:
                training.create(client)
                training.train(client, range(4))
                found.append(pooled(client))
                here = client.pull("each", some_bags(np.random.default_rng(1)))
            cluster.restart(0)
            for transport in ("grpc", "tcp", "shm"):
                with cluster.connect(transport=transport) as client:
                    found.append(pooled(client))
    assert all(each == found[0] for each in found)
    assert found[0]["each"] != here.tobytes()  # So the shards did pool.


@pytest.mark.parametrize(("size", "distinct"), [(1, 10**9), (2, 50), (200, 50), (200, 10**9)])
def test_the_form_that_moves_fewer_bytes_is_chosen(cluster, name, size, distinct):
    ids = np.random.default_rng(0).integers(0, distinct, (64, size))
    rows, ones = len(np.unique(ids)) * (256 + 8), np.ones((64, 64), np.float32)
    least = min(rows, 64 * 3 * (256 + 4) + 8 * ids.size) + 2000  # For the heads.
    with cluster.connect() as client:
        client.create_table(name, 64, optimizer=ps.Sgd(0.1))
        here, there = ps.Bags(ids), ps.Bags(ids, pool="shards")
        assert rows <= traffic(client, lambda: client.pull(name, here)) + 1000 <= rows + 3000
        assert traffic(client, lambda: client.pull(name, there)) <= least
        logged = sum(shard["log_bytes"] for shard in client.status()["shards"])
        client.push({name: ps.BagGradient(here, ones)})
        assert sum(shard["log_bytes"] for shard in client.status()["shards"]) - logged <= least


def test_bags_mix_with_rows_and_parameters_in_every_call(client, name):
    names = long, short, plain, dense = [f"{name} {n}" for n in range(4)]
    for table in names[:3]:
        client.create_table(table, 16, optimizer=ps.Sgd(1.0), init=ps.Zeros())
    client.create_parameter(dense, np.zeros((3, 16)), optimizer=ps.Sgd(1.0))
    ids, ones = np.arange(100).reshape(2, 50), np.ones((2, 16), np.float32)
    wanted = {
        long: ps.Bags(ids, pool="shards"),
        dense: ps.Bags([[0, 0], [1, 2]], pool="shards"),
        plain: [0, 1],
        short: ps.Bags([[0], [1]], mode="mean"),
    }
    gradients = {n: ps.BagGradient(bags, -ones) for n, bags in wanted.items() if n != plain}
    gradients[plain] = ps.GradientSlice([0, 1], -ones)
    first = client.push_pull(gradients, wanted)
    second = client.push_pull_async(gradients, wanted)
    ids[:] = ones[:] = 0  # Neither the bags nor the future may see this.
    for step, found in [(1, first), (2, second.result()), (2, client.pull_async(wanted).result())]:
        assert list(found) == list(wanted)
        expected = [[50, 50], [4, 2], [1, 1], [1, 1]]
        assert [rows[:, 3].tolist() for rows in found.values()] == (
            step * np.array(expected)
        ).tolist()


def test_averages_and_saved_models_pool_too(cluster, name, tmp_path):
    rng = np.random.default_rng(0)
    with cluster.connect() as client:
        client.create_table(name, 5, optimizer=ps.Sgd(0.1, ema=ps.Ema(0.5)))
        for _ in range(2):
            client.push({name: ps.BagGradient(some_bags(rng), rng.normal(size=(4, 5)))})
        client.save(tmp_path / "saved")
        bags = some_bags(rng)
        for source in ("weights", "ema"):
            expected = pooled_by_hand(client, name, bags, source=source)
            for reader in (client, ps.load(tmp_path / "saved")):
                np.testing.assert_array_equal(reader.pull(name, bags, source=source), expected)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([[1, 2]], {}, "1-D without offsets"),
        ([[[1, 2]], [0]], {}, "2-D with offsets"),
        ([[1, 2], [1]], {}, "start at 0"),
        ([[1, 2], []], {}, "start at 0"),
        ([[1, 2], [0, 2, 1]], {}, "never fall"),
        ([[1, 2], [0, 3]], {}, "within the number of ids, 2"),
        ([[1, 2], [[0]]], {}, "offsets must be 1-D"),
        ([[1, 2], [0.0]], {}, "offsets .* must be integers"),
        ([[[1.5]]], {}, "ids .* must be integers"),
        ([[[1], [1, 2]]], {}, "do not form an array"),
        ([[[1, 2]]], {"weights": [1, 1]}, r"weights .* shape \(1, 2\)"),
        ([[[1]]], {"weights": [[np.nan]]}, "weights have NaN"),
        ([[[1]]], {"weights": [[1e39]]}, "weights have NaN or infinity"),
        ([[[1]]], {"weights": [[1]], "mode": "mean"}, "need mode='sum'"),
        ([[[1]]], {"mode": "max"}, "mode must be"),
        ([[[1]]], {"pool": "server"}, "pool must be"),
    ],
)
def test_bad_bags_are_refused(arguments, options, message):
    with pytest.raises(ps.InvalidError, match=message):
        ps.Bags(*arguments, **options)


@pytest.mark.parametrize("size", [1, 60], ids=["as rows", "as bags"])
def test_a_bad_gradient_changes_no_shard(client, name, size):
    client.create_table(name, 8, optimizer=ps.Adagrad(0.1))
    client.create_parameter(name + " cube", np.zeros((2, 2, 2)), optimizer=ps.Sgd(1.0))
    before, ids = columns(client, name), np.append(IDS[: 2 * size], [7] * 3)
    bags = ps.Bags(ids, [0, size, 2 * size, 2 * size])
    for row, value, message in [
        (1, np.nan, f"NaN in the gradient of '{name}' at id {IDS[size]} in bag 1"),
        (3, np.inf, "infinity .* at id 7 in bag 3"),
        (3, 1e19, "with duplicates added"),  # Only the one shard with that id would notice.
    ]:
        values = np.ones((4, 8))
        values[row, 5] = value
        with pytest.raises(ps.InvalidError, match=message):
            client.push({name: ps.BagGradient(bags, values)})
    for gradients, message in [
        ({name: ps.BagGradient(bags, np.ones((3, 8)))}, r"shape \(4, 8\)"),
        ({name: ps.BagGradient(ids, np.ones((4, 8)))}, "needs ps.Bags"),
        ({name: ps.GradientSlice(bags, np.ones((4, 8)))}, "must be integers"),
        ({name + " cube": ps.BagGradient(ps.Bags([[0]]), np.ones((1, 4)))}, "pool vectors"),
    ]:
        with pytest.raises(ps.InvalidError, match=message):
            client.push(gradients)
    assert columns(client, name) == before
    values = np.ones((4, 8))
    values[2] = np.nan  # As in PyTorch, an empty bag's gradient reaches no row.
    client.push({name: ps.BagGradient(bags, values)})
    assert client.state(name, [7])["h"].tolist() == [[9] * 8]


def test_a_shard_without_room_refuses_bags_for_all():
    with LocalCluster(2, memory_limit=200_000) as cluster, cluster.connect() as client:
        client.create_table("t", 16, optimizer=ps.Sgd(1.0))
        ids = np.arange(10_000)
        crowded = ids[client._directory.view.layout.owners_of(ids) == 1]
        bags = ps.Bags(np.append(crowded, ids[:20])[None])
        with pytest.raises(ps.LimitError, match="no memory for new rows of 't'"):
            client.push({"t": ps.BagGradient(bags, np.ones((1, 16)))})
        assert client.status()["parameters"]["t"]["rows"] == 0


class Elsewhere:
    """Speaks only DLPack. From a GPU, like CuPy, it gives only a copy on the host when asked."""

    def __init__(self, array, device):
        self._array, self._device = np.asarray(array), device

    def __dlpack_device__(self):
        return self._device, 0

    def __dlpack__(self, *, dl_device=None, copy=None, **options):
        if self._device != 1 and dl_device != (1, 0):
            raise BufferError("this array is on a GPU")
        return self._array.__dlpack__(**options)


def on_card(kind):
    def convert(array):
        if kind == "cupy":
            return pytest.importorskip("cupy").asarray(array)
        if not torch.cuda.is_available():
            pytest.skip("PyTorch has no GPU")
        return torch.tensor(array, device="cuda")

    return pytest.param(convert, marks=pytest.mark.gpu, id=kind)


@pytest.mark.parametrize(
    "convert",
    [
        lambda array: Elsewhere(array, 1),
        lambda array: Elsewhere(array, 2),
        lambda array: torch.tensor(array, requires_grad=array.dtype.kind == "f"),
        lambda array: torch.tensor(
            array, dtype=torch.bfloat16 if array.dtype.kind == "f" else None
        ),
        on_card("cupy"),
        on_card("torch"),
    ],
)
def test_a_push_takes_any_dlpack_array(cluster, name, convert):
    ids, values = convert(np.array([[1], [2]])), np.array([[1.0, 2.0], [3.0, 4.0]])
    names = bagged, sliced, dense = [f"{name} {n}" for n in range(3)]
    with cluster.connect() as client:
        for table in names[:2]:
            client.create_table(table, 2, optimizer=ps.Sgd(1.0), init=ps.Zeros())
        client.create_parameter(dense, np.zeros((2, 2)), optimizer=ps.Sgd(1.0))
        gradients = {
            bagged: ps.BagGradient(ps.Bags(ids), convert(values)),
            sliced: ps.GradientSlice(ids, convert(values[:, None])),
            dense: convert(values),
        }
        for rows in client.push_pull(gradients, {bagged: ids, sliced: ids, dense: None}).values():
            assert (rows.reshape(2, 2) == -values).all()
