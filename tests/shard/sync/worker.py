"""A worker that adds 1 to its own row per push. Usage: worker.py PUSHES [WHERE_TO_DIE]"""

import os
import signal
import sys

import numpy as np

import ps
from ps.protocol.caller import Caller
from ps.protocol.v1.ps_pb2 import Attend, Request

pushes, doom = int(sys.argv[1]), sys.argv[2:]
exchange = Caller.exchange


def die_in_the_third_round(self, version, messages, *rest):
    """After the named step of the round has reached shard 0 alone."""
    request = Request.FromString(messages[0].body) if 0 in messages else Request()
    rounds = {
        "stage": request.push.round,
        "ready": request.attend.round if request.attend.action == Attend.READY else 0,
        "apply": request.apply.decision.round,
    }
    if rounds[doom[0]] == 3:
        exchange(self, version, {0: messages[0]}, *rest)
        os.kill(os.getpid(), signal.SIGKILL)
    return exchange(self, version, messages, *rest)


if doom:
    Caller.exchange = die_in_the_third_round
client = ps.connect()
print("connected", flush=True)
sys.stdin.readline()
column = np.zeros((100, client.workers))
column[:, client.rank] = -1
for _ in range(pushes):
    client.push({"count": ps.GradientSlice(np.arange(100), column)})
# It ends without closing, as scripts do.
