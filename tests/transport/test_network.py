"""Where servers listen, and which transport reaches them."""

import socket

import psutil
import pytest

from ps.errors import InvalidError, LaunchError, UnavailableError
from ps.transport.addresses import join_address, split_address
from ps.transport.network import Network
from tests.transport.echo import TOKEN, exchange

ELSEWHERE = "shardwell-another-host"


def test_auto_takes_the_fastest_transport_that_connects(serve, connect):
    endpoint = serve().endpoint
    remote = endpoint._replace(local=ELSEWHERE)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        refused = remote._replace(tcp=join_address(*closed.getsockname()))
        gone = endpoint._replace(local=endpoint.local + "x")
        links = [connect(each) for each in (endpoint, gone, remote, refused)]
    assert [link.kind for link in links] == ["shm", "tcp", "tcp", "grpc"]
    assert all(exchange(link)[0] == b"head" for link in links)


def test_a_silent_direct_port_is_tried_once(serve):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        direct = join_address(*silent.getsockname())
        endpoint = serve().endpoint._replace(local=ELSEWHERE, tcp=direct)
        network = Network(TOKEN)
        for _ in range(3):
            link = network.connect(endpoint, 2.0)
            link.close()
            assert link.kind == "grpc"
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()


def test_a_server_that_was_down_is_not_taken_for_a_blocked_port(serve):
    network, server = Network(TOKEN), serve()
    endpoint = server.endpoint._replace(local=ELSEWHERE)
    server.close()
    with pytest.raises(UnavailableError):
        network.connect(endpoint, 5)
    with socket.create_server(split_address(endpoint.tcp)) as direct:
        with pytest.raises(UnavailableError):
            network.connect(endpoint, 0.3)
        direct.settimeout(5)
        assert direct.accept()[0].close() is None


def test_a_server_without_the_direct_protocol_is_reached_over_grpc(serve, connect, kind):
    endpoint = serve(direct=False).endpoint
    assert endpoint[1:] == ("", "") and connect(endpoint, kind).kind == "grpc"


def test_bad_choices_are_refused(serve, connect):
    with pytest.raises(InvalidError, match="on this host"):
        connect(serve().endpoint._replace(local=ELSEWHERE), "shm")
    with pytest.raises(InvalidError, match="auto, grpc, tcp, shm"):
        Network(TOKEN, transport="udp")
    for token in ("two words", "line\n", "caf\xe9", b"bytes", "x" * 1025):
        with pytest.raises(InvalidError, match="token must be"):
            Network(token)
    with pytest.raises(InvalidError, match="token must be"):
        serve(token="")


def test_a_server_listens_on_its_host_alone(serve):
    endpoint = serve().endpoint
    ports = {split_address(endpoint.address)[1], split_address(endpoint.tcp)[1]}
    listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    ours = {(ip.removeprefix("::ffff:"), port) for ip, port in listening if port in ports}
    assert ours == {("127.0.0.1", port) for port in ports}


@pytest.mark.parametrize("host", ["localhost", "::1"])
def test_names_and_ipv6_work(serve, connect, kind, host):
    if host == "::1":
        try:
            socket.create_server((host, 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("this machine has no IPv6")
    endpoint = serve(host=host).endpoint
    assert split_address(endpoint.address)[0] == host
    assert exchange(connect(endpoint, kind))[0] == b"head"


def test_a_port_is_not_shared_but_is_free_again_at_once(serve, connect, capfd):
    first = serve()
    port = split_address(first.endpoint.address)[1]
    exchange(connect(first.endpoint, "grpc"))
    with pytest.raises(LaunchError, match=rf"127.0.0.1:{port}.*in use"):
        serve(port=port)
    with pytest.raises(LaunchError, match="65535"):
        serve(port=70_000)
    first.close()
    assert exchange(connect(serve(port=port).endpoint, "grpc"))[0] == b"head"
    assert capfd.readouterr().err == ""


def test_a_proxy_setting_is_ignored(serve, connect, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.setenv(name, f"http://{join_address(*proxy.getsockname())}")
        monkeypatch.setenv("no_proxy", "")
        assert exchange(connect(serve().endpoint, "grpc"))[0] == b"head"


def test_the_wrong_port_of_a_server_says_so(serve, connect):
    endpoint = serve().endpoint
    swapped = endpoint._replace(address=endpoint.tcp, tcp=endpoint.address)
    with pytest.raises(UnavailableError, match="does not speak gRPC"):
        connect(swapped, "grpc")
    with pytest.raises(UnavailableError):
        connect(swapped, "tcp", timeout=0.5)


@pytest.mark.parametrize("text", ["a.b-c:1", "10.0.0.5:65535", "[::1]:80", "[fe80::1%eth0]:9"])
def test_addresses_round_trip(text):
    assert join_address(*split_address(text)) == text


@pytest.mark.parametrize(
    "text",
    ["", "host", ":80", "h:", "h:0", "h:65536", "::1:80", "[x]:1", "a..b:1", "ray://h:1", 80, None],
)
def test_bad_addresses_are_named(text):
    with pytest.raises(InvalidError, match="address") as refusal:
        split_address(text)
    assert repr(text) in str(refusal.value)
