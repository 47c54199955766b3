"""Keeps a client's view of the cluster up to date by asking the coordinator."""

import contextlib
import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from ps.arrays import NO_BYTES, Bytes
from ps.errors import ConflictError, Error, InvalidError, NotFoundError, UnavailableError
from ps.layout import Layout
from ps.protocol.catalog import Entry, replaced_name, unknown_name
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Answer, Message, error_from
from ps.protocol.peer import Peer
from ps.protocol.spec import Spec
from ps.protocol.transport import Endpoint
from ps.protocol.v1 import ps_pb2
from ps.protocol.v1.ps_pb2 import Describe, Reply, Request
from ps.protocol.view import REVISION, ShardInfo, View

_ATTEMPT_SECONDS = 2.0


class _Entries(dict[str, Entry]):
    """A view's catalog. A call may look up a name that an earlier view had."""

    def __missing__(self, name: str) -> Entry:
        raise NotFoundError(f"{name!r} has been dropped; create it again before you use it")


class Directory:
    """A client's copy of the map and the catalog, and its connection to the coordinator.

    It is safe for several threads, because `view` is immutable and is replaced whole.
    """

    def __init__(
        self,
        coordinator: Peer,
        namespace: str = "",
        reach: Callable[[list[str]], Peer] | None = None,
    ) -> None:
        """`reach` makes a peer of several addresses, for a cluster that names standbys."""
        self.coordinator, self.namespace = coordinator, namespace
        self._reach, self._addresses = reach, {coordinator.address}
        self.view = View("", Layout(0, 0, ()), (), _Entries(), namespace)
        # The `Entry.created` of each name that this client has declared or used.
        self.declared: dict[str, int] = {}
        # These are as in the coordinator's latest `View`, which ps.proto describes.
        self.ready = self.any_path = self.unlogged = self.read_only = self.serving = False
        # A model server may give an address for itself that this host cannot reach, as behind a
        # forwarded port. These are the last one that failed, and those to go around.
        self._unreachable, self._detours = "", set[str]()

    def load(self, deadline: Deadline) -> None:
        """Brings `view` up to date, waiting for the coordinator if need be."""
        self._update(lambda message: self.coordinator.call(message, deadline), deadline)

    def refresh(self, deadline: Deadline) -> bool:
        """Tries once to bring `view` up to date. Returns False if nobody has answered."""
        if self.serving:  # Behind a load balancer, the link may lead to one that lags.
            self.coordinator.hang_up()
        with contextlib.suppress(UnavailableError):
            self._update(partial(self._attempt, deadline), deadline)
            return True
        return False

    def note_unreachable(self, address: str) -> None:
        self._unreachable = address

    def try_load(self, deadline: Deadline) -> bool:
        """Brings `view` up to date without waiting for the coordinator. Returns whether it did."""
        try:
            self._update(partial(self._attempt_twice, deadline), deadline)
        except Error:
            return False
        return True

    def entry(self, name: str, deadline: Deadline) -> Entry:
        """Returns the entry of a name that a call is about to use, and holds the client to it.

        It raises if there is none, or if the client has used an earlier one of that name.
        """
        if (entry := self.view.entries.get(name)) is None:
            entry = self.look_up(name, deadline)
        if self.declared.setdefault(name, entry.created) != entry.created:
            raise replaced_name(name)
        return entry

    def look_up(self, name: str, deadline: Deadline) -> Entry:
        """Returns whatever has that name now, or raises `NotFoundError`."""
        if name not in self.view.entries:
            self.load(deadline)  # Another worker may have created it.
        entries = self.view.entries
        if name not in entries and name not in self.declared:
            advice = "this server does not serve it" if self.serving else "create it first"
            raise unknown_name(name, entries, self.namespace, advice)
        return entries[name]

    def check(self, view: View, names: Iterable[str]) -> None:
        """Raises unless the view still has what the client means by each of these names."""
        for name in names:
            created = view.entries[name].created
            if self.declared.get(name, created) != created:
                raise replaced_name(name)

    def message(self, request: Request, payload: Bytes = NO_BYTES) -> Message:
        """Addresses a request to the coordinator."""
        request.namespace, request.revision = self.namespace, REVISION
        return Message(request.SerializeToString(), payload)

    def applied_by(self, version: int, client: str, number: int, deadline: Deadline) -> set[int]:
        """Returns the shards that had applied a push when that version of the map was replaced."""
        describe = Describe(known_version=version, client=client, number=number)
        message = self.message(Request(describe=describe))
        return set(self.coordinator.call(message, deadline).reply.view.applied)

    def lost_by(
        self, version: int, client: str, acknowledged: list[int], deadline: Deadline
    ) -> list[int] | None:
        """Returns how many of a client's pushes each shard of that map lost, or None if unknown."""
        describe = Describe(known_version=version, client=client, acknowledged=acknowledged)
        message = self.message(Request(describe=describe))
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
        """Fetches what is new since `view`. A large catalog takes several requests."""
        view = self.view
        while True:
            known = Describe(known_version=view.layout.version, known_parameters=len(view.entries))
            reply = ask(self.message(Request(describe=known))).reply
            if view.cluster not in ("", reply.view.cluster):
                raise ConflictError("another cluster has taken this address; call ps.connect again")
            if reply.view.namespace != self.namespace:
                raise InvalidError("this cluster's release has no namespaces; upgrade its servers")
            view = _merged(view, reply.view)
            if len(view.entries) >= reply.view.parameter_count:
                break
        deadline.note(self, reply.progress)
        self.ready, self.any_path = reply.view.ready, reply.view.any_path
        self.unlogged, self.read_only = reply.view.unlogged, reply.view.read_only
        self.serving = reply.view.serving
        if self._reach and not self._addresses.issuperset(reply.view.standbys):
            addresses = [*dict.fromkeys([self.coordinator.address, *reply.view.standbys])]
            old, self.coordinator = self.coordinator, self._reach(addresses)
            self._addresses = {*addresses}
            old.close()
        mine = self.view  # Another thread may have got further meanwhile.
        later = (view.layout.version, len(view.entries)) >= (mine.layout.version, len(mine.entries))
        if self.serving:  # The versions of several model servers have no order.
            self.view = self._reachable(
                view, same_server=view.layout.version == mine.layout.version
            )
        elif later:
            self.view = view

    def _reachable(self, view: View, same_server: bool) -> View:
        """Has pulls go where the view has come from, if the server's own address is of no use."""
        own, failed, self._unreachable = view.shards[0].endpoint.address, self._unreachable, ""
        if same_server and own == failed != self.coordinator.address:
            self._detours.add(own)
        if own not in self._detours:
            return view
        return replace(view, shards=(ShardInfo(Endpoint(self.coordinator.address), 1),))


def _merged(old: View, news: ps_pb2.View) -> View:
    """Adds the coordinator's answer to a view. With a new map, the catalog starts afresh."""
    same_map = news.map_version == old.layout.version
    layout = old.layout
    if not same_map:
        layout = Layout(news.map_version, len(news.shards), tuple(news.owners))
    entries = _Entries(old.entries if same_map else {})
    for parameter in news.parameters:
        spec = Spec.from_json(json.loads(parameter.spec))
        entries[spec.name] = Entry(spec, parameter.home, parameter.created, parameter.restored)
    shards = tuple(
        ShardInfo(Endpoint(s.address, s.tcp, s.local), s.epoch, s.failure, s.message)
        for s in news.shards
    )
    return View(news.cluster, layout, shards, entries, old.namespace, news.replicated)
