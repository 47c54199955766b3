"""Keeps the catalog and the map, and directs what involves all shards. It is off the data path."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from ps import limits
from ps.arrays import Bytes
from ps.coordinator.bootstrap import starting_state
from ps.coordinator.catalog import Catalog, read_spec
from ps.coordinator.checkpoints import Checkpointer
from ps.coordinator.copy_calls import backups_of, ping
from ps.coordinator.describing import describe
from ps.coordinator.draining import Drainer
from ps.coordinator.edits import Editor
from ps.coordinator.erasing import erase
from ps.coordinator.folder_service import serve_folder
from ps.coordinator.mirrors import Mirrors
from ps.coordinator.operations import Operation, OperationQueue
from ps.coordinator.provisioner import Provisioner
from ps.coordinator.push_summary import PushSummaries, applied_by, lost_by
from ps.coordinator.registry import ShardRegistry
from ps.coordinator.repair import Repairer
from ps.coordinator.resharding import Resharder
from ps.coordinator.restoring import CheckpointLoader
from ps.coordinator.shard_caller import ShardCaller
from ps.coordinator.state_file import StateFile
from ps.coordinator.status import PROBE_SECONDS, cluster_status, host_status
from ps.errors import Error, InvalidError, LimitError
from ps.protocol.clock import SYSTEM_CLOCK, Clock
from ps.protocol.control import Register, Report, authenticate, decode
from ps.protocol.copies import Configuration, CopyId
from ps.protocol.dropped import plain_version
from ps.protocol.folder_calls import FolderCall
from ps.protocol.messages import Answer, Retry, hold_seconds, reply_to_failure
from ps.protocol.namespaces import check_namespace
from ps.protocol.replication import Reconfigure, Suspect
from ps.protocol.transport import Allocate, Transport
from ps.protocol.v1 import ps_pb2
from ps.protocol.v1.ps_pb2 import Control, Describe, Reply, Request
from ps.protocol.view import View
from ps.settings import Settings
from ps.slices import as_integer
from ps.storage.fs.folder import Opener
from ps.storage.fs.opener import open_folder
from ps.storage.fs.paths import resolve

_REPAIR_SECONDS = 0.5
_EXAMINE_SECONDS = 0.4
_BACKUP_SECONDS = 60.0
_POLL_SECONDS = 0.1
_STANDBYS = 8

_log = logging.getLogger(__name__)


class Coordinator:
    """One incarnation of the coordinator. It answers requests and hands slow work to its parts.

    `handle` may be called from many threads, once `open` has been. One more thread, the *working
    thread*, calls `work`, which does the slow things one at a time, and `idle` whenever that
    returns False. Another calls `repair` over and over, which must not wait behind those.
    """

    def __init__(
        self,
        settings: Settings,
        shards: int | None,
        provisioner: Provisioner,
        *,
        transport: Transport,
        clock: Clock = SYSTEM_CLOCK,
        opener: Opener = open_folder,
    ) -> None:
        """Reads the state folder. A new launch scales what it finds there to `shards`."""
        self._settings, self._provisioner, self._clock = settings, provisioner, clock
        self._started_at = clock.monotonic()
        self._transport, self._opener, folder = transport, opener, opener(settings.state_dir)
        self._mirrors = mirrors = (
            Mirrors(settings.run, settings.replicas, provisioner, transport, clock)
            if settings.keepers
            else None
        )
        try:
            state = starting_state(settings, shards, folder, opener, mirrors)
        except BaseException:
            if mirrors:
                mirrors.close()
            raise
        if mirrors:
            mirrors.cluster = state.cluster
        self._state_file = file = StateFile(folder, state, mirrors)
        self._registry = registry = ShardRegistry(file, clock, mirrors.own_disk if mirrors else "")
        self._repairer = repairer = Repairer(
            settings, file, registry, provisioner, mirrors, folder, transport, clock
        )
        self._drainer = Drainer(settings, file, registry, provisioner, clock)
        self._needs_repair = threading.Event()
        self._caller = caller = ShardCaller(settings.run, self._registry, transport, clock)
        self._operations = OperationQueue(caller, clock)
        self._catalog = Catalog(file, caller)
        self._checkpointer = Checkpointer(settings, file, caller, clock, opener)
        self._resharder = Resharder(file, registry, caller, clock, self._start_shards)
        loader = CheckpointLoader(file, caller, settings.checkpoint_root, opener)
        self._editor = Editor(file, caller, self._resharder, loader)
        self._erase = partial(
            erase,
            settings,
            file,
            caller,
            self._checkpointer,
            opener,
            transport,
            repairer.stale_folders,
        )
        self._address, self._port = "", 0
        self._serving_since: float | None = None  # When all shards were first seen to serve.
        self._cleaned_catalog = False
        self._is_working = False  # The working thread is busy.
        self._launch_error: Error | None = None  # Why scaling to the launch's shards failed.
        # The pushes that each shard lost under an earlier map, by that map's version and client.
        self._lost_pushes: dict[tuple[int, str], list[int]] = {}

    @property
    def port(self) -> int:
        """The port that this run had before a restart, or 0."""
        return self._state_file.state.port if self._state_file.state.restarts else 0

    @property
    def known_port(self) -> int:
        """The port at which the workers of the last launch may still be looking, or 0."""
        return self._state_file.state.port

    def open(self, address: str, port: int) -> None:
        """Starts answering requests, which arrive at that address.

        The state that it has read may end with a change that never reached a quorum of the
        mirrors. Nobody may act on that, so it stores the state again before its first answer.
        """
        self._port, self._repairer.address = port, address
        mirrors = self._state_file.state.mirrors
        state = self._state_file.update(
            port=port, mirrors=self._mirrors.wanted(mirrors) if self._mirrors else mirrors
        )
        self._address = address
        self._needs_repair.set()
        _log.info(
            "the coordinator serves after %s, which took %.1f s, with %d tables and parameters",
            f"restart {state.restarts}" if state.restarts else "its start",
            self._clock.monotonic() - self._started_at,
            len(state.entries),
        )

    def handle(self, header: bytes, payload: Bytes, _: Allocate) -> tuple[bytes, Bytes]:
        try:
            if not self._address:
                raise Retry("the coordinator is starting")
            answer = self._dispatch(Request.FromString(header), payload)
        except Exception as error:
            answer = Answer(reply_to_failure(error, _log))
        return answer.reply.SerializeToString(), answer.payload

    def status(self, seconds: float = PROBE_SECONDS, namespace: str = "") -> dict[str, Any]:
        """Returns what `Client.status` does. Shards have at most `seconds` to answer."""
        state = self._state_file.state
        view = self._registry.view_of(state)
        seconds, registry = min(seconds, PROBE_SECONDS), self._registry
        backups = ping(self._transport, state, backups_of(state), seconds / 4)
        replies = self._caller.probe(view, seconds)
        data = cluster_status(self._settings, state, view, registry, replies, backups, namespace)
        data |= host_status(state, registry, self._provisioner.hosts(), self._mirrors)
        data["checkpoint"]["error"] = self._checkpointer.periodic_error
        shards = data["shards"]
        for lost in list(self._lost_pushes.values()):
            for index, pushes in enumerate(lost):
                # The losses of a shard that has been removed are shown on one that remains.
                shard = shards[index % len(shards)]
                if "lost_pushes" in shard:
                    shard["lost_pushes"] += pushes
        return {"address": self._address, **data}

    def work(self) -> bool:
        """Does the next slow thing, and returns whether there was any."""
        self._is_working = True
        try:
            return (
                self._reconcile() or self._operations.run_next() or self._checkpointer.save_if_due()
            )
        except Retry:
            return False
        except Error as error:
            _log.warning("will try again: %s", error)
            self._clock.sleep(1.0)
            return True
        finally:
            self._is_working = False

    def repair(self) -> None:
        """Sleeps until the copies may need looking after, and then does that."""
        self._needs_repair.wait(_REPAIR_SECONDS)
        self._needs_repair.clear()
        try:
            self._repairer.step(lambda: not self._is_working)
        except Retry:
            pass
        except Error as error:
            _log.warning("will try again: %s", error)

    def mirror_options(self) -> None:
        """Passes the file of the launch's options on to the mirrors."""
        if self._mirrors:
            self._state_file.update()

    def idle(self, seconds: float) -> None:
        """Sleeps until there may be work, for at most `seconds`."""
        self._operations.idle(seconds)

    def hang_up(self) -> None:
        """Closes the links to the shards. The working thread owns them, and calls this last."""
        self._caller.close()

    def close(self) -> None:
        """Ends the work under way, which the next coordinator will take up."""
        self._state_file.close()
        self._operations.wake()
        self._needs_repair.set()

    def _dispatch(self, request: Request, payload: Bytes) -> Answer:
        kind, namespace = request.WhichOneof("body"), check_namespace(request.namespace)
        if kind == "describe":
            # A move is the only work here that a call to a shard may have to wait for.
            progress = self._caller.progress if self._state_file.state.move else 0
            return Answer(Reply(view=self._describe(request), progress=progress))
        if kind == "inspect":
            # A client asks to be held for at most a third of its timeout.
            return Answer.of_json(self.status(2 * hold_seconds(request), namespace))
        if kind == "control":
            return self._control(request.control, payload)
        if kind == "create":
            return self._create(request, payload)
        if kind == "save":
            save, prepare = request.save, self._checkpointer.prepare
            key = f"save {save.id} {namespace} {save.path}"
            added = self._operations.add(key, lambda: Operation(prepare(namespace, save, payload)))
            return self._operations.outcome(key, added, hold_seconds(request), keep=bool(save.id))
        if kind == "read_attachment":
            return self._checkpointer.read_attachment(request.read_attachment)
        if kind == "scale":
            scale = request.scale
            shards = as_integer(scale.shards, "shards", 1, limits.SHARDS)
            key = f"scale {scale.id} {shards}"
            return self._await(request, key, partial(self._scale, shards), keep=bool(scale.id))
        if kind == "drain":
            seconds, progress = hold_seconds(request), self._caller.progress
            return Answer.of_json(self._drainer.drain(request.drain, seconds, progress))
        if kind == "drop":
            run = partial(self._editor.drop, namespace, request.drop)
            return self._await(request, f"drop {request.drop.id}", run, keep=False)
        if kind == "alter":
            run = partial(self._editor.alter, namespace, request.alter, payload.copy())
            return self._await(request, f"alter {request.alter.id}", run, keep=False)
        if kind == "restore":
            request.restore.path = resolve(request.restore.path, self._settings.checkpoint_root)
            run = partial(self._editor.restore, namespace, request.restore)
            return self._await(request, f"restore {request.restore.id}", run, keep=False)
        if kind == "erase":
            id_ = request.erase.id
            return self._await(request, f"erase {id_}", self._erase, keep=bool(id_))
        raise InvalidError(f"the coordinator does not take {kind!r}; send it to a shard")

    def _control(self, control: Control, payload: Bytes) -> Answer:
        authenticate(control, self._settings.run)
        message = decode(control, payload)
        match message:
            case Register() | Report():
                return message.answer(self._take_report(message))
            case Reconfigure():
                self._needs_repair.set()
                return message.answer(self._registry.reconfigure(message))
            case Suspect():
                return message.answer(self._examine(message))
            case FolderCall():
                return message.answer(serve_folder(message, self._settings.state_dir, self._opener))
        raise InvalidError(f"the coordinator does not take {message.action!r}")

    def _take_report(self, message: Register | Report) -> Any:
        try:
            if isinstance(message, Register):
                return self._registry.register(message)
            reply = self._registry.report(message)
        except LimitError as error:  # The disk is full, and those who wait for the shard must hear.
            self._registry.note_failure(CopyId(message.index, message.copy), error)
            raise
        if self._state_file.state.requested_shards:  # The launch may be waiting for this shard.
            self._operations.wake()
        return reply

    def _examine(self, suspect: Suspect) -> Configuration:
        """Deposes a primary only if it does not answer here either: the backup may be at fault."""
        state = self._state_file.state
        record = state.shard_record(suspect.index)
        if record.epoch == suspect.term and record.primary is not None:
            primary = CopyId(suspect.index, record.primary)
            status = ping(self._transport, state, [primary], _EXAMINE_SECONDS).get(primary)
            if not (status and status.leads):
                return self._registry.depose(suspect.index, suspect.term)
        return self._state_file.state.shard_record(suspect.index).configuration

    def _describe(self, request: Request) -> ps_pb2.View:
        state, mirrors = self._state_file.state, self._mirrors
        known = self._registry.view_of(state)
        if mirrors and request.describe.known_version and not mirrors.in_touch(state.mirrors):
            raise Retry("the coordinator is cut off from its hosts, and may have been replaced")
        if self._launch_error:
            raise self._launch_error
        view, asked = describe(state, known, request), request.describe
        view.any_path = self._settings.checkpoint_root is None
        view.unlogged = self._settings.durability == "checkpoint"
        view.ready = not (state.move or state.requested_shards) and self._is_settled(known)
        view.replicated = known.replicated
        if mirrors:
            addresses = sorted({host.address for host in self._provisioner.hosts()})
            view.standbys.extend(
                _with_port(address, self._port) for address in addresses[:_STANDBYS]
            )
        if asked.client and plain_version(asked.known_version) != state.layout.version:
            self._describe_pushes(state.push_summaries, asked, view)
        return view

    def _describe_pushes(
        self, summaries: PushSummaries, request: Describe, view: ps_pb2.View
    ) -> None:
        """Adds to `view` what became of the client's pushes under the map that it knew."""
        version, client = plain_version(request.known_version), request.client
        if request.number:
            view.applied.extend(applied_by(summaries, version, client, request.number))
        if request.acknowledged:
            lost = lost_by(summaries, version, client, request.acknowledged) or []
            view.lost.extend(lost)
            if any(lost):
                self._lost_pushes[version, client] = lost

    def _create(self, request: Request, payload: Bytes) -> Answer:
        create, spec = request.create, read_spec(request.namespace, request.create)
        if self._catalog.has(spec):
            return Answer(Reply())

        def make() -> Operation:
            upload = self._operations.new_upload() if create.id else None
            value = upload or payload.copy()

            def run() -> Reply:
                self._editor.check_not_dropped(spec, create.known_version)
                return Reply(created=self._catalog.create(spec, create, value))

            return Operation(run, upload)

        key = f"create {create.id} {create.known_version} {request.namespace} {create.spec}"
        # With no id, a success that nobody has collected may be of a name that was dropped since.
        operation = self._operations.add(key, make, again=not create.id)
        if operation.upload:
            operation.upload.offer(create.first_row, payload, hold_seconds(request))
        return self._operations.outcome(key, operation, hold_seconds(request))

    def _await(self, request: Request, key: str, run: Callable[[], object], keep: bool) -> Answer:
        operation = self._operations.add(key, partial(Operation, run))
        return self._operations.outcome(key, operation, hold_seconds(request), keep=keep)

    def _reconcile(self) -> bool:
        """Takes one step to bring the shards in line with the state, or returns False."""
        state = self._state_file.state
        if state.retired:
            self._stop_retired()
        elif state.move:
            self._resharder.resume()
        elif not self._cleaned_catalog:
            self._cleaned_catalog = True
            self._catalog.clean_up()
        elif state.requested_shards == state.layout.shards:
            self._state_file.update(requested_shards=None)
        elif state.requested_shards and _all_serve(self._registry.view):
            try:
                self._scale(state.requested_shards)
            except Error as error:
                self._launch_error = error
            self._state_file.update(requested_shards=None)
        else:
            return False
        return True

    def _is_settled(self, view: View) -> bool:
        """Returns whether every shard serves, with just the copies that it should and can have.

        Backups that take long to build are finished while the cluster is in use.
        """
        if not _all_serve(view):
            return False
        now, records = self._clock.monotonic(), self._state_file.state.shard_records
        self._serving_since = since = self._serving_since or now
        single = self._settings.replicas == 1 and all(len(one.copies) == 1 for one in records)
        return single or now - since > _BACKUP_SECONDS or self._repairer.is_settled()

    def _start_shards(self, indices: range) -> None:
        """Rows should not move to a shard that has no backup yet."""
        for index in indices:
            self._repairer.start_shard(index)
        self._needs_repair.set()
        until = self._clock.monotonic() + _BACKUP_SECONDS
        while indices and self._settings.replicas > 1 and self._clock.monotonic() < until:
            self._state_file.check_open()
            if self._repairer.is_settled():
                break
            self._caller.advance()
            self._clock.sleep(_POLL_SECONDS)

    def _stop_retired(self) -> None:
        for index in self._state_file.state.retired:
            self._repairer.stop_shard(index)

    def _scale(self, shards: int) -> None:
        self._resharder.plan(shards)
        try:
            self._resharder.resume()
        finally:
            self._stop_retired()


def _all_serve(view: View) -> bool:
    return all(shard.endpoint.address for shard in view.shards)


def _with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
