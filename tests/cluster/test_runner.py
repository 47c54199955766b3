"""The runner's connections to its workers, with real processes and without Ray."""

import base64
from unittest import mock

from ps.cluster import runtime
from ps.cluster.messages import WorkerCommand, WorkerExit, WorkerMessage
from ps.cluster.runner import Runner

ECHO = """
import sys
from multiprocessing.connection import Connection

connection = Connection(int(sys.argv[2]))
connection.send_bytes(connection.recv_bytes() + sys.argv[1].encode())
sys.exit(3)
"""


def test_every_worker_gets_a_message_and_its_answer_comes_before_its_exit(tmp_path):
    command = WorkerCommand(
        argv=["-c", ECHO],
        workers=2,
        gpus_per_worker=0,
        keep_going=True,
        folder=str(tmp_path),
        inherited={},
        variables={},
        connected=True,
    )
    with mock.patch.object(runtime, "restore_home"):
        runner = Runner(command)
    runner.start([4, 5], {})
    runner.send(base64.b64encode(data := bytes(range(256)) * 4096).decode())
    events = []
    while sum(isinstance(event, WorkerExit) for event in events) < 2:
        events += runner.read()
    for rank in (4, 5):
        answer = WorkerMessage(rank, base64.b64encode(data + str(rank).encode()).decode())
        assert [event for event in events if event.rank == rank] == [answer, WorkerExit(rank, 3)]
