"""`scan`, `contains` and `delete`, on a cluster and on its checkpoints."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ps
from ps.tables import listing
from tests import training
from tests.cluster.support import in_thread
from tests.local import LocalCluster
from tests.scans import scanned
from tests.training import IDS, counter, ones

_numbers = itertools.count()


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(3) as own:
        yield own


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(listing, "PAGE_IDS", 16)
    monkeypatch.setattr(listing, "PIECE_SLOTS", 37)


@pytest.fixture(scope="module")
def trained(cluster, tmp_path_factory):
    """Trains the model of every kind of table. Returns the last of a chain of its checkpoints."""
    top = tmp_path_factory.mktemp("chain")
    with cluster.connect() as client:
        training.create(client)
        for link in range(3):
            training.train(client, range(3 * link, 3 * link + 3))
            for name in training.TABLES:
                client.delete(name, IDS[link::7])
            client.save(top / str(link), base=top / str(link - 1) if link else None)
    return top / "2"


def check_against_pulls(source, client):
    for name in training.TABLES:
        seen = []
        for ids, rows, state in source.scan(name, state=True, batch_rows=50):
            assert 0 < len(ids) <= 50 and (ids.dtype, rows.dtype) == (np.int64, np.float32)
            np.testing.assert_array_equal(rows, client.pull(name, ids), strict=True)
            expected = client.state(name, ids)
            assert state.keys() == expected.keys() - {"step", "S"}
            for symbol, values in state.items():
                np.testing.assert_array_equal(values, expected[symbol], strict=True)
            seen += ids.tolist()
        assert len(seen) == client.status()["parameters"][name]["rows"] > 0
        assert sorted(seen) == sorted(IDS[source.contains(name, IDS)].tolist())
        assert not source.contains(name, IDS[2::7]).any()
    averages = scanned(source, "adam", source="ema")
    assert [*averages.values()] == client.pull("adam", [*averages], source="ema").tolist()
    assert averages != scanned(source, "adam")


def test_a_scan_gives_what_pulls_do(trained, client):
    check_against_pulls(client, client)


def test_a_scan_of_a_chain_gives_what_the_cluster_has(trained, cluster):
    with cluster.connect() as client:
        check_against_pulls(ps.load(trained), client)


def test_a_scan_is_exact_whatever_the_wire(trained, cluster):
    with cluster.connect(wire="bfloat16") as client:
        assert scanned(client, "adam") == scanned(ps.load(trained), "adam")


def test_batches_are_the_callers_own(client, name):
    counter(client, name, 64)
    ids = np.arange(3000)
    client.assign(name, ids, np.repeat(ids[:, None], 64, axis=1))
    for own, rows in list(client.scan(name, batch_rows=700)):
        assert (rows == own[:, None]).all() and rows.flags.writeable


def test_a_deleted_row_starts_afresh(client, name):
    client.create_table(name, 3, optimizer=ps.Adagrad(0.1, initial_accumulator=2, ema=ps.Ema(0.5)))
    initial = client.pull(name, IDS)
    assert not list(client.scan(name)) and not client.contains(name, IDS).any()
    client.push(ones(IDS, name, 3))
    trained = client.pull(name, IDS)
    client.delete(name, np.stack([IDS[::2], IDS[::2]]))
    client.delete(name, [10**12])
    client.delete(name, [])
    assert client.contains(name, IDS.reshape(-1, 2)).tolist() == [[False, True]] * 151
    assert client.contains(name, IDS[1]).shape == () and client.contains(name, []).shape == (0,)
    for source in ("weights", "ema"):
        np.testing.assert_array_equal(client.pull(name, IDS[::2], source=source), initial[::2])
    np.testing.assert_array_equal(client.pull(name, IDS[1::2]), trained[1::2])
    state = client.state(name, IDS[:2])
    assert (state["step"], state["h"][:, 0].tolist()) == (1, [2, 3])
    client.push(ones(IDS[::2], name, 3))
    np.testing.assert_array_equal(client.pull(name, IDS), trained)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda source: source.scan("adan"), "adam"),
        (lambda source: source.scan(3), "3"),
        (lambda source: source.scan("lars"), "is for tables"),
        (lambda source: source.scan("mean", source="ema"), "keeps no ema"),
        (lambda source: source.scan("mean", source="m"), "source"),
        (lambda source: source.scan("mean", state="yes"), "state"),
        (lambda source: source.scan("mean", batch_rows=0), "batch_rows"),
        (lambda source: source.scan("mean", batch_rows=1.5), "batch_rows"),
        (lambda source: source.contains("adan", [1]), "adam"),
        (lambda source: source.contains("lars", [1]), "is for tables"),
        (lambda source: source.contains("mean", [1.5]), "integer"),
        (lambda source: source.contains("mean", None), "mean"),
    ],
)
def test_bad_arguments_are_refused_by_the_call_itself(trained, cluster, call, message):
    with cluster.connect() as client:
        for source in (client, ps.load(trained)):
            with pytest.raises(ps.InvalidError, match=message):
                call(source)


def test_a_bad_deletion_changes_nothing(trained, cluster):
    with cluster.connect() as client:
        before = training.everything(client)
        for name, ids in (("adan", [1]), ("lars", [1]), ("adam", [1.5]), ("adam", None)):
            with pytest.raises(ps.InvalidError, match=name):
                client.delete(name, ids)
        assert training.everything(client) == before


SOME_IDS = st.lists(st.sampled_from(IDS[::3].tolist() + IDS[-2:].tolist()), max_size=60)


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.sampled_from(["push", "assign", "delete", "save"]), SOME_IDS), max_size=12
    )
)
def test_any_writes_leave_what_a_dict_has(cluster, tmp_path, calls):
    model, base = {}, None
    with cluster.connect(namespace=f"dict{next(_numbers)}") as client:
        counter(client)
        for call, ids in [*calls, ("save", IDS.tolist())]:
            if call == "push":
                client.push(ones(ids))
                for id_ in ids:
                    model[id_] = [model.get(id_, [0])[0] + 1]
            elif call == "assign":
                client.assign("count", ids, np.full((len(ids), 1), 100))
                model |= {id_: [100] for id_ in ids}
            elif call == "delete":
                client.delete("count", ids)
                model = {id_: row for id_, row in model.items() if id_ not in ids}
            else:
                base = client.save(tmp_path / str(next(_numbers)), base=base)["path"]
                for source in (client, ps.load(base)):
                    assert scanned(source, "count") == model
                    assert source.contains("count", ids).tolist() == [i in model for i in ids]


def test_a_row_that_stays_comes_once_through_scaling_restarts_and_deletions(small_pages):
    staying, others = np.arange(400), np.arange(400, 800)
    with LocalCluster(2) as cluster, cluster.connect() as client, cluster.connect() as other:
        counter(client)
        client.push(ones(np.random.default_rng(0).permutation(800)))
        events = {
            3: lambda: other.delete("count", others[::2]),
            9: lambda: other.scale(3),
            15: lambda: cluster.restart(1),
            21: lambda: other.alter("count", max_rows=10**6),
            27: lambda: other.push(ones(others + 400)),
            33: lambda: other.scale(1),
            39: lambda: cluster.restart(0),
            45: lambda: client.delete("count", others),
        }
        seen = []
        for number, (ids, rows) in enumerate(client.scan("count", batch_rows=7)):
            assert (rows == 1).all()
            seen += ids.tolist()
            events.pop(number, lambda: None)()
    assert not events and len(seen) == len(set(seen)) and set(staying) <= set(seen)


def test_a_row_that_stays_comes_once_while_others_are_evicted(cluster, name, monkeypatch):
    """Rows move to other slots between the pieces of one pass over the index."""
    monkeypatch.setattr(listing, "PIECE_SLOTS", 5)
    staying, rng, scans = np.arange(300), np.random.default_rng(0), []
    with cluster.connect() as client, cluster.connect() as worker:
        client.create_table(name, 1, optimizer=ps.Sgd(1.0), max_age=2)

        def push():
            ids = np.concatenate([staying, rng.integers(10**6, 10**12, 600)])
            worker.push(ones(rng.permutation(ids), name))

        push()
        scanning = in_thread(lambda: scans.extend(scanned(client, name) for _ in range(5)))
        while not scanning.done():
            push()
        scanning.result()
    assert all(set(staying) <= scan.keys() for scan in scans)


def test_a_scan_says_so_if_its_rows_are_replaced(cluster, name, tmp_path):
    with cluster.connect() as client, cluster.connect() as other:
        counter(client, name)
        client.push(ones(IDS, name))
        client.save(tmp_path, names=[name])
        for change, message in (
            (lambda: other.restore(tmp_path), "restored or altered during the scan"),
            (lambda: other.alter(name, optimizer=ps.Adam(), reset_state=True), "or altered"),
            (lambda: other.drop(name), "has been dropped"),
        ):
            batches = client.scan(name, batch_rows=10)
            next(batches)
            change()
            with pytest.raises(ps.InvalidError, match=message):
                list(batches)
