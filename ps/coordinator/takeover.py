"""How a launch finds the latest state among the mirrors. `ps.coordinator.mirrors` has the rules."""

import logging
from collections.abc import Collection

from ps.coordinator.keeper import Disk, InspectDisk, Keeper, Promise, ReadMirror
from ps.coordinator.mirrors import KeeperLink, Mirrors
from ps.coordinator.state import ClusterState, Stamp
from ps.coordinator.state_file import OPTIONS, parse_state, read_state, write_documents
from ps.errors import ConflictError, Error, StorageError
from ps.settings import Settings
from ps.storage.fs.folder import Folder
from ps.storage.fs.reserve import Reserve

_WAIT_SECONDS = 10.0
_NEW_CLUSTER_SECONDS = 50.0
_ASK_SECONDS = 10.0
_ATTEMPTS = 3

_log = logging.getLogger(__name__)


def latest_state(
    settings: Settings, folder: Folder, mirrors: Mirrors | None
) -> tuple[ClusterState | None, Stamp]:
    """Returns the stored state, and the stamp from which this coordinator counts its changes."""
    state = read_state(folder)
    stamp = state.stamp if state else Stamp()
    if mirrors is None and not (state and state.mirrors.disks):
        return state, stamp
    keeper = Keeper(settings.run, folder)
    own: Disk = keeper.serve(InspectDisk())
    if mirrors:
        mirrors.own_disk = own.id
    if state and state.run == settings.run:  # Its own disk is the first to get every change.
        if mirrors:
            mirrors.await_answers(1.0)
        return state, stamp
    links = []
    if mirrors:
        mirrors.await_answers(_WAIT_SECONDS)
        if _may_hide_cluster(mirrors, own, _answers(mirrors.links())):
            mirrors.await_answers(_NEW_CLUSTER_SECONDS)
        links = mirrors.links()
    seen = _answers(links)
    _check_one_cluster(settings, own, seen)
    launch = 1 + max(disk.promised for disk in (own, *seen.values()))
    disks = _collect_promises(launch, keeper.serve(Promise(launch, [])), links)
    holders = [link.host.address for link, disk in seen.items() if disk.cluster]
    if mirrors and (silent := _may_hide_cluster(mirrors, own, disks, holders)):
        raise StorageError(
            f"cannot tell whether {settings.state_dir} holds a cluster on "
            f"{', '.join(sorted(silent))}, which does not answer; mend that host, or take it out "
            "of Ray"
        )
    newest = max(disks, key=lambda link: disks[link].stamp or Stamp(), default=None)
    if newest and (theirs := disks[newest].stamp) and (state is None or theirs > stamp):
        files = newest.ask(ReadMirror(), _ASK_SECONDS)
        state = parse_state(files, f"{newest.host.address}:{settings.state_dir}")
        if folder.exists(OPTIONS):
            files.pop(OPTIONS, None)
        write_documents(folder, files, Reserve(folder))
        _log.info("took the cluster's state from %s", newest.host.address)
    if state:
        _check_enough(settings, state, {own.id, *(disk.id for disk in disks.values())})
    return state, Stamp(launch)


def _collect_promises(launch: int, own: Disk, links: list[KeeperLink]) -> dict[KeeperLink, Disk]:
    """It asks one at a time, so that a keeper can tell a folder that it shares from a clone."""
    disks: dict[KeeperLink, Disk] = {}
    for link in links:
        promise = Promise(launch, [own.id, *(disk.id for disk in disks.values())])
        for _ in range(_ATTEMPTS):
            try:
                link.disk = disks[link] = link.ask(promise)
                break
            except ConflictError:
                raise
            except Error as error:
                _log.warning("the keeper on %s has failed: %s", link.host.address, error)
    return disks


def _answers(links: list[KeeperLink]) -> dict[KeeperLink, Disk]:
    return {link: link.disk for link in links if link.disk}


def _may_hide_cluster(
    mirrors: Mirrors, own: Disk, answers: dict[KeeperLink, Disk], holders: Collection[str] = ()
) -> set[str]:
    """Returns the silent hosts, unless a disk that has answered holds a cluster.

    A new cluster must not begin while one of them may hold the one that was meant. `holders` are
    known to hold one, and count even if Ray has given them up since.
    """
    if any(disk.cluster for disk in (own, *answers.values())):
        return set()
    return mirrors.hosts_besides(answers).union(holders)


def _check_one_cluster(settings: Settings, own: Disk, others: dict[KeeperLink, Disk]) -> None:
    places = {disk.cluster: link.host.address for link, disk in others.items()}
    places |= {own.cluster: "the head"}
    places.pop("", None)
    if len(places) > 1:
        raise ConflictError(
            f"{settings.state_dir} holds different clusters on {' and '.join(places.values())}; "
            "empty it where it has the one that you do not want, or choose another state_dir"
        )


def _check_enough(settings: Settings, state: ClusterState, present: Collection[str]) -> None:
    """This holds for a state in which no shard has served, too: the others may have a later one."""
    disks, quorum = state.mirrors
    missing = sum(disk not in present for disk in disks)
    if missing > max(quorum - 1, settings.lost_hosts):
        raise StorageError(
            f"the cluster in {settings.state_dir} kept its state on {len(disks)} hosts, and "
            f"{missing} of them are not among this launch's, so it may have gone on without those "
            "that are here. Launch on a Ray that has them. If they are gone for good, and no "
            f"longer run, give lost_hosts={missing}: what only they had is then lost"
        )
