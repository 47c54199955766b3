"""Keeps the catalog and the map, and directs what involves all shards. It is off the data path."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from ps import limits
from ps.arrays import Bytes
from ps.coordinator.bootstrap import starting_state
from ps.coordinator.catalog import Catalog, read_spec
from ps.coordinator.checkpoints import Checkpointer
from ps.coordinator.describing import describe
from ps.coordinator.edits import Editor
from ps.coordinator.erasing import erase
from ps.coordinator.operations import Operation, OperationQueue
from ps.coordinator.provisioner import Provisioner
from ps.coordinator.push_summary import PushSummaries, applied_by, lost_by
from ps.coordinator.registry import ShardRegistry
from ps.coordinator.resharding import Resharder
from ps.coordinator.restoring import CheckpointLoader
from ps.coordinator.shard_caller import ShardCaller
from ps.coordinator.state_file import StateFile
from ps.coordinator.status import PROBE_SECONDS, cluster_status
from ps.errors import Error, InvalidError, LimitError
from ps.protocol.clock import SYSTEM_CLOCK, Clock
from ps.protocol.control import Register, Report, authenticate, decode
from ps.protocol.dropped import plain_version
from ps.protocol.messages import Answer, Retry, hold_seconds, reply_to_failure
from ps.protocol.namespaces import check_namespace
from ps.protocol.transport import Allocate, Transport
from ps.protocol.v1 import ps_pb2
from ps.protocol.v1.ps_pb2 import Control, Describe, Reply, Request
from ps.protocol.view import View
from ps.settings import Settings
from ps.slices import as_integer
from ps.storage.fs.folder import Opener
from ps.storage.fs.opener import open_folder
from ps.storage.fs.paths import resolve, shard_folder

_log = logging.getLogger(__name__)


class Coordinator:
    """One incarnation of the coordinator. It answers requests and hands slow work to its parts.

    `handle` may be called from many threads, once `open` has been. One more thread, the *working
    thread*, calls `work`, which does the slow things one at a time, and `idle` whenever that
    returns False.
    """

    def __init__(
        self,
        settings: Settings,
        shards: int,
        provisioner: Provisioner,
        *,
        transport: Transport,
        clock: Clock = SYSTEM_CLOCK,
        opener: Opener = open_folder,
    ) -> None:
        """Reads the state folder. A new launch scales what it finds there to `shards`."""
        self._settings, self._provisioner, self._clock = settings, provisioner, clock
        self._started_at = clock.monotonic()
        self._folder = folder = opener(settings.state_dir)
        self._state_file = file = StateFile(
            folder, starting_state(settings, shards, folder, opener)
        )
        self._registry = ShardRegistry(file)
        self._caller = caller = ShardCaller(settings.run, self._registry, transport, clock)
        self._operations = OperationQueue(caller, clock)
        self._catalog = Catalog(file, caller)
        self._checkpointer = Checkpointer(settings, file, caller, clock, opener)
        self._resharder = Resharder(file, self._registry, caller, clock, self._start_shard)
        loader = CheckpointLoader(file, caller, settings.checkpoint_root, opener)
        self._editor = Editor(file, caller, self._resharder, loader)
        self._erase = partial(erase, settings, file, caller, self._checkpointer, opener)
        self._address = ""
        self._started_shards = self._cleaned_catalog = False
        self._launch_error: Error | None = None  # Why scaling to the launch's shards failed.
        # The pushes that each shard lost under an earlier map, by that map's version and client.
        self._lost_pushes: dict[tuple[int, str], list[int]] = {}

    @property
    def port(self) -> int:
        """The port that this run had before a restart, or 0."""
        return self._state_file.state.port

    def open(self, address: str, port: int) -> None:
        """Starts answering requests, which arrive at that address."""
        self._address = address
        state = self._state_file.update(port=port)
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
        state, view = self._state_file.state, self._registry.view
        replies = self._caller.probe(view, min(seconds, PROBE_SECONDS))
        data = cluster_status(self._settings, state, view, self._registry, replies, namespace)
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
        if not isinstance(message, Register | Report):
            raise InvalidError(f"the coordinator does not take {message.action!r}")
        try:
            if isinstance(message, Register):
                return message.answer(self._registry.register(message.index))
            reply = self._registry.report(message)
        except LimitError as error:  # The disk is full, and those who wait for the shard must hear.
            self._registry.note_failure(message.index, error)
            raise
        self._operations.wake()  # The launch's scaling may have been waiting for this shard.
        return message.answer(reply)

    def _describe(self, request: Request) -> ps_pb2.View:
        state, known = self._registry.state_and_view()
        if self._launch_error:
            raise self._launch_error
        view, asked = describe(state, known, request), request.describe
        view.any_path = self._settings.checkpoint_root is None
        view.unlogged = self._settings.durability == "checkpoint"
        view.ready = not (state.move or state.requested_shards) and _all_serve(known)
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
        elif not self._started_shards:
            self._started_shards = True
            for index in range(state.running_shards):
                try:
                    self._start_shard(index)
                except Error as error:
                    self._registry.note_failure(index, error)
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

    def _start_shard(self, index: int) -> None:
        self._provisioner.start(index, self._address)

    def _stop_retired(self) -> None:
        for index in self._state_file.state.retired:
            self._provisioner.stop(index)
            self._folder.child(shard_folder(index)).remove_all()
            self._registry.forget(index)

    def _scale(self, shards: int) -> None:
        self._resharder.plan(shards)
        try:
            self._resharder.resume()
        finally:
            self._stop_retired()


def _all_serve(view: View) -> bool:
    return all(shard.endpoint.address for shard in view.shards)
