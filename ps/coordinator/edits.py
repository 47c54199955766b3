"""Drops, alters and restores tables and parameters, each request once and as a whole.

An edit is carried out as a move that leaves the buckets in place. So writes stop while it takes
effect, a restarted coordinator finishes it, and every client then reads the catalog afresh.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, cast

from ps.arrays import Bytes
from ps.coordinator.move import CatalogEdit
from ps.coordinator.placement import Placer
from ps.coordinator.resharding import Resharder
from ps.coordinator.restoring import CheckpointLoader
from ps.coordinator.shard_caller import ShardCaller
from ps.coordinator.state import ClusterState, EditOutcome
from ps.coordinator.state_file import StateFile
from ps.errors import ConflictError, Error, InvalidError
from ps.optim.data import optimizer_from_json
from ps.protocol.altering import altered, differences
from ps.protocol.catalog import Entry, replaced_name
from ps.protocol.control import GetStatus
from ps.protocol.dropped import with_names
from ps.protocol.messages import Retry, error_from, from_payload, status_of
from ps.protocol.moves import StoreEdit
from ps.protocol.spec import Spec
from ps.protocol.v1.ps_pb2 import Alter, Drop, Reply, Restore

_ID_BYTES = 64
_MESSAGE_LENGTH = 1000  # So much of a refusal is kept for repeats of its request.


class Editor:
    """Turns requests into edits, and runs them. Only the coordinator's working thread uses it."""

    def __init__(
        self,
        state_file: StateFile,
        caller: ShardCaller,
        resharder: Resharder,
        loader: CheckpointLoader,
    ) -> None:
        self._state_file, self._caller = state_file, caller
        self._resharder, self._loader = resharder, loader
        # For the latest drops, this has the map's version before each. It is not stored, because
        # late requests do not outlive their connection.
        self._dropped: dict[str, int] = {}

    def check_not_dropped(self, spec: Spec, known_version: int) -> None:
        """Refuses a create that began before its name was dropped. 0 is an unknown version."""
        before = self._dropped.get(spec.qualified_name, -1)
        if 0 < known_version <= before < self._state_file.state.layout.version:
            raise ConflictError(f"{spec.name!r} was dropped after this request was first sent")

    def drop(self, namespace: str, request: Drop) -> Reply:
        return self._once(request.id, lambda state: self._dropping(state, namespace, request))

    def alter(self, namespace: str, request: Alter, payload: Bytes) -> Reply:
        return self._once(request.id, lambda state: _altering(state, namespace, request, payload))

    def restore(self, namespace: str, request: Restore) -> Reply:
        return self._once(request.id, lambda _: self._loader.load(namespace, request))

    def _once(self, id_: str, make: Callable[[ClusterState], CatalogEdit]) -> Reply:
        """Even a refusal is recorded, or a late repeat might succeed once its cause has gone."""
        if not 0 < len(id_.encode()) <= _ID_BYTES:
            raise InvalidError(f"the request needs an id of 1 to {_ID_BYTES} bytes")
        file = self._state_file
        if id_ not in file.state.outcomes:
            try:
                self._run(make(file.state))
            except Error as error:
                if file.state.move:  # The coordinator will go on with it, so this is no refusal.
                    raise Retry(str(error)) from None
                self._loader.clean_up()
                outcome = EditOutcome(status_of(error), str(error)[:_MESSAGE_LENGTH])
                with contextlib.suppress(Error):
                    file.update(outcomes=file.state.outcomes_with(id_, outcome))
                raise
        status, message, serial = file.state.outcomes[id_]
        if status != Reply.OK:
            raise error_from(cast(Reply.Status, status), message)
        return Reply(restored=serial)

    def _run(self, edit: CatalogEdit) -> None:
        if edit.entries or edit.dropped:
            self._resharder.plan_edit(edit)
            self._resharder.resume()
        else:
            outcomes = self._state_file.state.outcomes_with(edit.id, EditOutcome())
            self._state_file.update(outcomes=outcomes)

    def _dropping(self, state: ClusterState, namespace: str, request: Drop) -> CatalogEdit:
        names = list(dict.fromkeys(request.names))
        if request.only_unused:
            names = [name for name in names if name in state.namespaces.get(namespace, {})]
        dropped = [_entry(state, namespace, n, request.created).spec.qualified_name for n in names]
        if request.only_unused:
            statuses = self._caller.tell(range(state.layout.shards), GetStatus()).values()
            used = {name for one in statuses for name, part in one.stores.items() if part.step}
            dropped = [name for name in dropped if name not in used]
        self._dropped = with_names(self._dropped, dropped, state.layout.version)
        return CatalogEdit(request.id, dropped=dropped)


def _altering(state: ClusterState, namespace: str, request: Alter, payload: Bytes) -> CatalogEdit:
    edit, placer = CatalogEdit(request.id), Placer(state.layout.shards, state.entries.values())
    for name, settings in _read_settings(payload).items():
        entry = _entry(state, namespace, name, request.created)
        old, reset = entry.spec, request.reset_state
        spec = altered(old, settings, reset)
        if not differences(old, spec) and (request.only_different or not reset):
            continue
        rewritten = entry.rewritten
        if reset or spec.columns != old.columns or spec.averages_otherwise_than(old):
            rewritten = state.checkpoint_generation
        home = placer.keep_or_place(spec, entry.home).home
        edit.entries.append(entry._replace(spec=spec, home=home, rewritten=rewritten))
        edit.stores.append(StoreEdit(spec.qualified_name, spec, reset))
    return edit


def _entry(state: ClusterState, namespace: str, name: str, created: Mapping[str, int]) -> Entry:
    entry = state.entry(namespace, name)
    if created.get(name, entry.created) != entry.created:
        raise replaced_name(name)
    return entry


def _read_settings(payload: Bytes) -> dict[str, dict[str, Any]]:
    try:
        data = from_payload(payload)
    except (ValueError, RecursionError) as error:
        raise InvalidError(f"the settings are not JSON: {error}") from None
    if not (isinstance(data, dict) and all(isinstance(one, dict) for one in data.values())):
        raise InvalidError('the settings must be an object such as {"items": {"max_rows": 1000}}')
    for settings in data.values():
        if settings.get("optimizer") is not None:
            settings["optimizer"] = optimizer_from_json(settings["optimizer"])
    return data
