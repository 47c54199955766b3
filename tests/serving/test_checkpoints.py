"""A model server of a checkpoint, or of a folder in which new ones arrive."""

import itertools
import json
import logging
import shutil

import numpy as np
import pytest

import ps
from ps.client import pieces
from tests import training
from tests.cluster.support import wait_until
from tests.serving.support import QUICK, reader_of, weights
from tests.training import IDS


@pytest.mark.parametrize("mmap", [False, True])
def test_it_serves_what_a_restored_cluster_does(saved, client, mmap):
    client.restore(saved)
    with ps.serve(saved, mmap=mmap) as server, reader_of(server) as reader:
        assert reader.parameters() == client.parameters()
        assert not training.differences(weights(reader), weights(client))
        assert (
            reader.pull("split", [5, 69_999]).tobytes()
            == client.pull("split", [5, 69_999]).tobytes()
        )
    with (
        ps.serve(saved, names=["adam"], source="ema", mmap=mmap) as server,
        reader_of(server) as reader,
    ):
        assert [*reader.parameters()] == ["adam"]
        np.testing.assert_equal(reader.pull("adam", IDS), client.pull("adam", IDS, source="ema"))


@pytest.mark.parametrize(("dtype", "error"), [("bfloat16", 2**-8), ("int8", 1 / 254 + 1e-6)])
def test_rounded_rows_are_close_and_the_rest_is_exact(saved, dtype, error):
    exact = ps.load(saved)
    with ps.serve(saved, dtype=dtype) as server, reader_of(server) as reader:
        rows, expected = reader.pull("each", IDS), exact.pull("each", IDS)
        off = np.abs(rows - expected).max(1) / np.abs(expected).max(1)
        assert 0 < off.max() <= error and not off[~exact.contains("each", IDS)].any()
        np.testing.assert_equal(reader.pull("split"), exact.pull("split"))


@pytest.fixture
def save(client, tmp_path):
    """Saves a model whose row and parameter both hold a number."""
    training.counter(client)
    client.create_parameter("w", [0.0], optimizer=None)

    def save(number, name=None, **options):
        client.assign("count", IDS, np.full((len(IDS), 1), number))
        client.assign("w", None, [number])
        client.save(path := tmp_path / (name or f"saves/{number}"), **options)
        return path

    return save


def served(reader):
    found = reader.pull_many({"count": IDS, "w": None})
    (number,) = {*found["count"].ravel().tolist(), *found["w"].tolist()}
    return number


def chunk_of(path):
    return max(path.glob("chunk-*"), key=lambda file: file.stat().st_size)


def flip(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    return file


DAMAGES = {
    "a flipped bit": lambda path: flip(chunk_of(path)),
    "a short chunk": lambda path: (file := chunk_of(path), file.write_bytes(b"x"))[0],
    "a missing chunk": lambda path: (file := chunk_of(path), file.unlink())[0],
    "a cut manifest": lambda path: (file := path / "manifest.json", file.write_text("{"))[0],
    "no manifest": lambda path: ((path / "manifest.json").unlink(), path)[1],
}


@pytest.mark.parametrize("mmap", [False, True])
def test_it_takes_up_newer_checkpoints_whole_and_never_older_ones(save, tmp_path, mmap):
    save(1)
    (tmp_path / "saves/notes.txt").write_text("This is none.")
    with (
        ps.serve(tmp_path / "saves", interval=QUICK, mmap=mmap) as server,
        reader_of(server) as reader,
    ):
        scan = reader.scan("count", batch_rows=5)
        assert served(reader) == 1 and next(scan)
        second = save(2)
        wait_until(lambda: served(reader) == 2)
        with pytest.raises(ps.ConflictError, match=r"call client\.scan again"):
            list(scan)
        third = save(3, base=second)
        wait_until(lambda: served(reader) == 3)
        shutil.rmtree(third)
        (tmp_path / "saves/4").mkdir()
        (tmp_path / "saves/4/manifest.json").write_text("{")
        wait_until(lambda: server.status()["error"])
        assert served(reader) == 3 and server.status()["checkpoint"] == str(third)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_one_is_refused_by_name_until_it_is_whole(save, tmp_path, damage, mmap, caplog):
    save(1)
    good, arrived = save(2, "good"), tmp_path / "saves/2"
    bad = shutil.copytree(good, tmp_path / "bad")
    name = DAMAGES[damage](bad).name
    with pytest.raises((ps.StorageError, ps.NotFoundError), match=name):
        ps.serve(bad, mmap=mmap)
    caplog.set_level(logging.WARNING)
    with ps.serve(tmp_path / "saves", interval=QUICK, mmap=mmap) as server:
        bad.rename(arrived)
        reason = wait_until(lambda: server.status()["refused"])[str(arrived)]
        assert str(arrived) in reason
        if damage != "no manifest":  # That is how a save under way looks.
            assert name in reason and reason in caplog.text and server.status()["error"] == reason
        with reader_of(server) as reader, ps.serve(tmp_path / "saves") as late:
            assert served(reader) == 1 and late.status()["checkpoint"].endswith("/1")
            shutil.copytree(good, arrived, dirs_exist_ok=True)
            wait_until(lambda: served(reader) == 2)
            wait_until(lambda: not server.status()["refused"] and not server.status()["error"])


def test_a_path_may_be_saved_to_again_or_be_a_link(save, tmp_path):
    first, link = save(1), tmp_path / "current"
    link.symlink_to(save(2))
    with ps.serve(link, interval=QUICK, mmap=True) as server, reader_of(server) as reader:
        save(3, "saves/2")
        wait_until(lambda: served(reader) == 3)
        (tmp_path / "next").symlink_to(first)
        (tmp_path / "next").replace(link)
        wait_until(lambda: served(reader) == 1)


def test_a_checkpoint_that_lacks_a_wanted_name_is_refused(save, tmp_path):
    save(1)
    with ps.serve(tmp_path / "saves", names=["count", "w"], interval=QUICK) as server:
        save(2, names=["w"])
        assert "has no parameter 'count'" in wait_until(lambda: server.status()["error"])
        with reader_of(server) as reader:
            assert served(reader) == 1


def test_a_folder_is_served_for_one_namespace(cluster, tmp_path):
    for number, (namespace, name) in enumerate([("a", "a"), ("b", "b"), ("c", "namespace-c/1")]):
        with cluster.connect(namespace=namespace) as client:
            client.create_parameter("w", [number], optimizer=None)
            client.save(tmp_path / name)
    with pytest.raises(ps.InvalidError, match="has the namespaces 'a', 'b'; choose one"):
        ps.serve(tmp_path)
    with pytest.raises(ps.NotFoundError, match="no checkpoint of 'default'"):
        ps.serve(tmp_path, namespace="default")
    for number, namespace in enumerate("abc"):
        with (
            ps.serve(tmp_path, namespace=namespace) as server,
            reader_of(server, namespace=namespace) as reader,
        ):
            assert reader.pull("w") == [number]


def test_a_trainers_folder_and_an_object_store_are_served(save, tmp_path):
    save(1, "days/monday/checkpoint-7")
    (tmp_path / "days/monday/model.json").write_text(json.dumps({"checkpoint": "checkpoint-7"}))
    fsspec = pytest.importorskip("fsspec")
    fsspec.filesystem("memory").put(str(tmp_path / "days"), "/served", recursive=True)
    for path in (tmp_path / "days", tmp_path / "days/monday", "memory://served"):
        with ps.serve(path) as server, reader_of(server) as reader:
            assert served(reader) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"path": None}, "give the path"),
        ({"follow": "127.0.0.1:9"}, "give the path"),
        ({"path": "absent"}, "there is no checkpoint"),
        ({"path": 3}, "must be a path"),
        ({"path": "memory://x", "mmap": True}, "needs a local folder"),
        ({"path": None, "follow": "127.0.0.1:9", "mmap": True}, "is for checkpoints"),
        ({"path": None, "follow": "127.0.0.1:9", "source": "ema"}, "cannot be followed"),
        ({"path": None, "follow": "nowhere"}, "not host:port"),
        ({"mmap": True, "dtype": "int8"}, "leave out dtype"),
        ({"dtype": "int4"}, "dtype"),
        ({"source": "ema"}, "keeps no ema"),
        ({"names": []}, "names is empty"),
        ({"names": ["absent"]}, "has no parameter 'absent'"),
        ({"namespace": "a b"}, "a namespace has"),
        ({"interval": 0}, "interval must be"),
        ({"port": -1}, "port"),
        ({"metrics_port": 1 << 16}, "metrics_port"),
        ({"host": None}, "host must be"),
        ({"advertise": "front"}, "not host:port"),
        ({"token": "two words"}, "no spaces"),
        ({"client_token": ""}, "a token must be"),
        ({"tls": "yes"}, r"must be a ps\.Tls"),
    ],
)
def test_bad_options_are_refused(saved, options, words):
    with pytest.raises(ps.InvalidError, match=words):
        ps.serve(**{"path": saved} | options)


def test_a_save_of_some_names_does_not_pass_for_the_model(save, client, tmp_path):
    save(1)
    save(2, names=["w"])
    with ps.serve(tmp_path / "saves", interval=QUICK) as server, reader_of(server) as reader:
        assert "has no parameter 'count'" in wait_until(lambda: server.status()["error"])
        assert served(reader) == 1
        client.drop("count")
        client.save(tmp_path / "saves/3")
        wait_until(lambda: [*reader.parameters()] == ["w"])


def test_a_broken_folder_is_an_error_only_until_a_later_checkpoint_is_served(save, tmp_path):
    save(1)
    (save(2) / "manifest.json").write_text("{")
    with ps.serve(tmp_path / "saves", interval=QUICK) as server:
        assert "2/manifest.json" in server.status()["error"]
        save(3)
        wait_until(lambda: server.status()["loads"] == 2 and not server.status()["error"])
        assert [*server.status()["refused"]] == [str(tmp_path / "saves/2")]


def test_a_pull_in_pieces_is_of_one_checkpoint(save, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 400)
    save(1)
    with ps.serve(tmp_path / "saves", interval=QUICK) as server, reader_of(server) as reader:
        fetch, calls = reader._session._fetch, itertools.count()

        def fetch_and_swap(*arguments):
            if next(calls) == 2:
                save(2)
                wait_until(lambda: server.status()["loads"] == 2)
            return fetch(*arguments)

        monkeypatch.setattr(reader._session, "_fetch", fetch_and_swap)
        assert served(reader) == 2


def test_it_does_not_hand_out_the_environments_token(saved, monkeypatch):
    monkeypatch.setenv("SHARDWELL_TOKEN", "that-of-a-cluster")
    with ps.serve(saved) as server:
        assert server.token != "that-of-a-cluster"
        for token in (server.token, None):
            ps.connect(server.address, token=token).close()
