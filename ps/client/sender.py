"""Sees a push through to the end: exactly once on each shard, across restarts and scaling."""

import contextlib
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ps.client.directory import Directory
from ps.client.membership import Membership
from ps.client.pull_request import PullRequest
from ps.client.push_request import Part, PushRequest, remainder
from ps.client.receipts import Receipts
from ps.client.routing import Router
from ps.errors import Error, InvalidError, LimitError, NonFiniteWarning
from ps.protocol.caller import Caller, Moved, Outcome
from ps.protocol.clock import Clock
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Answer, Message
from ps.protocol.rounds import finish_round
from ps.protocol.v1.ps_pb2 import Apply, Attend, Push, Request
from ps.protocol.view import LEADER, View

_SPARE_SECONDS = 1.0  # for how long what a shard said it had to spare is believed
_SPARE_SHARE = 16  # other workers count on the same spare memory
_HEAD_BYTES = 512  # allowed per name when estimating a log record


@dataclass(slots=True)
class Job:
    parts: Sequence[Part]
    lr: Mapping[str, float]
    assigning: bool = False
    number: int = 0
    view: View | None = None  # under which `outcome` came about
    outcome: Outcome = field(default_factory=Outcome)
    committed: bool = False  # it may have had an effect that `outcome` does not show
    staged: Collection[int] = ()  # the shards of `view` on which a synchronous push was staged

    @property
    def begun(self) -> bool:
        return bool(self.committed or self.outcome.answers or self.outcome.unsure)


class Sender:
    """For one thread at a time."""

    def __init__(
        self,
        client: str,
        caller: Caller,
        directory: Directory,
        router: Router,
        clock: Clock,
        encoding: int,
        membership: Membership | None,
    ) -> None:
        self._client, self._caller, self._directory = client, caller, directory
        self._router, self._clock = router, clock
        self._encoding, self._membership = encoding, membership
        self._number = self._round = 0
        self._unfinished: Job | None = None
        self._diverged: set[str] = set()  # the names that this client has warned of
        self._must_wait = False  # for slower workers
        self.receipts = Receipts(client, caller, directory, clock)
        self._spare: dict[int, tuple[float, int, int]] = {}  # until when; memory; log

    def send(self, job: Job, deadline: Deadline, reading: PullRequest | None) -> dict[int, Answer]:
        """Returns those of the answers to `reading` that came with the push."""
        if self._unfinished or self._must_wait:
            try:
                self.settle(deadline)
                self._wait_for_others(deadline)
            except Error as error:
                raise type(error)(
                    f"this push was not sent, because the one before is unfinished: {error}"
                ) from None
            reading = None  # the map may have changed
        if self._membership and not job.assigning:
            self._membership.claim_rank(self._caller, deadline)
        if self._membership and not self._membership.synchronous:
            reading = None  # the pull has to come after the wait
        self._number = job.number = self._number + 1
        answers = self._run(job, deadline, reading)
        if self._must_wait:
            try:
                self._wait_for_others(deadline)
            except Error as error:
                raise type(error)(f"the push was applied, but then: {error}") from None
        if reading is None:
            return {}
        return {s: a for s, a in answers.items() if s in reading.shards and not a.reply.message}

    def settle(self, deadline: Deadline) -> None:
        """Finish the push that an error interrupted, if there is one."""
        if job := self._unfinished:
            self._run(job, deadline, None)

    def describe_unfinished(self) -> str:
        """What is lost if the push that `settle` could not finish is given up."""
        if (job := self._unfinished) is None:
            return "its last push was refused"
        names = ", ".join([repr(part.name) for part in job.parts[:3]])
        names += ", ..." * (len(job.parts) > 3)
        if job.staged:
            return f"its last push (to {names}) may not count in its round"
        if applied := sorted(job.outcome.answers):
            return f"its last push (to {names}) is applied on shards {applied}, but maybe no others"
        return f"its last push (to {names}) may be applied on some shards only"

    def _run(self, job: Job, deadline: Deadline, reading: PullRequest | None) -> dict[int, Answer]:
        membership = None if job.assigning else self._membership
        step = self._take_part if membership and membership.synchronous else self._deliver
        try:
            while True:
                view = self._directory.view
                if reading and reading.version != view.layout.version:
                    reading = None
                with contextlib.suppress(Moved):
                    if (answers := step(job, view, deadline, reading)) is not None:
                        break
        except BaseException as error:
            # Its caller has been told not to repeat it, so it must not be forgotten in silence.
            promised = self._unfinished is job
            if not (job.begun or promised):
                raise
            if not job.begun and isinstance(error, InvalidError | LimitError):
                self._unfinished = None
                raise type(error)(f"{error}. No shard has that push, and it is dropped") from None
            if isinstance(error, InvalidError) and step == self._deliver:
                self._unfinished = None
                self._acknowledge(job)
                raise InvalidError(f"{error} (other shards may have applied their part)") from None
            self._unfinished = job
            if not promised:
                job.parts, job.lr = [part.copy() for part in job.parts], dict(job.lr)
            if not isinstance(error, Error):
                raise
            raise type(error)(
                f"{error}. The push may be applied in part. Do not repeat it: this client will "
                "finish it before its next push or save"
            ) from None
        self._unfinished = None
        if membership:
            membership.pushes += 1
            self._must_wait = not membership.synchronous
        self.receipts.ask_coordinator(deadline)
        self.receipts.warn()
        for reply, _ in answers.values():
            if reply.diverged:
                self._warn_of(reply.diverged)
        return answers if reading else {}

    def _warn_of(self, diverged: Iterable[str]) -> None:
        for name in diverged:
            if name not in self._diverged:
                self._diverged.add(name)
                warnings.warn(
                    f"updates have driven weights of {name!r} to NaN or infinity, though every "
                    "gradient was finite; status() counts the rows. Restore a checkpoint, and "
                    "train with a lower rate or clipped gradients",
                    NonFiniteWarning,
                    stacklevel=2,
                )

    def _deliver(
        self, job: Job, view: View, deadline: Deadline, reading: PullRequest | None
    ) -> dict[int, Answer]:
        version = view.layout.version
        if job.view and job.view.layout.version != version:
            self._rebase(job, job.view, deadline)
        self._follow(version)
        job.view = job.view or view  # Earlier answers may be from incarnations that have died.
        encoding = 0 if job.assigning else self._encoding
        purpose = "assign" if job.assigning else "push"
        writing = PushRequest(self._router, view, job.parts, purpose, encoding)  # type: ignore[arg-type]
        template = self._template(job, Push.ASSIGN if job.assigning else Push.APPLY, encoding)
        if job.committed:
            template.resumed.extend(part.name for part in job.parts if part.resumed)
            template.dense_rows.extend(part.name for part in job.parts if part.dense)
        if len(writing.plan.shares) > 1 or job.committed:
            if not job.begun and self._is_risky(writing):
                self._caller.exchange(version, writing.checks(template, reading), deadline)
            template.checked = True
        messages = {}
        for shard, (request, payload) in writing.pack(
            self._caller.scratch, template, reading
        ).items():
            request.push.acknowledged = self.receipts.count(shard)
            into = reading.landing(shard) if reading and shard in reading.shards else None
            messages[shard] = Message(request.SerializeToString(), payload, into)
        answers = self._caller.exchange(version, messages, deadline, job.outcome)
        self._acknowledge(job)
        writing.plan.accepted = True
        until = self._clock.monotonic() + _SPARE_SECONDS
        for shard, (reply, _) in answers.items():
            self._spare[shard] = until, reply.spare_memory, reply.spare_log
        return answers

    def _is_risky(self, writing: PushRequest) -> bool:
        """Whether one shard might refuse what another takes."""
        plan, now = writing.plan, self._clock.monotonic()
        if plan.one_kind and not plan.accepted:
            return True
        head = _HEAD_BYTES * (len(plan.limits) + 1)
        for shard in plan.shares:
            until, memory, log = self._spare.get(shard, (0.0, 0, 0))
            if now > until or 2 * writing.size(shard) + head > log:
                return True
            if _SPARE_SHARE * writing.new_row_memory(shard) >= memory:
                return True
        return False

    def _rebase(self, job: Job, old: View, deadline: Deadline) -> None:
        if job.outcome.answers or job.outcome.unsure:
            version = old.layout.version
            applied = self._directory.applied_by(version, self._client, job.number, deadline)
            applied |= job.outcome.answers.keys()
            job.parts = remainder(job.parts, old, applied)
            job.committed = job.committed or bool(applied)
        self._acknowledge(job)
        job.view, job.outcome = None, Outcome()

    def _acknowledge(self, job: Job) -> None:
        if job.view:
            self.receipts.acknowledge(job.view, job.number, job.outcome.answers)

    def _follow(self, version: int) -> None:
        if version != self.receipts.version:
            self.receipts.follow(version)
            self._spare = {}

    def _take_part(
        self, job: Job, view: View, deadline: Deadline, reading: PullRequest | None
    ) -> dict[int, Answer] | None:
        """One synchronous round; None if this worker turned out to be behind it."""
        assert self._membership
        caller, version, round_ = self._caller, view.layout.version, self._round + 1
        if (old := job.view) and old.layout.version != version:
            asked = old.layout.version, self._client, job.number, deadline
            if job.committed and self._directory.applied_by(*asked):  # the move finished its round
                self.receipts.add(old, job.number, job.staged)
                self._round = round_
                return {}
            job.view = None
        self._follow(version)
        writing = PushRequest(self._router, view, job.parts, "stage", self._encoding)
        template = self._template(job, Push.STAGE, self._encoding)
        template.round = round_
        packed = writing.pack(caller.scratch, template, None)
        staged = {s: Message(r.SerializeToString(), payload) for s, (r, payload) in packed.items()}
        caller.exchange(version, staged, deadline)
        job.view, job.staged, job.committed = view, set(staged), True
        ready = {LEADER: self._membership.message(Attend.READY, job.number, round_)}
        reply = caller.exchange(version, ready, deadline)[LEADER].reply
        job.committed = reply.counted
        added = job.staged if reply.counted else ()

        def with_pull(shard: int, apply: Apply) -> Message:
            apply.client = self._client
            apply.acknowledged = self.receipts.count(shard, job.number if shard in added else 0)
            request = Request(apply=apply)
            if not (reading and reply.counted and shard in reading.shards):
                return Message(request.SerializeToString())
            ids = reading.describe(request.apply.then_pull, shard)
            return Message(request.SerializeToString(), ids, reading.landing(shard))

        answers = finish_round(caller, view.layout, reply.decision, deadline, with_pull)
        self._round = reply.decision.round
        self.receipts.add(view, job.number, added)
        self.receipts.confirm(view, answers)
        return answers if reply.counted else None

    def _wait_for_others(self, deadline: Deadline) -> None:
        if self._membership and self._must_wait:
            self._membership.tell(self._caller, Attend.ADVANCE, deadline)
            self._must_wait = False

    def _template(self, job: Job, action: Push.Action, encoding: int) -> Push:
        push = Push(action=action, client=self._client, number=job.number)
        if encoding:
            push.encoding = encoding  # type: ignore[assignment]
        if job.lr:
            push.lr.update(job.lr)
        return push
