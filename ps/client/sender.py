"""Sees a push through to the end: exactly once on each shard, across restarts and scaling."""

import contextlib
import warnings
from collections.abc import Iterable

from ps.arrays import Bytes
from ps.client.directory import Directory
from ps.client.membership import Membership
from ps.client.pending import PendingPush, remainder
from ps.client.pull_request import PullRequest
from ps.client.push_request import DeleteRequest, PushRequest
from ps.client.receipts import Receipts
from ps.client.routing import Purpose, Router, RoutingPlan
from ps.client.warmup import Warmup
from ps.errors import Error, FewReplicasWarning, InvalidError, LimitError, NonFiniteWarning
from ps.protocol.caller import Caller, MapChanged, Outcome
from ps.protocol.clock import Clock
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Answer, Message
from ps.protocol.rounds import finish_round
from ps.protocol.v1.ps_pb2 import Apply, Attend, Push, Request
from ps.protocol.view import LEADER, View

_APPLY = Push.APPLY
_SPARE_SECONDS = 1.0  # What a shard says it has to spare is believed for this long.
_SPARE_MARGIN = 16  # Other workers count on the same spare memory, so a push leaves this factor.
_HEADER_BYTES = 512  # An estimate of a log record's size allows this much for each name.


class PushSender:
    """Sends a client's pushes, one at a time, and finishes any that an error has interrupted.

    It is for one thread at a time.
    """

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
        self._number = self._round = 0  # Those of the latest push and the latest round.
        self.warmup: Warmup | None = None
        self._unfinished: PendingPush | None = None
        self._diverged: set[str] = set()  # The names that this client has warned of.
        self._warned_of_copies = False
        self._must_wait = False  # A push is applied, and slower workers have yet to catch up.
        self.receipts = Receipts(client, caller, directory, clock)
        # For each shard: until when its last report is believed, and the bytes that it had to
        # spare in memory and in its log.
        self._spare: dict[int, tuple[float, int, int]] = {}

    def send(
        self, push: PendingPush, deadline: Deadline, pull: PullRequest | None
    ) -> dict[int, Answer]:
        """Sends a push, and returns those of the answers to `pull` that came with it."""
        if self._unfinished or self._must_wait:
            try:
                self.settle(deadline)
                self._wait_for_others(deadline)
            except Error as error:
                raise type(error)(
                    f"this push was not sent, because the one before is unfinished: {error}"
                ) from None
            pull = None  # The map may have changed.
        if self._membership and push.action == _APPLY:
            self._membership.claim_rank(self._caller, deadline)
        if self._membership and not self._membership.synchronous:
            pull = None  # The pull has to come after the wait for slower workers.
        if self.warmup and self.warmup.active:
            pull = None  # It has to come in the next turn.
        self._number = push.number = self._number + 1
        answers = self._run(push, deadline, pull)
        if self._must_wait:
            try:
                if self.warmup:
                    self.warmup.pass_turn()
                self._wait_for_others(deadline)
            except Error as error:
                raise type(error)(f"the push was applied, but then: {error}") from None
        if pull is None or (self.warmup and self.warmup.active):  # Turns may just have begun.
            return {}
        return {s: a for s, a in answers.items() if s in pull.shards and not a.reply.message}

    def settle(self, deadline: Deadline) -> None:
        """Finishes the push that an error interrupted, if there is one."""
        if push := self._unfinished:
            self._run(push, deadline, None)

    def describe_unfinished(self) -> str:
        """Says what is lost if the push that `settle` could not finish is given up."""
        if (push := self._unfinished) is None:
            return "its last push was refused"
        names = ", ".join([repr(part.name) for part in push.parts[:3]])
        names += ", ..." * (len(push.parts) > 3)
        if push.staged:
            return f"its last push (to {names}) may not count in its round"
        if applied := sorted(push.outcome.answers):
            return f"its last push (to {names}) is applied on shards {applied}, but maybe no others"
        return f"its last push (to {names}) may be applied on some shards only"

    def _run(
        self, push: PendingPush, deadline: Deadline, pull: PullRequest | None
    ) -> dict[int, Answer]:
        """Sends a push under each new map until it is done, and keeps it if it fails halfway."""
        membership = self._membership if push.action == _APPLY else None
        step = self._run_round if membership and membership.synchronous else self._deliver
        try:
            while True:
                view = self._directory.view
                if pull and pull.version != view.layout.version:
                    pull = None
                with contextlib.suppress(MapChanged):
                    if (answers := step(push, view, deadline, pull)) is not None:
                        break
        except BaseException as error:
            # Its caller has been told not to repeat it, so it must not be forgotten in silence.
            promised = self._unfinished is push
            if not (push.begun or promised):
                raise
            if not push.begun and isinstance(error, InvalidError | LimitError):
                self._unfinished = None
                raise type(error)(f"{error}. No shard has that push, and it is dropped") from None
            if isinstance(error, InvalidError) and step == self._deliver:
                self._unfinished = None
                self._acknowledge(push)
                raise InvalidError(f"{error} (other shards may have applied their part)") from None
            self._unfinished = push
            if not promised:
                push.parts, push.lr = [part.copy() for part in push.parts], dict(push.lr)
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
        if self.warmup and push.action == _APPLY:
            self.warmup.note_push(answers.values())
        self.receipts.ask_coordinator(deadline)
        self.receipts.warn()
        for shard, (reply, _) in answers.items():
            if reply.diverged:
                self._warn_of(reply.diverged)
            if reply.short_of_copies and not self._warned_of_copies:
                self._warned_of_copies = True
                warnings.warn(
                    f"shard {shard} has had fewer copies than `replicas` for some time, so another "
                    "failure could lose its rows; status() shows why",
                    FewReplicasWarning,
                    stacklevel=2,
                )
        return answers if pull else {}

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
        self, push: PendingPush, view: View, deadline: Deadline, pull: PullRequest | None
    ) -> dict[int, Answer]:
        """Has each shard apply its part of an asynchronous push, assignment or deletion."""
        version = view.layout.version
        if push.view and push.view.layout.version != version:
            self._rebase(push, push.view, deadline)
        if push.version != version:
            push.adapt(view)
        self._follow(version)
        push.view = push.view or view  # Earlier answers may be from incarnations that have died.
        plan = None
        if push.action == Push.DELETE:
            packed = self._pack_deletion(push, view, deadline)
        else:
            plan, packed = self._pack(push, view, deadline, pull)
        messages = {}
        for shard, (request, payload) in packed.items():
            request.push.acknowledged = self.receipts.count(shard)
            into = pull.reply_buffer(shard) if pull and shard in pull.shards else None
            messages[shard] = Message(request.SerializeToString(), payload, into)
        answers = self._caller.exchange(version, messages, deadline, push.outcome)
        self._acknowledge(push)
        if plan:
            plan.accepted = True
        until = self._clock.monotonic() + _SPARE_SECONDS
        for shard, (reply, _) in answers.items():
            self._spare[shard] = until, reply.spare_memory, reply.spare_log
        return answers

    def _pack(
        self, push: PendingPush, view: View, deadline: Deadline, pull: PullRequest | None
    ) -> tuple[RoutingPlan, dict[int, tuple[Request, Bytes]]]:
        """Returns each shard's request, once all have said that they have room, if in doubt."""
        applies = push.action == _APPLY
        encoding = self._encoding if applies else 0
        purpose: Purpose = "push" if applies else "assign"
        push_request = PushRequest(self._router, view, push.parts, purpose, encoding)
        template = self._template(push, push.action, encoding)
        if self.warmup:
            template.report_step = True
        if push.reset_state:
            template.reset_state = True
        if push.committed:
            template.resumed.extend(part.name for part in push.parts if part.resumed)
            template.dense_rows.extend(part.name for part in push.parts if part.dense)
        if len(push_request.plan.shards) > 1 or push.committed:
            if not push.begun and self._is_risky(push_request):
                checks = push_request.checks(template, pull)
                self._caller.exchange(view.layout.version, checks, deadline)
            template.checked = True
        return push_request.plan, push_request.pack(self._caller.scratch, template, pull)

    def _pack_deletion(
        self, push: PendingPush, view: View, deadline: Deadline
    ) -> dict[int, tuple[Request, Bytes]]:
        deletion, now = DeleteRequest(view, push.parts), self._clock.monotonic()
        spare = {shard: self._spare.get(shard, (0.0, 0, 0)) for shard in deletion.sizes}
        risky = self._directory.unlogged or any(  # Shards without a log report no bound on it.
            now > until or 2 * (deletion.sizes[shard] + _HEADER_BYTES) > log
            for shard, (until, _, log) in spare.items()
        )
        if risky and len(spare) > 1 and not push.begun:
            template = self._template(push, Push.CHECK, 0)
            template.deleting = True
            checks = deletion.pack(template).items()
            messages = {s: Message(check.SerializeToString(), ids) for s, (check, ids) in checks}
            self._caller.exchange(view.layout.version, messages, deadline)
        return deletion.pack(self._template(push, Push.DELETE, 0))

    def _is_risky(self, push_request: PushRequest) -> bool:
        """Whether one shard might refuse what another takes, so that all must be asked first."""
        plan, now = push_request.plan, self._clock.monotonic()
        if plan.restricts_gradient_kind and not plan.accepted:
            return True
        header = _HEADER_BYTES * (len(plan.limits) + 1)
        for shard in plan.shards:
            until, memory, log = self._spare.get(shard, (0.0, 0, 0))
            if now > until or 2 * push_request.size(shard) + header > log:
                return True
            if _SPARE_MARGIN * push_request.new_row_memory(shard) >= memory:
                return True
        return False

    def _rebase(self, push: PendingPush, old: View, deadline: Deadline) -> None:
        """Cuts a push down to what the shards had not applied when the `old` map was replaced."""
        if push.outcome.answers or push.outcome.unsure:
            version = old.layout.version
            applied = self._directory.applied_by(version, self._client, push.number, deadline)
            applied |= push.outcome.answers.keys()
            push.parts = remainder(push.parts, old, applied)
            push.committed = push.committed or bool(applied)
            if push.action == Push.DELETE:
                self.receipts.add(old, push.number, applied)
        self._acknowledge(push)
        push.view, push.outcome = None, Outcome()

    def _acknowledge(self, push: PendingPush) -> None:
        if push.view and push.action == Push.DELETE:
            self.receipts.add(push.view, push.number, push.outcome.answers)
            self.receipts.confirm(push.view, push.outcome.answers)
        elif push.view:
            self.receipts.acknowledge(push.view, push.number, push.outcome.answers)

    def _follow(self, version: int) -> None:
        """Forgets what the shards have said under another version of the map."""
        if version != self.receipts.version:
            self.receipts.follow(version)
            self._spare = {}

    def _run_round(
        self, push: PendingPush, view: View, deadline: Deadline, pull: PullRequest | None
    ) -> dict[int, Answer] | None:
        """Takes part in one synchronous round. Returns None if this worker was too late for it."""
        assert self._membership
        caller, version, round_ = self._caller, view.layout.version, self._round + 1
        if (old := push.view) and old.layout.version != version:
            asked = old.layout.version, self._client, push.number, deadline
            if push.committed and self._directory.applied_by(*asked):
                # The move that replaced the map has finished the round.
                self.receipts.add(old, push.number, push.staged)
                self._round = round_
                return {}
            push.view, push.committed = None, False
        if push.version != version:
            push.adapt(view)
        self._follow(version)
        push_request = PushRequest(self._router, view, push.parts, "stage", self._encoding)
        template = self._template(push, Push.STAGE, self._encoding)
        template.round = round_
        packed = push_request.pack(caller.scratch, template, None)
        staged = {s: Message(r.SerializeToString(), payload) for s, (r, payload) in packed.items()}
        caller.exchange(version, staged, deadline)
        push.view, push.staged, push.committed = view, set(staged), True
        ready = {LEADER: self._membership.message(Attend.READY, push.number, round_)}
        reply = caller.exchange(version, ready, deadline)[LEADER].reply
        push.committed = reply.counted
        added = push.staged if reply.counted else ()

        def with_pull(shard: int, apply: Apply) -> Message:
            apply.client = self._client
            apply.acknowledged = self.receipts.count(shard, push.number if shard in added else 0)
            request = Request(apply=apply)
            if not (pull and reply.counted and shard in pull.shards):
                return Message(request.SerializeToString())
            ids = pull.describe(request.apply.then_pull, shard)
            return Message(request.SerializeToString(), ids, pull.reply_buffer(shard))

        answers = finish_round(caller, view.layout, reply.decision, deadline, with_pull)
        self._round = reply.decision.round
        self.receipts.add(view, push.number, added)
        self.receipts.confirm(view, answers)
        return answers if reply.counted else None

    def _wait_for_others(self, deadline: Deadline) -> None:
        if self._membership and self._must_wait:
            self._membership.tell(self._caller, Attend.ADVANCE, deadline)
            self._must_wait = False

    def _template(self, push: PendingPush, action: Push.Action, encoding: int) -> Push:
        """Returns the fields of a request that are the same for every shard."""
        template = Push(action=action, client=self._client, number=push.number)
        if encoding:
            template.encoding = encoding  # type: ignore[assignment]
        if push.lr:
            template.lr.update(push.lr)
        return template
