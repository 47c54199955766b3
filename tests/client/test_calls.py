"""What pulls and pushes do, on every transport."""

import json
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ps
from tests.training import counter, ones

ENDS = [0, -1, 2**63 - 1, -(2**63)]


def test_a_pull_changes_nothing_and_the_first_push_stores_the_initial_row(client, name):
    client.create_table(name, 8, optimizer=ps.Sgd(lr=1.0), seed=3)
    first = client.pull(name, ENDS)
    assert len(np.unique(first, axis=0)) == 4
    assert client.status()["parameters"][name]["rows"] == 0
    client.push({name: ps.GradientSlice(ENDS, np.ones((4, 8)))})
    assert_array_equal(client.pull(name, ENDS), first - 1)
    assert client.status()["parameters"][name]["rows"] == 4


@pytest.mark.parametrize(("dedup", "expected"), [("sum", -6.0), ("mean", -2.0), (None, -6.0)])
def test_duplicates(client, name, dedup, expected):
    client.create_table(name, 1, optimizer=ps.Sgd(lr=1.0, dedup=dedup), init=ps.Zeros())
    client.push({name: ps.GradientSlice([5, 9, 5, 5], [[1], [7], [2], [3]])})
    assert client.pull(name, [5, 9]).tolist() == [[expected], [-7.0]]


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "ids",
    [
        [],
        np.empty((0, 3), np.int32),
        7,
        [1, 2, 3],
        range(4),
        np.array([1, 2], np.int32),
        np.array([1, 2**63 - 1], np.uint64),
        np.array([1, 2], ">i8"),
        np.arange(12)[::-3],
        np.arange(24).reshape(2, 3, 4).transpose(2, 0, 1),
        read_only(np.arange(3)),
        np.frombuffer(b"\0" + np.arange(3).tobytes(), np.int64, offset=1),
        ENDS,
    ],
    ids=lambda ids: type(ids).__name__,
)
def test_ordinary_ids_and_values_just_work(client, name, ids):
    counter(client, name, 2)
    shape = (*np.shape(ids), 2)
    values = np.random.default_rng(0).integers(1, 9, shape[::-1]).T.astype(np.float64)
    client.push({name: ps.GradientSlice(ids, read_only(values))})
    pulled = client.pull(name, ids)
    assert (pulled.shape, pulled.dtype) == (shape, np.float32)
    assert_array_equal(pulled, -values)
    assert client.state(name)["step"] == 1


@pytest.mark.parametrize("shape", [(), (5,), (3, 2, 2), (1, 300_001), (300_001,), (1001, 333)])
def test_parameters_of_any_shape(client, name, shape):
    value = np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)
    client.create_parameter(name, value, optimizer=ps.Sgd(lr=1.0))
    client.push({name: 3 * value})
    assert_array_equal(client.pull(name), -2 * value, strict=shape != ())
    if shape:
        rows = [shape[0] - 1, 0, shape[0] // 3, shape[0] - 1]
        client.push({name: ps.GradientSlice(rows, np.ones((4, *shape[1:])))})
        expected = -2 * value
        np.subtract.at(expected, rows, 1)
        assert_array_equal(client.pull(name, rows), expected[rows])
        assert_array_equal(client.pull(name), expected)


def test_large_messages_need_no_setting(client, name):
    counter(client, name, 256)
    ids = np.arange(20_000)  # about 7 MB for each shard
    values = np.random.default_rng(0).random((len(ids), 256), np.float32)
    client.push({name: ps.GradientSlice(ids, values)})
    assert_array_equal(client.pull(name, ids), -values)


def test_many_names_take_one_request_per_shard(client, name):
    names = [f"{name}/{i}" for i in range(26)]
    for table in names:
        counter(client, table)
    ids = np.arange(100)
    before = client.status()["shards"]
    client.push({table: ones(ids)["count"] for table in names})
    pulled = client.pull_many(dict.fromkeys(names, ids))
    assert list(pulled) == names and all((rows == 1).all() for rows in pulled.values())
    for old, new in zip(before, client.status()["shards"], strict=True):
        assert (new["pushes"] - old["pushes"], new["pulls"] - old["pulls"]) == (1, 1)


def test_the_first_value_wins_on_all_shards(cluster, name):
    def create(value):
        with cluster.connect() as client:
            client.create_parameter(name, np.full(600_000, value), optimizer=ps.Sgd())

    threads = [threading.Thread(target=create, args=(value,)) for value in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    with cluster.connect() as client:
        assert len(np.unique(client.pull(name))) == 1


def test_a_warm_start_counts_only_once(client, name):
    for value in (1.0, 2.0):
        rows = np.arange(50), np.full((50, 2), value)
        client.create_table(name, 2, optimizer=None, init=ps.Zeros(), rows=rows)
    assert client.pull(name, [0, 49, 50]).tolist() == [[1, 1], [1, 1], [0, 0]]


def test_assign_keeps_the_state_and_the_last_duplicate_wins(client, name):
    client.create_table(name, 1, optimizer=ps.Adagrad(lr=1.0))
    client.push({name: ps.GradientSlice([1], [[3]])})
    client.assign(name, [1, 2, 1], [[10], [20], [30]])
    assert client.pull(name, [1, 2]).tolist() == [[30], [20]]
    state = client.state(name, [1, 2, 3])
    assert (state["step"], state["h"].tolist()) == (1, [[9], [0], [0]])


def test_a_rate_given_with_a_push_is_for_that_push(client, name):
    counter(client, name)
    client.push(ones([1], name), lr={name: 0.25})
    client.push(ones([1], name), lr={name: 0})
    client.push(ones([1], name))
    assert client.pull(name, 1).tolist() == [1.25]


def test_a_pulled_array_never_changes(client, name):
    counter(client, name)
    client.create_parameter(f"{name}w", np.zeros(400_000), optimizer=ps.Sgd(lr=1.0))
    wanted = {name: np.arange(999), f"{name}w": None}
    kept = [client.pull_many(wanted), {name: client.pull(f"{name}w")}]
    for _ in range(3):
        fresh = client.push_pull(
            {**ones(np.arange(999), name), f"{name}w": -np.ones(400_000)}, wanted
        )
    assert all((array == 3).all() for array in fresh.values())
    assert not any(array.any() for pulled in kept for array in pulled.values())


def test_ids_changed_in_place_after_a_pull_are_routed_afresh(client, name):
    counter(client, name)
    ids = np.arange(50)
    client.pull(name, ids)
    ids[7] = 1000
    client.push(ones(ids, name))
    assert client.pull(name, [7, 1000]).tolist() == [[0], [1]]


def test_a_push_finds_rows_that_came_or_went_since_its_pull(cluster, client, name):
    client.create_table(name, 1, optimizer=ps.Sgd(lr=1.0), init=ps.Zeros(), max_age=2)
    ids = np.arange(9000)
    with cluster.connect() as other:
        for between, expected in (([ids], 2), ([ids + 9000] * 2, 1), ([], 2)):
            client.pull(name, ids)
            for pushed in between:
                other.push(ones(pushed, name))
            client.push(ones(ids, name))
            assert (client.pull(name, ids) == expected).all()


def test_futures_take_effect_in_order_and_copy_their_input(client, name):
    counter(client, name)
    ids, values = np.arange(9), -np.ones((9, 1), np.float32)
    futures = []
    for _ in range(20):
        client.push_async({name: ps.GradientSlice(ids, values)})
        futures.append(client.pull_async({name: ids}))
    last = client.push_pull_async({name: ps.GradientSlice(ids, values)}, {name: ids})
    values[:], ids[:] = 99, 0
    assert (client.pull(name, range(9)) == 21).all()
    assert [future.result()[name][8, 0] for future in [*futures, last]] == list(range(1, 22))


def test_threads_share_a_client(client, name):
    counter(client, name)
    seen = []

    def work(own):
        for _ in range(30):
            client.push(ones([own, -1], name))
            seen.append((own, client.pull(name, own).item()))

    threads = [threading.Thread(target=work, args=(own,)) for own in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(seen) == [(own, n) for own in range(6) for n in range(1, 31)]
    assert client.pull(name, -1).item() == 180


@pytest.mark.parametrize("wire", ["bfloat16", "float16"])
def test_a_narrow_wire_rounds_like_pytorch(cluster, transport, name, wire):
    import torch

    values = np.random.default_rng(0).normal(size=(301, 3)).astype(np.float32)
    rounded = torch.from_numpy(values).to(getattr(torch, wire)).float().numpy()
    with cluster.connect() as exact, cluster.connect(wire=wire, transport=transport) as narrow:
        counter(exact, name, 3)
        exact.create_parameter(f"{name}w", values, optimizer=ps.Sgd(lr=1.0))
        narrow.push({name: ps.GradientSlice(range(301), values)})
        assert_array_equal(exact.pull(name, range(301)), -rounded)
        assert_array_equal(narrow.pull(f"{name}w"), rounded)
        narrow.push({f"{name}w": values})
        assert_array_equal(exact.pull(f"{name}w"), values - rounded)
        narrow.assign(name, range(301), values)
        assert_array_equal(exact.pull(name, range(301)), values)


def test_status_is_plain_data(client):
    status = client.status()
    assert json.loads(json.dumps(status, allow_nan=False)) == status
    assert [shard["state"] for shard in status["shards"]] == ["serving"] * 3
    assert all({"pid", "node", "rows", "bytes"} <= shard.keys() for shard in status["shards"])


def test_a_callback_keeps_the_order_of_calls_and_may_wait_for_later_ones(cluster, name):
    seen, finished = [], threading.Event()

    def look(_):
        seen.append(client.pull(name, 0).item())
        seen.append(client.push_pull_async(ones([0], name), {name: 0}).result(30)[name].item())
        finished.set()

    with (
        cluster.connect(mode="sync", rank=0, workers=2) as client,
        cluster.connect(mode="sync", rank=1, workers=2) as late,
    ):
        counter(client, name)
        pushes = [client.push_async(ones([0], name)) for _ in range(5)]
        pushes[0].add_done_callback(look)
        late.close()  # which lets the first round end
        assert finished.wait(60)
    assert seen == [5, 6]


@pytest.mark.parametrize("dim", [1, 4])
def test_row_wise_state_has_one_number_for_each_row(client, name, dim):
    optimizer = ps.Adam(rowwise=True)
    client.create_table(name, dim, optimizer=optimizer)
    client.create_parameter(f"{name}w", np.zeros((3, dim)), optimizer=optimizer)
    for state in client.state(name, [7, 8, 9]), client.state(f"{name}w"):
        assert (state["m"].shape, state["v"].shape) == ((3, dim), (3,))


@pytest.mark.parametrize("schedule", [None, ps.schedules.Cyclical(stepsize=2, max_lr=1.0)])
def test_a_rate_of_zero_rests_under_any_schedule(client, name, schedule):
    client.create_table(name, 1, optimizer=ps.Sgd(lr=0.1, schedule=schedule), init=ps.Zeros())
    client.push(ones([1], name), lr={name: 0})
    assert client.pull(name, 1).item() == 0
