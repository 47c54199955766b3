"""Keeps the coordinator's state on several hosts' disks, through their keepers.

A change takes effect once a *quorum* of the mirrors that the last state names has stored it, and a
quorum of those that it names itself. A launch reads so many mirrors that one of them is in every
quorum. It thus finds every change that took effect, and leaves an earlier coordinator that is still
alive unable to make another.
"""

import logging
import threading
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from ps.coordinator.keeper import Disk, InspectDisk, RemoveFolders, WriteMirror, cluster_in
from ps.coordinator.provisioner import Host, Provisioner
from ps.coordinator.state import ClusterState, MirrorSet, Stamp
from ps.coordinator.state_file import FILE, OPTIONS, Documents
from ps.errors import Error
from ps.protocol.clock import Clock
from ps.protocol.control import ControlMessage
from ps.protocol.messages import Retry, error_from
from ps.protocol.peer import Peer
from ps.protocol.threads import start_thread
from ps.protocol.transport import Transport
from ps.protocol.v1.ps_pb2 import Reply

R = TypeVar("R")

_POLL_SECONDS = 1.0
_RETRY_SECONDS = 0.2
_ASK_SECONDS = 2.0
_SILENT_SECONDS = 3.0  # After this long, a keeper no longer counts as answering.
_ABSENT_SECONDS = 10.0  # After this long, its disk is no longer one of the mirrors.
_SPARE_SECONDS = 0.25  # A change waits this long for a mirror that the quorum does not need.
_MOST_MIRRORS = 5

_log = logging.getLogger(__name__)


class KeeperLink:
    """What is known of one host's keeper."""

    def __init__(self, host: Host, key: str, transport: Transport) -> None:
        assert host.keeper
        self.host, self._key = host, key
        self._peer = Peer(transport, host.keeper, "the keeper")
        self.disk: Disk | None = None  # This is its latest answer,
        self.answered_at = 0.0  # which came at this time.
        self.garbage: list[str] = []  # It has yet to remove these folders.
        self.closed = False

    def ask(self, message: ControlMessage[R], seconds: float = _ASK_SECONDS) -> R:
        answer = self._peer.attempt(message.encode(self._key), seconds)
        if answer.reply.status != Reply.OK:
            raise error_from(answer.reply.status, f"{self.host.address}: {answer.reply.message}")
        return message.read(answer)

    def close(self) -> None:
        self.closed = True
        self._peer.close()


class Mirrors:
    """Has a thread for each keeper, which looks at its disk and brings its mirror up to date."""

    def __init__(
        self, key: str, replicas: int, provisioner: Provisioner, transport: Transport, clock: Clock
    ) -> None:
        self._key, self._replicas, self._provisioner = key, replicas, provisioner
        self._transport, self._clock = transport, clock
        self.own_disk = ""  # The id of the coordinator's disk.
        self.cluster = ""  # A disk that holds any other cluster is left alone.
        # The condition guards the fields below and those of the links.
        self._changed = threading.Condition()
        self._links: dict[str, KeeperLink] = {}  # The keys are the hosts' ids.
        self._latest: WriteMirror | None = None  # The state that is to be on these disks.
        self._targets: set[str] = set()
        self._seen: dict[str, float] = {}  # When each disk last answered.
        self._began = clock.monotonic()
        self._closed = False

    def refresh(self) -> None:
        """Follows the provisioner's list of hosts."""
        hosts = {host.id: host for host in self._provisioner.hosts() if host.keeper}
        with self._changed:
            for id_, link in list(self._links.items()):
                if id_ not in hosts or hosts[id_].keeper != link.host.keeper:
                    self._links.pop(id_).close()
            for id_, host in hosts.items():
                if id_ not in self._links and not self._closed:
                    link = self._links[id_] = KeeperLink(host, self._key, self._transport)
                    start_thread(lambda link=link: self._poll(link), "shardwell-mirror")  # type: ignore[misc]

    def links(self) -> list[KeeperLink]:
        """Returns those of the keepers that answer."""
        now, links = self._clock.monotonic(), list(self._links.values())
        return [link for link in links if link.disk and now - link.answered_at < _SILENT_SECONDS]

    def disks(self) -> dict[str, Disk]:
        """Returns, by host, the disks that answer and that this cluster may use."""
        found = {link.host.id: link.disk for link in self.links() if link.disk}
        return {host: one for host, one in found.items() if one.cluster in ("", self.cluster)}

    def await_answers(self, seconds: float) -> None:
        """Waits until every keeper has answered, for at most so long."""
        until = self._clock.monotonic() + seconds
        while True:
            self.refresh()
            with self._changed:
                left = until - self._clock.monotonic()
                if left <= 0 or len(self.links()) >= len(self._provisioner.hosts()):
                    return
                self._changed.wait(min(left, _RETRY_SECONDS))

    def hosts_besides(self, links: Iterable[KeeperLink]) -> set[str]:
        """Returns the addresses of the hosts that could take copies, except for those links'."""
        usable = {host.address for host in self._provisioner.hosts() if host.usable}
        return usable - {link.host.address for link in links}

    def wanted(self, current: MirrorSet) -> MirrorSet:
        """Returns the set with the disks that have come, and without those that have long gone."""
        now, present = self._clock.monotonic(), [disk.id for disk in self.disks().values()]
        kept = [d for d in current.disks if now - self._seen.get(d, self._began) < _ABSENT_SECONDS]
        ours = [*dict.fromkeys([self.own_disk, *(d for d in kept if d in present), *present])]
        # An absent disk is kept only while none can take its place.
        absent = [disk for disk in kept if disk not in ours][: max(len(kept) - len(ours), 0)]
        disks = sorted([*ours, *absent][:_MOST_MIRRORS])
        return MirrorSet(tuple(disks), min(max(self._replicas, 2), (len(disks) + 1) // 2))

    def reachable(self, last: MirrorSet, cluster: str) -> MirrorSet:
        """Returns the last launch's set, with a lower quorum if hosts were declared lost."""
        self.cluster = cluster
        present = {self.own_disk, *(disk.id for disk in self.disks().values())}
        return last._replace(quorum=min(last.quorum, len(present.intersection(last.disks))))

    def holding(self, stamp: Stamp) -> set[str]:
        """Returns the disks that answer and have that state, or a later one."""
        disks = self.disks().values()
        return {self.own_disk, *(disk.id for disk in disks if disk.stamp and disk.stamp >= stamp)}

    def in_touch(self, mirrors: MirrorSet) -> bool:
        """Returns whether so many of the mirrors answer that a change could take effect."""
        starting = self._clock.monotonic() - self._began < _SILENT_SECONDS
        return starting or mirrors.has_quorum(
            {self.own_disk, *(d.id for d in self.disks().values())}
        )

    def store(self, state: ClusterState, files: Documents, last: MirrorSet) -> None:
        """Waits until a quorum of its mirrors, and one of the `last`, has a state's files."""
        stamp, sets = state.stamp, (last, state.mirrors)
        began, warned = self._clock.monotonic(), False
        with self._changed:
            self._latest = WriteMirror("", stamp, cluster_in(state), files)
            self._targets = {disk for one in sets for disk in one.disks} - {self.own_disk}
            self._changed.notify_all()
        while True:
            with self._changed:
                if self._closed:
                    raise Retry("the coordinator has stopped")
                holding, waited = self.holding(stamp), self._clock.monotonic() - began
                if all(one.has_quorum(holding) for one in sets) and not (
                    waited < _SPARE_SECONDS and self._lacks_second(holding)
                ):
                    return
                self._changed.wait(_SPARE_SECONDS)
            if waited > _SILENT_SECONDS and not warned:
                _log.warning("the cluster cannot change while so few of its hosts answer")
                warned = True
            self.refresh()

    def remove(self, host: str, folders: Iterable[str]) -> None:
        """Has a host's keeper remove these folders soon."""
        with self._changed:
            if link := self._links.get(host):
                link.garbage = list(folders)
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            while self._links:
                self._links.popitem()[1].close()
            self._changed.notify_all()

    def _lacks_second(self, holding: set[str]) -> bool:
        """Of two mirrors one is a quorum, but the other should have the state too if it can."""
        return len(holding) < 2 and any(disk.id in self._targets for disk in self.disks().values())

    def _poll(self, link: KeeperLink) -> None:
        sent: set[str] = set()  # The keeper has these pages of the catalog, which never change.
        trouble = None
        while not link.closed:
            with self._changed:
                message = self._next_message(link, sent)
                if link.disk and isinstance(message, InspectDisk):
                    self._changed.wait(link.answered_at + _POLL_SECONDS - self._clock.monotonic())
                    message = self._next_message(link, sent)
                    due = self._clock.monotonic() - link.answered_at >= 0.9 * _POLL_SECONDS
                    if isinstance(message, InspectDisk) and not due:
                        continue
                latest = self._latest
            try:
                disk = link.ask(message)
            except Error as error:
                if str(error) != trouble and not link.closed:
                    _log.warning("the keeper on %s has failed: %s", link.host.address, error)
                sent, trouble = set(), str(error)
                with self._changed:
                    if isinstance(message, WriteMirror) and link.disk:
                        link.disk = None  # Its disk may be another by now, or may be full.
                self._clock.sleep(_RETRY_SECONDS)
                continue
            if isinstance(message, WriteMirror) and latest:
                sent = latest.files.keys() - {FILE, OPTIONS}
            with self._changed:
                link.disk, link.answered_at, trouble = disk, self._clock.monotonic(), None
                link.garbage = [name for name in link.garbage if name in disk.folders]
                self._seen[disk.id] = link.answered_at
                self._changed.notify_all()

    def _next_message(self, link: KeeperLink, sent: set[str]) -> ControlMessage[Disk]:
        disk, latest = link.disk, self._latest
        if disk is None or disk.cluster not in ("", self.cluster):
            return InspectDisk()
        if latest and disk.id in self._targets and not (disk.stamp and disk.stamp >= latest.stamp):
            # Of the hosts that share a folder, only one writes to it.
            first = next((one for one in self.links() if one.disk and one.disk.id == disk.id), link)
            if first is link:
                files = {name: data for name, data in latest.files.items() if name not in sent}
                return replace(latest, disk=disk.id, files=files)
        return RemoveFolders(disk.id, link.garbage) if link.garbage else InspectDisk()
