"""TLS settings, and connections with and without them."""

import os
import time
from pathlib import Path

import numpy as np
import pytest

from ps.errors import AuthError, InvalidError, UnavailableError
from ps.tls import Tls
from ps.transport.grpc import http2
from ps.transport.grpc import server as grpc_server
from ps.transport.network import Network
from tests.transport.certificates import issue
from tests.transport.echo import TOKEN, exchange, noise


@pytest.fixture
def files(tmp_path):
    return issue(tmp_path / "ours")


@pytest.fixture
def others(tmp_path):
    return issue(tmp_path / "others")


@pytest.mark.parametrize("mutual", [False, True])
def test_one_value_serves_both_ends_and_only_grpc_is_offered(serve, connect, files, mutual):
    tls = Tls(**files, mutual=mutual)
    endpoint = serve(tls=tls).endpoint
    link = connect(endpoint, tls=tls)
    assert endpoint[1:] == ("", "") and link.kind == "grpc"
    for size in (0, 9, 20_000_000):
        assert np.array_equal(exchange(link, payload=noise(size))[1], noise(size))
    with pytest.raises(UnavailableError, match="did not answer"):
        exchange(link, b"sleep 2", timeout=0.1)
    with pytest.raises(AuthError, match="token"):
        connect(endpoint, tls=tls, token="wrong")


def test_an_idle_encrypted_link_answers_pings(serve, connect, files, monkeypatch):
    monkeypatch.setattr(grpc_server, "PING_SECONDS", 0.25)
    monkeypatch.setattr(http2, "IDLE_POLL_SECONDS", 0.02)
    link = connect(serve(tls=Tls(**files)).endpoint, tls=Tls(ca=files["ca"]))
    time.sleep(2)
    assert exchange(link)[0] == b"head"


def test_a_client_with_tls_never_connects_directly(serve, connect, files):
    with pytest.raises(AuthError, match="server does not use TLS"):
        connect(serve().endpoint, tls=Tls(**files))
    for kind in ("tcp", "shm"):
        with pytest.raises(InvalidError, match="not encrypted"):
            Network(TOKEN, transport=kind, tls=Tls(**files))


@pytest.mark.parametrize("mutual", [False, True])
def test_mismatches_are_explained(serve, connect, files, others, mutual):
    endpoint = serve(tls=Tls(**files, mutual=mutual)).endpoint
    cases = [
        (None, "server uses TLS"),
        (Tls(), "certificate was refused"),
        (Tls(**others), "certificate was refused"),
        (Tls(**files, server_name="other.test"), "Hostname mismatch"),
    ]
    if mutual:
        cases += [(Tls(ca=files["ca"]), "mutual"), (Tls(**others | {"ca": files["ca"]}), "mutual")]
    for tls, reason in cases:
        with pytest.raises(AuthError, match=reason):
            connect(endpoint, tls=tls)


def test_an_expired_certificate_is_refused(serve, connect, tmp_path):
    tls = Tls(**issue(tmp_path, days=-1))
    with pytest.raises(AuthError, match="expired"):
        connect(serve(tls=tls).endpoint, tls=tls)


def test_server_name_replaces_the_address(serve, connect, tmp_path):
    files = issue(tmp_path, name="shardwell.test")
    tls = Tls(**files, server_name="shardwell.test")
    endpoint = serve(tls=tls).endpoint
    assert exchange(connect(endpoint, tls=tls))[0] == b"head"
    with pytest.raises(AuthError, match="server_name"):
        connect(endpoint, tls=Tls(**files))


def test_bad_settings_are_explained(serve, files, others, tmp_path):
    cases = [
        ({"ca": tmp_path / "missing"}, "cannot read the ca file.*missing"),
        ({"ca": files["key"]}, "holds no PEM certificate"),
        ({"ca": 3}, "must be the path"),
        ({"cert": files["cert"]}, "both or neither"),
        ({"ca": files["ca"], "mutual": True}, "needs ca, cert and key"),
        ({"mutual": "no"}, "True or False"),
        ({"server_name": ""}, "host name"),
        (files | {"key": others["key"]}, "not a usable PEM key"),
        (
            files | {"key": Path(files["key"]).read_text()},
            "^Tls: key must be the path of a PEM file$",
        ),
        (issue(tmp_path / "locked", passphrase=b"x"), "passphrase"),
    ]
    for options, reason in cases:
        with pytest.raises(InvalidError, match=reason):
            Tls(**options)
    with pytest.raises(InvalidError, match="needs Tls"):
        serve(tls=Tls(ca=files["ca"]))


def test_settings_survive_the_environment_and_a_change_of_folder(files, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    assert Tls.from_environment() is None
    monkeypatch.chdir(Path(files["ca"]).parent)
    full = Tls(ca=Path("ca.pem"), cert="cert.pem", key="key.pem", mutual=True, server_name="a.test")
    monkeypatch.chdir("/")
    for tls in (full, Tls(ca=files["ca"]), Tls()):
        os.environ.update(tls.environment())
        assert Tls.from_environment() == tls
    os.environ["SHARDWELL_TLS_MUTUAL"] = "maybe"
    with pytest.raises(InvalidError, match="SHARDWELL_TLS_MUTUAL"):
        Tls.from_environment()
