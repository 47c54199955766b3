"""A client's picture of the cluster, and its line to the coordinator."""

import contextlib
import difflib
import json
from collections.abc import Callable
from functools import partial

from ps.errors import ConflictError, Error, NotFoundError, UnavailableError
from ps.layout import Layout
from ps.protocol.catalog import Entry
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Answer, Message, error_from
from ps.protocol.peer import Peer
from ps.protocol.spec import Spec
from ps.protocol.transport import Endpoint
from ps.protocol.v1 import ps_pb2
from ps.protocol.v1.ps_pb2 import Describe, Reply, Request
from ps.protocol.view import ShardInfo, View

_ATTEMPT_SECONDS = 2.0


class Directory:
    """Safe for several threads: `view` is immutable and replaced whole."""

    def __init__(self, coordinator: Peer) -> None:
        self.coordinator = coordinator
        self.view = View("", Layout(0, 0, ()), (), {})
        self.ready = self.any_path = self.unlogged = False

    def load(self, deadline: Deadline) -> None:
        """Bring `view` up to date, waiting for the coordinator if need be."""
        self._update(lambda message: self.coordinator.call(message, deadline), deadline)

    def refresh(self, deadline: Deadline) -> None:
        with contextlib.suppress(UnavailableError):
            self._update(partial(self._attempt, deadline), deadline)

    def answers(self, deadline: Deadline) -> bool:
        """Whether `view` can be brought up to date without waiting for the coordinator."""
        try:
            self._update(partial(self._attempt_twice, deadline), deadline)
        except Error:
            return False
        return True

    def entry(self, name: str, deadline: Deadline) -> Entry:
        if name not in self.view.entries:
            self.load(deadline)  # another worker may have created it
        entries = self.view.entries
        if name not in entries:
            close = difflib.get_close_matches(str(name), entries, 1)
            mend = f"did you mean {close[0]!r}?" if close else "create it first"
            raise NotFoundError(f"there is no table or parameter {name!r}; {mend}")
        return entries[name]

    def applied_by(self, version: int, client: str, number: int, deadline: Deadline) -> set[int]:
        """The shards that had applied a push when that version of the map was replaced."""
        describe = Describe(known_version=version, client=client, number=number)
        message = Message(Request(describe=describe).SerializeToString())
        return set(self.coordinator.call(message, deadline).reply.view.applied)

    def lost_by(
        self, version: int, client: str, acknowledged: list[int], deadline: Deadline
    ) -> list[int] | None:
        """How many of a client's pushes each shard of that map had lost; None if nobody knows."""
        describe = Describe(known_version=version, client=client, acknowledged=acknowledged)
        message = Message(Request(describe=describe).SerializeToString())
        return list(self._attempt_twice(deadline, message).reply.view.lost) or None

    def _attempt(self, deadline: Deadline, message: Message) -> Answer:
        answer = self.coordinator.attempt(message, deadline.within(_ATTEMPT_SECONDS))
        if answer.reply.status != Reply.OK:
            raise error_from(answer.reply.status, answer.reply.message)
        return answer

    def _attempt_twice(self, deadline: Deadline, message: Message) -> Answer:
        try:
            return self._attempt(deadline, message)
        except UnavailableError:
            self.coordinator.hang_up()  # The links may be to a process that has been replaced.
            return self._attempt(deadline, message)

    def _update(self, ask: Callable[[Message], Answer], deadline: Deadline) -> None:
        view = self.view
        while True:
            known = Describe(known_version=view.layout.version, known_parameters=len(view.entries))
            reply = ask(Message(Request(describe=known).SerializeToString())).reply
            if view.cluster not in ("", reply.view.cluster):
                raise ConflictError("another cluster has taken this address; connect again")
            view = _merged(view, reply.view)
            if len(view.entries) >= reply.view.parameter_count:
                break
        deadline.note(self, reply.progress)
        self.ready, self.any_path = reply.view.ready, reply.view.any_path
        self.unlogged = reply.view.unlogged
        mine = self.view  # another thread may have got further meanwhile
        if (view.layout.version, len(view.entries)) >= (mine.layout.version, len(mine.entries)):
            self.view = view


def _merged(old: View, news: ps_pb2.View) -> View:
    same_map = news.map_version == old.layout.version
    layout = old.layout
    if not same_map:
        layout = Layout(news.map_version, len(news.shards), tuple(news.owners))
    entries = dict(old.entries) if same_map else {}
    for parameter in news.parameters:
        spec = Spec.from_json(json.loads(parameter.spec))
        entries[spec.name] = Entry(spec, parameter.home)
    members = tuple(
        ShardInfo(Endpoint(s.address, s.tcp, s.local), s.epoch, s.failure, s.message)
        for s in news.shards
    )
    return View(news.cluster, layout, members, entries)
