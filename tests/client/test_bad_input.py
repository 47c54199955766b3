"""Bad input gets an error that names the cause, and changes no shard."""

import os
import pickle
import socket

import numpy as np
import pytest

import ps
from tests.training import counter, ones

IDS = np.arange(64)
GOOD = np.ones((64, 2), np.float32)


def spoiled(value, dtype=np.float32, shape=(64, 2)):
    values = np.ones(shape, dtype)
    values.flat[-1] = value
    return values


@pytest.fixture
def declared(client):
    counter(client, "good")
    client.create_table("t", 2, optimizer=ps.Adagrad())
    client.create_table("frozen", 2, optimizer=None)
    client.create_parameter("w", np.zeros((200_000, 2)), optimizer=ps.Sgd())
    client.create_parameter("rowwise", GOOD, optimizer=ps.Adagrad(rowwise=True))
    return client


def snapshot(client):
    pulled = client.pull_many({"good": IDS, "t": IDS, "w": None})
    return {name: rows.tobytes() for name, rows in pulled.items()}, client.status()["parameters"]


@pytest.mark.parametrize(
    ("name", "gradient", "message"),
    [
        ("t", ps.GradientSlice(IDS, spoiled(np.nan)), "NaN.*'t' at id 63"),
        ("t", ps.GradientSlice(IDS, spoiled(-np.inf)), "infinity.*'t'"),
        ("t", ps.GradientSlice(IDS, spoiled(1e39, np.float64)), "float32.*'t'"),
        ("t", ps.GradientSlice(IDS, spoiled(1e30)), "'t'.*overflow"),
        ("w", ps.GradientSlice([1, 1], np.full((2, 2), 3e38)), "'w'.*overflow"),
        ("w", ps.GradientSlice([1, 1], [[np.inf, 0], [-np.inf, 0]]), "infinity.*'w'"),
        ("w", spoiled(np.nan, shape=(200_000, 2)), "NaN.*'w'"),
        ("t", ps.GradientSlice(IDS, np.ones((64, 3))), r"'t'.*shape \(64, 2\)"),
        ("t", ps.GradientSlice(IDS, np.ones(128)), "shape"),
        ("w", np.ones((2, 200_000)), "shape"),
        ("t", ps.GradientSlice(IDS * 1.0, GOOD), "'t' must be integers"),
        ("t", ps.GradientSlice(IDS > 3, GOOD), "must be integers"),
        ("t", ps.GradientSlice([2**63], GOOD[:1]), "int64"),
        ("t", ps.GradientSlice([-1, 2**63], GOOD[:2]), "int64"),
        ("t", ps.GradientSlice([2**70], GOOD[:1]), "int64"),
        ("t", ps.GradientSlice([[1], [2, 3]], GOOD), "do not form an array"),
        ("t", ps.GradientSlice(IDS, GOOD * 1j), "real numbers"),
        ("t", ps.GradientSlice([1], [["1", "2"]]), "real numbers"),
        ("w", None, "real numbers"),
        ("w", ps.GradientSlice([200_000], GOOD[:1]), "200000 is out of range for 'w'"),
        ("w", ps.GradientSlice([-1], GOOD[:1]), "-1 is out of range"),
        ("t", GOOD, "GradientSlice"),
        ("rowwise", GOOD, "rowwise"),
        ("frozen", ps.GradientSlice(IDS, GOOD), "no optimizer"),
        ("goood", GOOD, "did you mean 'good'"),
        (7, GOOD, "must be a string"),
    ],
)
def test_a_refused_push_changes_nothing(declared, name, gradient, message):
    before = snapshot(declared)
    with pytest.raises(ps.Error, match=message) as caught:
        declared.push({**ones(IDS, "good"), name: gradient})
    assert isinstance(caught.value, ValueError)
    assert snapshot(declared) == before
    declared.push(ones(IDS, "good"))
    assert snapshot(declared) != before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.pull("t"), "which ids"),
        (lambda c: c.pull("t", [0.5]), "integers"),
        (lambda c: c.pull("w", [200_000]), "out of range"),
        (lambda c: c.pull("t", IDS, source="ema"), "keeps no ema"),
        (lambda c: c.pull_many({}, source="h"), "source must be"),
        (lambda c: c.pull({"t": IDS}), "pull_many"),
        (lambda c: c.pull_many(["t"]), "dict"),
        (lambda c: c.push(ones(IDS, "good"), lr={"good": -1}), "lr of 'good'"),
        (lambda c: c.push(ones(IDS, "good"), lr={"t": 1}), "no gradient"),
        (lambda c: c.push_pull(ones(IDS, "good"), {"w": [-1]}), "out of range"),
        (lambda c: c.assign("t", IDS, spoiled(np.nan)), "NaN"),
        (lambda c: c.create_table("t", 3, optimizer=ps.Adagrad()), r"exists with shape \[2\]"),
        (lambda c: c.create_table("t", 2, optimizer=ps.Adagrad(lr=9)), "exists with optimizer"),
        (lambda c: c.create_parameter("t", GOOD, optimizer=ps.Adagrad()), "kind table"),
        (lambda c: c.create_table("new", 0, optimizer=None), "dim"),
        (lambda c: c.create_table("new", 2.0, optimizer=None), "dim"),
        (lambda c: c.create_table("new", 10**6, optimizer=None), "65,536"),
        (lambda c: c.create_table("n" * 256, 2, optimizer=None), "limit is 255"),
        (lambda c: c.create_table("", 2, optimizer=None), "name"),
        (lambda c: c.create_table("new", 2, optimizer="adam"), "optimizer"),
        (lambda c: c.create_table("new", 2, optimizer=None, init=0.1), "init"),
        (lambda c: c.create_table("new", 2, optimizer=None, init=ps.Normal(-1)), "std"),
        (lambda c: c.create_table("new", 2, optimizer=None, max_rows=0), "max_rows"),
        (lambda c: c.create_parameter("new", [np.inf], optimizer=None), "infinity"),
        (lambda c: c.create_parameter("new", [], optimizer=None), "shape"),
        (lambda c: c.scale(0), "shards"),
        (lambda c: c.save(3), "path"),
        (lambda c: c.save("\udcff"), "not valid UTF-8"),
        (pickle.dumps, "pickled"),
    ],
)
def test_other_bad_calls(declared, call, message):
    before = snapshot(declared)
    with pytest.raises(ps.InvalidError, match=message):
        call(declared)
    assert snapshot(declared) == before


def test_an_optimizer_with_two_states_keeps_to_one_kind(cluster, name):
    with cluster.connect() as one, cluster.connect() as other:
        counter(one, f"{name}t")
        one.create_parameter(name, GOOD, optimizer=ps.DecayAdagrad(beta1=0.5))
        one.push({name: GOOD})
        with pytest.raises(ps.InvalidError, match="has had dense gradients"):
            other.push({**ones(IDS, f"{name}t"), name: ps.GradientSlice([0], GOOD[:1])})
        assert not one.pull(f"{name}t", IDS).any()


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "bsp"},
        {"mode": "sync"},
        {"mode": "sync", "rank": 2, "workers": 2},
        {"mode": "sync", "workers": 1, "max_staleness": 1},
        {"max_staleness": -1},
        {"transport": "udp"},
        {"timeout": float("inf")},
        {"wire": "int8"},
    ],
)
def test_bad_options(cluster, options):
    with pytest.raises(ps.InvalidError):
        cluster.connect(**options)


def test_the_token_is_needed_and_the_same_user_finds_it(cluster, monkeypatch):
    with pytest.raises(ps.AuthError, match="token"):
        cluster.connect(token="wrong")
    monkeypatch.setenv("SHARDWELL_ADDRESS", cluster.address)
    with ps.connect() as client:
        assert len(client.status()["shards"]) == 3


def test_a_dead_address_is_named():
    with socket.socket() as bound:  # and so not anyone else's
        bound.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{bound.getsockname()[1]}"
        with pytest.raises(ps.UnavailableError, match=address):
            ps.connect(address, timeout=0.3)


def test_a_refused_background_push_is_never_silent(cluster, name):
    bad = {name: ps.GradientSlice([1], [[np.nan]])}
    with pytest.warns(ps.LostPushWarning, match="NaN") as warned, cluster.connect() as client:
        counter(client, name)
        with pytest.raises(ps.InvalidError, match="NaN"):
            client.push_async(bad).result()
        client.push_async(bad)
        client.pull_async({name: [1]}).result()
    assert len(warned) == 1


def test_a_closed_client_says_so(cluster):
    client = cluster.connect()
    client.close()
    client.close()
    with pytest.raises(ps.Error, match="closed"):
        client.status()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_told_to_connect_and_leaves_its_parent_alone(client, name):
    counter(client, name)
    client.push(ones(IDS, name))
    if (child := os.fork()) == 0:
        code = 1
        try:
            client.pull(name, IDS)
        except ps.Error as error:
            client.close()
            code = 0 if "forked child" in str(error) else 2
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
    assert (client.pull(name, IDS) == 1).all()


@pytest.mark.parametrize("width", [1, 4, 23, 64])
def test_every_column_of_a_sum_is_checked_and_only_its_end_counts(client, name, width):
    client.create_table(name, width, optimizer=ps.Adagrad(lr=1), init=ps.Zeros())
    large = np.float32(0.75 * ps.Adagrad().gradient_limit)
    for column in range(width):
        values = np.zeros((4, width), np.float32)
        values[:, column] = large, large, -large, -large
        with pytest.raises(ps.InvalidError, match="with duplicates added"):
            client.push({name: ps.GradientSlice([5, 5], values[:2])})
        with pytest.raises(ps.InvalidError, match="with duplicates added"):
            client.push({name: ps.GradientSlice([5], 2 * values[:1])})
        client.push({name: ps.GradientSlice([5, 5, 5, 5], values)})
    assert not client.pull(name, [5]).any() and client.state(name)["step"] == width
