"""Checkpoints through s3fs, in moto's S3 server on loopback."""

import io
import logging
import os
import secrets
import subprocess
import sys
import threading
from urllib.parse import parse_qs

import boto3
import fsspec
import numpy as np
import pytest
from moto.server import create_backend_app
from werkzeug.serving import make_server

import ps
from ps.coordinator import checkpoints as saving
from ps.shard import snapshot_task as task
from ps.storage.checkpoint.manifest import list_checkpoints, prune
from ps.storage.fs import remote
from ps.storage.fs.opener import open_folder
from tests.local import LocalCluster
from tests.shared import ROOT
from tests.storage.saves import rows, save, table
from tests.training import counter, ones

IDS = np.arange(99)
DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


class Store:
    """Stands before moto, to enforce a policy or to stop answering."""

    def __init__(self):
        self.app = create_backend_app("s3")
        self.prefix = None  # If it is set, only keys below it are allowed.
        self.silent = lambda method, path: False
        self.back = threading.Event()

    def __call__(self, environ, respond):
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        if self.silent(method, path):
            environ["wsgi.input"] = io.BytesIO(environ["wsgi.input"].read(self.length(environ)))
            self.back.wait(60)
        if self.prefix is None:
            return self.app(environ, respond)
        key = path[1:].partition("/")[2]
        listed = parse_qs(environ["QUERY_STRING"]).get("prefix", [""])[0]
        if (key or listed).startswith(self.prefix):
            status = []
            body = self.app(environ, lambda *given: status.extend(given))
            if not (key and status[0].startswith("404")):  # That would take the right to list all.
                respond(*status)
                return body
        respond("403 Forbidden", [("Content-Type", "application/xml")])
        return [] if method == "HEAD" else [DENIED]

    @staticmethod
    def length(environ):
        return int(environ.get("CONTENT_LENGTH") or 0)


@pytest.fixture(scope="module")
def server():
    store = Store()
    listener = make_server("127.0.0.1", 0, store, threaded=True)
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{listener.port}",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", {})
        patch.setattr(logging.getLogger("werkzeug"), "disabled", True)
        store.client = boto3.client("s3")
        yield store
        fsspec.get_filesystem_class("s3").clear_instance_cache()
    listener.shutdown()


@pytest.fixture
def store(server):
    server.bucket = f"bucket-{secrets.token_hex(4)}"
    server.url = f"s3://{server.bucket}"
    server.client.create_bucket(Bucket=server.bucket)
    server.back = threading.Event()
    yield server
    server.prefix, server.silent = None, lambda method, path: False
    server.back.set()


@pytest.fixture(scope="module")
def client(server):
    with LocalCluster(2) as cluster, cluster.connect() as client:
        counter(client)
        client.push(ones(IDS))
        yield client


def keys(store):
    return [one["Key"] for one in store.client.list_objects_v2(Bucket=store.bucket)["Contents"]]


def test_a_checkpoint_and_its_increment_restore_from_a_bucket(store):
    with LocalCluster(2) as cluster, cluster.connect() as client:
        counter(client)
        for _ in range(2):  # The second save replaces the first.
            client.push(ones(IDS))
            client.save(f"{store.url}/run/full")
        client.push(ones(IDS[:5]))
        assert client.save(f"{store.url}/run/more", base=f"{store.url}/run/full")["rows"] == 5
    assert len(keys(store)) == 2 * 3  # Each has a manifest, and a chunk from each shard.
    with LocalCluster(3, restore=f"{store.url}/run/more") as cluster, cluster.connect() as client:
        assert (client.pull("count", IDS)[:, 0] == 2 + (IDS < 5)).all()


@pytest.mark.parametrize("name", ["lr*", "lr?", "lr[1]"])
@pytest.mark.parametrize("scheme", ["s3", "memory"])
def test_a_path_is_not_a_pattern(store, client, scheme, name):
    top = f"{scheme}://{store.bucket}"
    for path in (f"{top}/lr1", f"{top}/{name}"):
        client.save(path)
        assert (ps.load(path).pull("count", IDS) == 1).all()
        assert len(open_folder(path).names()) == 3
    prune(top, 0, name)
    assert open_folder(top).names() == ["lr1"]
    assert (ps.load(f"{top}/lr1").pull("count", IDS) == 1).all()


def test_a_mistyped_bucket_is_not_created(store, client):
    with pytest.raises(ps.StorageError, match="there is no bucket 'mistyped'"):
        client.save("s3://mistyped/run")
    assert "mistyped" not in [one["Name"] for one in store.client.list_buckets()["Buckets"]]


def test_rights_to_one_prefix_are_enough(store, client):
    store.prefix = "team/"
    for name in ("a", "b"):
        client.save(f"{store.url}/team/{name}")
    prune(f"{store.url}/team", 1, "")
    (kept,) = list_checkpoints(f"{store.url}/team")
    assert (ps.load(kept.path).pull("count", IDS) == 1).all()
    with pytest.raises(ps.StorageError, match=r"other/a/chunk.*Access Denied"):
        client.save(f"{store.url}/other/a")


def test_a_silent_store_ends_the_save_and_keeps_the_old_checkpoint(store, client, monkeypatch):
    client.save(f"{store.url}/a")
    monkeypatch.setattr(task, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(saving, "_DISCARD_SECONDS", 0.1)
    store.silent = lambda method, path: True
    with pytest.raises(ps.StorageError, match=f"abandoned .* {store.url}/a did not answer"):
        client.save(f"{store.url}/a")
    store.silent = lambda method, path: False
    assert (ps.load(f"{store.url}/a").pull("count", IDS) == 1).all()


def test_a_manifest_that_arrives_late_finds_its_chunks(store, client, monkeypatch):
    def silent(method, path):
        if method == "PUT" and path.endswith("/manifest.json.tmp"):
            monkeypatch.setattr(remote, "ANSWER_SECONDS", 0.5)  # for the next call, the copy
        elif method == "PUT" and path.endswith("/manifest.json"):
            monkeypatch.setattr(remote, "ANSWER_SECONDS", 20.0)
            return True
        return False

    store.silent = silent
    with pytest.raises(ps.StorageError, match=r"did not answer.*may yet turn out to be complete"):
        client.save(f"{store.url}/a")
    assert sum(key.startswith("a/chunk-") for key in keys(store)) == 2


FORKING = """
import os, sys, ps

model = ps.load(sys.argv[1])
if (child := os.fork()) == 0:
    print(model.pull("t", [3]).item(), flush=True)
    os._exit(0)
os.waitpid(child, 0)
print(model.pull("t", [3]).item())
"""


def test_a_loaded_url_can_be_read_on_both_sides_of_a_fork(store):
    save(open_folder(f"{store.url}/a"), "a", [rows("t", [3], [7])], specs=[table("t")])
    command = [sys.executable, "-c", FORKING, f"{store.url}/a"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["7.0", "7.0"], done.stderr
