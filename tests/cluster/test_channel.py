"""The messages between the launcher, the supervisor and the driver."""

import socket
from typing import get_args

import pytest

from ps.cluster import messages
from ps.cluster.channel import Channel
from ps.cluster.launcher import resolve_config
from ps.errors import DeviceError


@pytest.fixture
def ends():
    pair = [Channel(end) for end in socket.socketpair()]
    yield pair
    for end in pair:
        end.close()


def test_every_kind_of_message_arrives_as_it_was_sent(ends, tls, tmp_path):
    config = resolve_config({"shards": 2, "tls": tls, "state_dir": tmp_path, "threads": 3})
    output = messages.WorkerOutput(1, "stderr", "not UTF-8: \udce9\n")
    sent = [
        messages.StartCluster(config, owner_pid=7, writes_up_files=True),
        messages.RayConnected(),
        messages.Proceed(),
        messages.ClusterReady("127.0.0.1:7400", None),
        messages.FolderSeeded("10.0.0.2"),
        messages.ClusterClosed(),
        messages.Detach(),
        messages.Detached(),
        messages.WorkerCommand(
            argv=["python", "train.py"],
            workers=2,
            gpus_per_worker=0,
            keep_going=False,
            folder="/",
            inherited=None,
            variables={"A": "1"},
        ),
        messages.WorkerInput("AAE="),
        messages.WorkerEvents(
            [output, messages.WorkerMessage(1, "AAE="), messages.WorkerExit(1, 137)]
        ),
        messages.WorkersFinished(137),
    ]
    assert {*map(type, sent), messages.Failure} == set(get_args(messages.Message))
    for message in sent:
        ends[0].send(message)
        assert ends[1].receive(type(message)) == message


def test_an_error_is_raised_at_the_other_end_with_its_class(ends):
    ends[0].send_error(DeviceError("no GPU"))
    with pytest.raises(DeviceError, match=r"^no GPU$"):
        ends[1].receive(messages.ClusterReady)


def test_a_peer_that_ends_in_the_middle_of_a_line_has_simply_gone(ends):
    ends[0].socket.sendall(b'["ClusterReady", {"addr')
    ends[0].close()
    ends[1].send(messages.Proceed())
    assert ends[1].receive(messages.ClusterReady) is None
