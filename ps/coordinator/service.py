"""Keeps the catalog and the map, and directs what involves all shards. It is off the data path."""

import hmac
import json
import logging
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

from google.protobuf.message import DecodeError

from ps import limits
from ps.arrays import Bytes
from ps.coordinator import catalog, status
from ps.coordinator import checkpoints as saving
from ps.coordinator import resharding as scaling
from ps.coordinator.bootstrap import starting_state
from ps.coordinator.jobs import Job, Jobs
from ps.coordinator.registry import ShardRegistry
from ps.coordinator.shard_caller import Provisioner, ShardCaller
from ps.coordinator.state import Records, State
from ps.coordinator.upload import Upload
from ps.errors import Error, InvalidError, LimitError
from ps.protocol.clock import SYSTEM_CLOCK, Clock
from ps.protocol.messages import Answer, Retry, Wait, hold_seconds, reply_to, status_of
from ps.protocol.transport import Allocate, Transport
from ps.protocol.v1 import ps_pb2
from ps.protocol.v1.ps_pb2 import Control, Describe, Reply, Request
from ps.settings import Settings
from ps.slices import as_integer
from ps.storage.checkpoint.manifest import prune
from ps.storage.fs.folder import Opener
from ps.storage.fs.opener import open_folder
from ps.storage.fs.paths import resolve, shard_folder

_PAGE = 1000  # parameters in one View, so that it fits in a frame
_PERIODIC = "periodic-"

_log = logging.getLogger(__name__)


class Coordinator:
    """`handle` may be called from many threads, once `open` has been. One more thread calls `work`,
    which does the slow things one at a time, and `idle` whenever that returns False.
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
        self._settings, self._provisioner = settings, provisioner
        self._transport, self._clock, self._opener = transport, clock, opener
        self._started_at = clock.monotonic()
        self._folder = opener(settings.state_dir)
        self._records = Records(
            self._folder, starting_state(settings, shards, self._folder, opener)
        )
        self._roster = ShardRegistry(self._records)
        self._fleet = ShardCaller(settings.run, self._records, transport, clock)
        self._jobs = Jobs(self._records.lock, self._fleet, clock)
        self._catalog = catalog.Catalog(self._records, self._fleet)
        self._address = ""
        self._started = self._cleaned = False
        self._saved_at = clock.monotonic()
        self._save_error: str | None = None
        self._resize_error: Exception | None = None
        self._lost: dict[tuple[int, str], list[int]] = {}  # by map and client, for each shard

    @property
    def port(self) -> int:
        """The port that this run had before a restart, or 0."""
        return self._records.state.port

    def open(self, address: str, port: int) -> None:
        self._address = address
        state = self._records.update(port=port)
        _log.info(
            "the coordinator serves after %s, which took %.1f s, with %d tables and parameters",
            f"restart {state.restarts}" if state.restarts else "its start",
            self._clock.monotonic() - self._started_at,
            len(state.entries),
        )

    def handle(self, head: bytes, payload: Bytes, _: Allocate) -> tuple[bytes, Bytes]:
        try:
            if not self._address:
                raise Retry("the coordinator is starting")
            answer = self._dispatch(Request.FromString(head), payload)
        except DecodeError:
            answer = Answer(reply_to(InvalidError("the request is not a valid ps.v1.Request")))
        except Exception as error:
            if not isinstance(error, Error | Wait | Retry):
                _log.exception("a request failed")
            answer = Answer(reply_to(error))
        return answer.reply.SerializeToString(), answer.payload

    def status(self, seconds: float = status.PROBE_SECONDS) -> dict[str, Any]:
        data = status.collect(
            self._settings, self._records, self._roster, self._transport, self._clock, seconds
        )
        data["checkpoint"]["error"] = self._save_error
        shards = data["shards"]
        for lost in list(self._lost.values()):
            for index, pushes in enumerate(lost):
                heir = shards[index % len(shards)]
                if "lost_pushes" in heir:
                    heir["lost_pushes"] += pushes
        return {"address": self._address, **data}

    def work(self) -> bool:
        try:
            return self._maintain() or self._jobs.run_next() or self._save_periodically()
        except Retry:
            return False
        except Error as error:
            _log.warning("will try again: %s", error)
            self._clock.sleep(1.0)
            return True

    def idle(self, seconds: float) -> None:
        with self._records.lock:
            if self._jobs.idle:
                self._records.lock.wait(seconds)

    def hang_up(self) -> None:
        """The last call of the thread that called `work`, which owns the links to the shards."""
        self._fleet.close()

    def close(self) -> None:
        """Ends the work under way, which the next coordinator will take up."""
        self._records.close()

    def _dispatch(self, request: Request, payload: Bytes) -> Answer:
        kind, records, fleet = request.WhichOneof("body"), self._records, self._fleet
        if kind == "describe":
            # A move is the only work here that a call to a shard may have to wait for.
            progress = fleet.progress if records.state.move else 0
            return Answer(Reply(view=self._describe(request.describe), progress=progress))
        if kind == "inspect":
            # A client asks to be held for at most a third of its timeout.
            return Answer.of_json(self.status(2 * hold_seconds(request)))
        if kind == "control":
            return Answer.of_json(self._control(request.control))
        if kind == "create":
            return self._create(request, payload)
        if kind == "save":
            root, save = self._settings.checkpoint_root, request.save
            path, base = resolve(save.path, root), resolve(save.base, root) if save.base else None
            job = f"save {save.id} {path}"
            return self._await(request, job, lambda: self._save(path, base), bool(save.id))
        if kind == "scale":
            shards = as_integer(request.scale.shards, "shards", 1, limits.SHARDS)
            job = f"scale {request.scale.id} {shards}"
            return self._await(request, job, lambda: self._scale(shards), bool(request.scale.id))
        raise InvalidError(f"the coordinator does not take {kind!r}; send it to a shard")

    def _control(self, request: Control) -> Any:
        if not hmac.compare_digest(request.key.encode(), self._settings.run.encode()):
            raise InvalidError("Control is for the cluster's own processes")
        arguments = json.loads(request.arguments)
        try:
            if request.action == "enlist":
                return self._roster.enlist(**arguments)
            return self._roster.report(**arguments)
        except LimitError as error:  # The disk is full, and those who wait for the shard must hear.
            self._records.failures[arguments["index"]] = status_of(error), str(error)
            raise

    def _describe(self, request: Describe) -> ps_pb2.View:
        with self._records.lock:
            state, members = self._records.state, self._records.view.shards
        if self._resize_error:
            raise self._resize_error
        layout = state.layout
        current = request.known_version == layout.version
        first = min(request.known_parameters, len(state.entries)) if current else 0
        view = ps_pb2.View(
            cluster=state.cluster,
            map_version=layout.version,
            owners=layout.owners,
            any_path=self._settings.checkpoint_root is None,
            unlogged=self._settings.durability == "checkpoint",
            first_parameter=first,
            parameter_count=len(state.entries),
            ready=not (state.move or state.asked_for) and all(m.endpoint.address for m in members),
        )
        for (address, tcp, local), epoch, failure, message in members[: layout.shards]:
            view.shards.add(
                address=address, tcp=tcp, local=local, epoch=epoch, failure=failure, message=message
            )
        for spec, home in islice(state.entries.values(), first, first + _PAGE):
            view.parameters.add(spec=json.dumps(spec.to_json()), home=home)
        if request.client and not current:
            version, client, number = request.known_version, request.client, request.number
            if number:
                view.applied.extend(scaling.applied_by(state, version, client, number))
            if request.acknowledged:
                self._audit(state, request, view)
        return view

    def _audit(self, state: State, request: Describe, view: ps_pb2.View) -> None:
        version, client = request.known_version, request.client
        lost = scaling.lost_by(state, version, client, request.acknowledged)
        view.lost.extend(lost or ())
        if lost and any(lost):
            self._lost[version, client] = lost

    def _create(self, request: Request, payload: Bytes) -> Answer:
        create, spec = request.create, catalog.read_spec(request.create)
        if catalog.exists(self._records.state, spec):
            return Answer(Reply())

        def make() -> Job:
            upload = Upload(self._records.lock, self._clock) if create.id else None
            return Job(
                partial(self._catalog.create, spec, create, upload or payload.copy()), upload
            )

        key = f"create {create.id} {create.spec}"
        job = self._jobs.add(key, make)
        if job.upload:
            job.upload.offer(create.first_row, payload, hold_seconds(request))
        return Answer(self._jobs.outcome(key, job, hold_seconds(request)).reply)

    def _await(self, request: Request, key: str, run: Callable[[], Any], keep: bool) -> Answer:
        job = self._jobs.add(key, partial(Job, run))
        return self._jobs.outcome(key, job, hold_seconds(request), keep=keep)

    def _maintain(self) -> bool:
        """Bring the shards in line with the records."""
        state = self._records.state
        if state.retired:
            self._retire()
        elif not self._started:
            self._started = True
            for index in range(state.wanted):
                try:
                    self._provisioner.start(index, self._address)
                except Error as error:
                    self._records.failures[index] = status_of(error), str(error)
        elif state.move:
            scaling.resume(self._records, self._fleet, self._start_new_shards)
        elif not self._cleaned:
            self._cleaned = True
            self._catalog.clean_up()
        elif state.asked_for == state.layout.shards:
            self._records.update(asked_for=None)
        elif state.asked_for and all(m.endpoint.address for m in self._records.view.shards):
            try:
                self._scale(state.asked_for)
            except Error as error:
                self._resize_error = error
            self._records.update(asked_for=None)
        else:
            return False
        return True

    def _start_new_shards(self) -> None:
        state = self._records.state
        for index in range(state.layout.shards, state.wanted):
            self._provisioner.start(index, self._address)

    def _retire(self) -> None:
        for index in self._records.state.retired:
            self._provisioner.stop(index)
            self._folder.child(shard_folder(index)).remove_all()
            self._roster.vacate(index)

    def _scale(self, shards: int) -> None:
        scaling.plan_move(self._records, shards)
        try:
            scaling.resume(self._records, self._fleet, self._start_new_shards)
        finally:
            self._retire()

    def _save(self, path: str, base: str | None) -> dict[str, Any]:
        return saving.save(self._records, self._fleet, self._opener, path, base)

    def _save_periodically(self) -> bool:
        folder, every = self._settings.checkpoint_dir, self._settings.checkpoint_every
        if not (folder and every and self._records.state.entries):
            return False
        if self._clock.monotonic() - self._saved_at < every:
            return False
        name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{self._records.state.era + 1}"
        try:
            self._save(f"{folder}/{_PERIODIC}{name}", None)
            prune(folder, self._settings.checkpoint_keep, _PERIODIC, self._opener)
            self._save_error = None
        except Error as error:
            _log.warning("the periodic checkpoint failed: %s", error)
            self._save_error = str(error)
        self._saved_at = self._clock.monotonic()
        return True
