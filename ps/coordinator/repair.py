"""Keeps each shard at its number of copies, on different hosts, and spreads the primaries."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ps.coordinator.copy_calls import ping
from ps.coordinator.keeper import Disk
from ps.coordinator.mirrors import Mirrors
from ps.coordinator.provisioner import Host, Provisioner
from ps.coordinator.records import CopyRecord, ShardRecord
from ps.coordinator.registry import ShardRegistry
from ps.coordinator.state_file import StateFile
from ps.errors import Error, LaunchError, UnavailableError
from ps.protocol.clock import Clock
from ps.protocol.copies import CopyId
from ps.protocol.transport import Transport
from ps.protocol.v1.ps_pb2 import Reply
from ps.settings import Settings
from ps.storage.fs.folder import Folder
from ps.storage.fs.paths import copy_of_folder, shard_folder

# A copy that is no member is given up after this much silence. Ray restarts a process in less.
LOST_SECONDS = 10.0
_START_SECONDS = 90.0  # A new process gets this long, since it may have to compile its kernels.
_RETRY_SECONDS = 2.0
_BALANCE_SECONDS = 5.0  # The time between two handovers that only even out the primaries.
_STEP_DOWN_SECONDS = 1.0
_STALL_SECONDS = 3.0  # A longer gap between two rounds is a pause of the coordinator itself.

_log = logging.getLogger(__name__)


class _Site(NamedTuple):
    """The hosts as they are at one moment."""

    alive: dict[str, Host]
    disks: dict[str, Disk] | None  # Those that answer, by host. It is None without keepers.
    open: list[str]  # These hosts may be given new copies.


class Repairer:
    """Starts, adds and retires copies. One thread calls `step`; the working thread calls the rest.

    It changes a shard by adding a copy, waiting until that is a member, and only then retiring the
    one that it replaces. So mending a loss, draining a host and changing `replicas` are all alike.
    """

    def __init__(
        self,
        settings: Settings,
        state_file: StateFile,
        registry: ShardRegistry,
        provisioner: Provisioner,
        mirrors: Mirrors | None,
        folder: Folder,
        transport: Transport,
        clock: Clock,
    ) -> None:
        self._settings, self._state_file, self._registry = settings, state_file, registry
        self._provisioner, self._mirrors, self._folder = provisioner, mirrors, folder
        self._transport, self._clock = transport, clock
        self.address = ""  # That of the coordinator.
        self._lock = threading.Lock()  # It guards the fields below, and `ShardRegistry.hosts`.
        self._seen_hosts: set[str] = set()  # The addresses of all the usable ones so far.
        self._expected: dict[CopyId, float] = {}  # Until when each copy may be silent.
        self._retry_at: dict[CopyId, float] = {}
        self._stepped_at = self._balanced_at = clock.monotonic()
        self._short: set[int] = set()
        self._unsettled: set[int] | None = None  # These shards' copies are still being changed.

    def start_shard(self, index: int) -> None:
        """Starts a shard that a move is adding, or raises why that cannot be done."""
        with self._lock:
            for copy in self._state_file.state.shard_record(index).members:
                self._start(CopyId(index, copy.number), copy, self._survey())

    def stop_shard(self, index: int) -> None:
        """Stops all the copies of a shard that the map no longer has, and forgets them."""
        with self._lock:
            for copy in self._state_file.state.shard_record(index).copies:
                self._stop(CopyId(index, copy.number))
            self._registry.forget(index)

    def step(self, may_hand_over: Callable[[], bool]) -> None:
        """Looks at every shard once. A handover would spoil a save, so it asks first."""
        if self._mirrors:
            self._mirrors.refresh()
        with self._lock:
            site, shards = self._survey(), range(self._state_file.state.running_shards)
            self._excuse_pause()
            if self._unsettled is None:
                self._stop_guesses(shards)
            for index in shards:
                self._keep_running(index, site)
            unsettled = {index for index in shards if self._mend(index, site, may_hand_over)}
            if not unsettled and may_hand_over():
                self._balance(shards)
            self._unsettled = unsettled
            self._warn_of_short(shards)
            if self._mirrors and site.disks is not None:
                self._tidy_disks(self._mirrors, site.disks)
            self._stepped_at = self._clock.monotonic()

    def is_settled(self) -> bool:
        """Returns whether every shard has its copies, or else cannot be given more."""
        state, unsettled = self._state_file.state, self._unsettled
        records = {index: state.shard_record(index) for index in range(state.running_shards)}
        return unsettled is not None and all(
            len(record.copies) == len(record.members) == self._settings.replicas
            or (index in self._short and index not in unsettled)
            or any(self._registry.failure(CopyId(index, copy.number)) for copy in record.copies)
            for index, record in records.items()
        )

    def stale_folders(self) -> list[str]:
        """Names the folders of retired copies that the live hosts have, or may have if silent."""
        if not (mirrors := self._mirrors):
            return []
        silent = [f"the host {address}" for address in mirrors.hosts_besides(mirrors.links())]
        return [name for disk in mirrors.disks().values() for name in self._garbage(disk)] + silent

    def _garbage(self, disk: Disk) -> list[str]:
        """Returns the folders on a disk that belong to copies which the cluster no longer has."""
        state, names = self._state_file.state, []
        others = {one.id for one in self._mirrors.disks().values()} if self._mirrors else set()
        for name in disk.folders:
            index, number = copy_of_folder(name) or (0, 0)
            record = state.shard_record(index)
            copy = record.copy(number)
            is_clone = copy is not None and copy.disk in others - {disk.id}
            if 0 < record.numbered >= number and (copy is None or is_clone):
                names.append(name)
        return names

    def _survey(self) -> _Site:
        alive = {host.id: host for host in self._provisioner.hosts()}
        disks = self._mirrors.disks() if self._mirrors else None
        drained = self._state_file.state.drained
        usable = [host for host in alive.values() if host.usable]
        self._seen_hosts |= {host.address for host in usable}
        answering = [host.id for host in usable if disks is None or host.id in disks]
        return _Site(alive, disks, [host for host in answering if host not in drained])

    def _excuse_pause(self) -> None:
        now = self._clock.monotonic()
        if now - self._stepped_at > _STALL_SECONDS:
            for copy, until in self._expected.items():
                self._expected[copy] = max(until, now + LOST_SECONDS)

    def _stop_guesses(self, shards: range) -> None:
        """A launch may start each shard's copy 0 before the coordinator has read the state."""
        for index in shards:
            if not self._state_file.state.shard_record(index).copy(0):
                self._provisioner.stop(CopyId(index))

    def _keep_running(self, index: int, site: _Site) -> None:
        for copy in self._state_file.state.shard_record(index).copies:
            id_ = CopyId(index, copy.number)
            host = self._registry.hosts.get(id_)
            if copy.retired:
                self._stop(id_)
                self._registry.change(index, partial(ShardRecord.without_copy, number=copy.number))
            elif site.disks and host in site.disks and site.disks[host].id != copy.disk:
                self._provisioner.stop(id_)  # The host's state folder has been emptied.
                del self._registry.hosts[id_]
            elif host not in site.alive and self._clock.monotonic() >= self._retry_at.get(id_, 0):
                self._try_to_start(id_, copy, site)

    def _try_to_start(self, id_: CopyId, copy: CopyRecord, site: _Site) -> None:
        try:
            self._start(id_, copy, site)
        except Error as error:
            now, last = self._clock.monotonic(), self._registry.last_report(id_)
            self._retry_at[id_] = now + _RETRY_SECONDS
            if last is None or now - last[1] > _STALL_SECONDS:  # Otherwise it is running somewhere.
                if self._registry.failure(id_) != str(error):
                    _log.warning("%s cannot start: %s", id_, error)
                self._registry.note_failure(id_, error)

    def _start(self, id_: CopyId, copy: CopyRecord, site: _Site) -> None:
        """A copy never changes its disk. If that is gone, a copy with another number takes over."""
        record, hosts = self._state_file.state.shard_record(id_.shard), site.open
        if site.disks is not None and (copy.disk or not record.starts_afresh(copy)):
            hosts = self._holders(id_, copy, site)
            if not hosts and copy.member and not record.has_state:
                self._registry.change(id_.shard, ShardRecord.renumbered)
                return
            if not hosts:
                raise UnavailableError(
                    f"no host that answers has the disk with {shard_folder(*id_)}; bring that "
                    "host back, or restore a checkpoint into an empty state_dir"
                )
        rest = (one for one in record.copies if one.number != copy.number and not one.retired)
        others = self._hosts_of(id_.shard, rest, site)
        apart = [host for host in hosts if host not in others]
        if not (apart or copy.member or copy.disk or len(self._seen_hosts) == 1):
            raise UnavailableError("every host that answers has a copy of this shard")
        choice = [host for host in apart if host in site.open] or apart or hosts
        host = self._provisioner.start(id_, self.address, choice or list(site.alive))
        if site.disks is not None and not copy.disk:
            if host not in site.disks:
                raise LaunchError(f"the host of {id_} does not answer")
            self._record_disk(id_, site.disks[host].id)
        if self._registry.hosts.get(id_) not in (None, host):
            _log.warning("%s lost its node, and starts on another", id_)
        self._registry.hosts[id_] = host
        self._expected[id_] = self._clock.monotonic() + _START_SECONDS

    def _holders(self, id_: CopyId, copy: CopyRecord, site: _Site) -> list[str]:
        """Returns the hosts that see a copy's folder. One from before keepers has no disk yet."""
        folder = shard_folder(*id_)
        return [
            host
            for host, disk in (site.disks or {}).items()
            if (disk.id == copy.disk if copy.disk else folder in disk.folders)
            and host in site.alive
        ]

    def _record_disk(self, id_: CopyId, disk: str) -> None:
        def edit(record: ShardRecord) -> ShardRecord:
            copy = record.copy(id_.number)
            return record.with_copy(replace(copy, disk=disk)) if copy else record

        self._registry.change(id_.shard, edit)

    def _stop(self, id_: CopyId) -> None:
        self._provisioner.stop(id_)
        self._folder.child(shard_folder(*id_)).remove_all()
        self._expected.pop(id_, None)
        self._retry_at.pop(id_, None)

    def _hosts_of(self, index: int, copies: Iterable[CopyRecord], site: _Site) -> list[str]:
        """A copy that is not known to be on a live host may start wherever its disk is."""
        hosts: list[str] = []
        for copy in copies:
            known = self._registry.hosts.get(id_ := CopyId(index, copy.number))
            hosts += [known] if known and known in site.alive else self._holders(id_, copy, site)
        return hosts

    def _is_lost(self, id_: CopyId, copy: CopyRecord, site: _Site) -> bool:
        """Only the copies themselves find that a member is lost, and then it is one no longer."""
        now, last = self._clock.monotonic(), self._registry.last_report(id_)
        until = self._expected.setdefault(id_, now + LOST_SECONDS)
        host = self._registry.hosts.get(id_)
        if host not in (site.alive if site.disks is None else site.disks):
            until = min(until, now + LOST_SECONDS)
        if last and last[0].failure == Reply.OK and now - last[1] < _STALL_SECONDS:
            until = last[1] + LOST_SECONDS
        self._expected[id_] = until
        return not copy.member and now > until

    def _mend(self, index: int, site: _Site, may_hand_over: Callable[[], bool]) -> bool:
        """Takes a shard one step toward the copies that it should have. Returns False if none."""
        state, wanted = self._state_file.state, self._settings.replicas
        record, hosts = state.shard_record(index), self._registry.hosts
        if wanted == len(record.copies) == 1 and not state.drained:
            return False
        if record.has_state and not record.endpoint:
            return True  # There is no primary to copy from, and any folder may be needed.
        ids = {copy.number: CopyId(index, copy.number) for copy in record.copies}
        lost = [copy for copy in record.copies if self._is_lost(ids[copy.number], copy, site)]
        kept = self._worth_keeping(index, record, lost)
        taken = self._hosts_of(index, kept, site)
        free = [host for host in site.open if host not in taken or len(self._seen_hosts) == 1]
        for copy in lost:
            self._retire(index, copy, record)
        latest = self._state_file.state.shard_record(index)
        if any(copy in latest.copies and not copy.retired for copy in lost):
            return True  # The members have changed meanwhile. A new copy would avoid that host.
        if len(kept) < wanted and free:
            number = record.numbered + 1
            added = CopyRecord(number, member=False, blank=True)
            self._registry.change(index, lambda current: current.with_copy(added))
            self._keep_running(index, site)
            return True
        if not (kept and all(copy.member for copy in kept)):
            return bool(kept)
        enough, unsettled = len(kept) >= self._settings.min_replicas, bool(lost)
        for copy in record.copies:
            leaves = enough and hosts.get(ids[copy.number]) in state.drained
            if copy not in kept and (len(kept) >= wanted or leaves):
                unsettled = True
                if copy.number != record.primary:
                    self._retire(index, copy, record)
                elif may_hand_over():
                    self._hand_over(index, record, kept[0].number)
        return unsettled

    def _worth_keeping(
        self, index: int, record: ShardRecord, lost: list[CopyRecord]
    ) -> list[CopyRecord]:
        """Returns at most `replicas` copies, which share a host only if there is no other."""
        kept: list[CopyRecord] = []
        taken: list[str | None] = list(self._state_file.state.drained)
        for copy in sorted(record.copies, key=lambda c: (c.number != record.primary, not c.member)):
            host = self._registry.hosts.get(CopyId(index, copy.number))
            if not (copy.retired or copy in lost or host in taken):
                kept.append(copy)
                if host and len(self._seen_hosts) > 1:
                    taken.append(host)
        return kept[: self._settings.replicas]

    def _retire(self, index: int, copy: CopyRecord, seen: ShardRecord) -> None:
        def edit(record: ShardRecord) -> ShardRecord:
            current = record.copy(copy.number)
            # The copy may have been chosen to lead meanwhile, or another may have been lost.
            if record.version != seen.version or not current:
                return record
            if current.member:
                record = record.with_members({one.number for one in record.members} - {copy.number})
            return record.with_copy(replace(current, member=False, retired=True))

        self._registry.change(index, edit)

    def _hand_over(self, index: int, record: ShardRecord, heir: int) -> None:
        """Pinging the members tells them of the new term.

        The primary must have stepped down first, or the backups would refuse its write under way.
        """
        assert record.primary is not None
        backups = [CopyId(index, copy.number) for copy in record.backups if copy.member]
        if len(ping(self._transport, self._state_file.state, backups, 1.0)) < len(backups):
            return
        _log.info("copy %d of shard %d hands over to copy %d", record.primary, index, heir)
        term = self._registry.depose(index, record.epoch, heir).term
        primary, until = CopyId(index, record.primary), self._clock.monotonic() + _STEP_DOWN_SECONDS
        ping(self._transport, self._state_file.state, [primary], _STEP_DOWN_SECONDS)
        while self._clock.monotonic() < until:
            if (last := self._registry.last_report(primary)) and last[0].term >= term:
                break
            self._clock.sleep(0.01)
        ping(self._transport, self._state_file.state, backups, 0.5)

    def _balance(self, shards: range) -> None:
        state, hosts, now = self._state_file.state, self._registry.hosts, self._clock.monotonic()
        if now - self._balanced_at < _BALANCE_SECONDS or len(self._seen_hosts) == 1:
            return
        records = {index: state.shard_record(index) for index in shards}
        leaders = {
            i: hosts.get(CopyId(i, r.primary)) for i, r in records.items() if r.primary is not None
        }
        load = Counter(leaders.values())
        for index, leader in leaders.items():
            for copy in records[index].members:
                host = hosts.get(CopyId(index, copy.number))
                if load[leader] - load[host] > 1 and host and host not in state.drained:
                    self._balanced_at = now
                    self._hand_over(index, records[index], copy.number)
                    return

    def _warn_of_short(self, shards: range) -> None:
        state, wanted = self._state_file.state, self._settings.replicas
        short = {i for i in shards if len(state.shard_record(i).members) < wanted}
        if given_up := short - self._short - (self._unsettled or set()):
            _log.warning(
                "shards %s have fewer than %d copies, and no other host can take one",
                sorted(given_up),
                wanted,
            )
        self._short = (self._short | given_up) & short

    def _tidy_disks(self, mirrors: Mirrors, disks: dict[str, Disk]) -> None:
        current = self._state_file.state.mirrors
        if (wanted := mirrors.wanted(current)) != current:
            self._state_file.update(mirrors=wanted)
        for host, disk in disks.items():
            if garbage := self._garbage(disk):
                mirrors.remove(host, garbage)
