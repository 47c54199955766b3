"""The coordinator's calls to particular copies, where its other calls go to whichever one leads."""

from collections.abc import Collection
from typing import Any

from ps.coordinator.state import ClusterState
from ps.protocol.control import ControlMessage
from ps.protocol.copies import CopyId
from ps.protocol.messages import Answer
from ps.protocol.replication import Addresser, CopyStatus, Ping
from ps.protocol.shard_attempt import ShardAttempt
from ps.protocol.transport import Transport
from ps.protocol.v1.ps_pb2 import Reply
from ps.protocol.view import ShardInfo


def ask_copies(
    transport: Transport,
    state: ClusterState,
    copies: Collection[CopyId],
    message: ControlMessage[Any],
    seconds: float,
) -> dict[CopyId, Answer]:
    """Asks them all at the same time, once. Returns the answers that come within `seconds`."""
    attempts = {}
    for id_ in copies:
        record = state.shard_record(id_.shard)
        if (copy := record.copy(id_.number)) and copy.endpoint:
            addresser = Addresser(state.run, state.cluster, id_.shard)
            request = addresser.message(copy.incarnation, record.epoch, message)
            info = ShardInfo(copy.endpoint, copy.epoch)
            attempts[id_] = ShardAttempt(id_.shard, info, b"", request, None)
    for done in [one.finish_on_thread(transport, seconds, 0.0) for one in attempts.values()]:
        done.wait()
    for attempt in attempts.values():
        attempt.abandon()
    return {id_: attempt.answer for id_, attempt in attempts.items() if attempt.answer}


def ping(
    transport: Transport, state: ClusterState, copies: Collection[CopyId], seconds: float
) -> dict[CopyId, CopyStatus]:
    answers = ask_copies(transport, state, copies, Ping(), seconds)
    return {id_: Ping().read(one) for id_, one in answers.items() if one.reply.status == Reply.OK}


def backups_of(state: ClusterState) -> list[CopyId]:
    shards = range(state.running_shards)
    return [CopyId(i, copy.number) for i in shards for copy in state.shard_record(i).backups]
