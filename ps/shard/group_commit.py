"""Lets pushes that arrive together share one `fsync`."""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from ps.errors import Error, FencedError
from ps.protocol.messages import Wait
from ps.protocol.threads import Latch
from ps.protocol.v1.ps_pb2 import Reply
from ps.shard.command import Command
from ps.shard.writer import Writer
from ps.tables.store import Store

_MOST_PUSHES = 64  # A group takes no more, so that its first push is not kept waiting for ever.
_MOST_BYTES = 64 << 20
_HEADER_WEIGHT = 64  # The backups get a group's headers in one, whose limit is much lower.

_log = logging.getLogger(__name__)


class _QueuedPush:
    """A push whose thread waits until `woken`, and then finds it `settled` or leads a group."""

    def __init__(
        self, client: str, validate: Callable[[], Command | None], answer: Callable[[], Reply]
    ) -> None:
        self.client, self.validate, self.answer = client, validate, answer
        self.woken = Latch()
        self.settled = False
        self.reply: Reply | None = None
        self.error: Exception | None = None


class GroupCommit:
    """The first push in the queue leads: its thread validates and writes all that are queued, syncs
    the log once, and applies them in order. Meanwhile the next group gathers behind it.

    Each push of a group is validated before the earlier ones are applied. So only commands that
    commute take part. Any other push, and any that would be refused or has to wait, is handed back
    to be taken alone, on a state that is up to date.
    """

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._lock = threading.Lock()  # It guards `_queue`.
        self._queue: list[_QueuedPush] = []

    def submit(
        self, client: str, validate: Callable[[], Command | None], answer: Callable[[], Reply]
    ) -> Reply | None:
        """Commits a push, or returns None if the caller must do that.

        Both functions run under the writer's lock, on any thread; `answer` once it is applied.
        """
        push = _QueuedPush(client, validate, answer)
        with self._lock:
            self._queue.append(push)
            leads = len(self._queue) == 1
        if not leads:
            push.woken.wait()
        if not push.settled:
            self._lead(push)
        try:
            if push.error:
                raise push.error
            return push.reply
        finally:
            push.error = None  # Its traceback leads back here, and would keep the payload alive.

    def _lead(self, first: _QueuedPush) -> None:
        group = [first]
        try:
            with self._writer.lock:
                self._writer.stand_back()
                self._commit(group)
        finally:
            with self._lock:
                del self._queue[: len(group)]
                following = self._queue[:1]
            for push in group:
                push.settled = True
            for push in following + group[1:]:
                push.woken.set()

    def _commit(self, group: list[_QueuedPush]) -> None:
        try:
            self._settle(self._write(group))
        except Exception:
            _log.exception("a group of pushes failed; the shard will reload itself")
            self._writer.state.stop()  # The log may have records that have not been applied.
            for push in group:
                if push.reply is None:
                    push.error = FencedError("the shard is reloading after an internal error")

    def _write(self, group: list[_QueuedPush]) -> list[tuple[_QueuedPush, Command]]:
        """Adds the queued pushes to `group`, and returns those whose records it has written."""
        written: dict[str, tuple[_QueuedPush, Command]] = {}
        unapplied: Counter[Store] = Counter()
        size = 0
        for push in group:
            # The history cannot tell a repeat of a push that has yet to be applied.
            if push.client not in written and (command := self._write_one(push, unapplied)):
                written[push.client] = push, command
                unapplied.update(command.new_rows)
                size += len(command.payload) + _HEADER_WEIGHT * len(command.header)
            # After a failed write the log takes no more until it is flushed.
            if not push.error and len(group) < _MOST_PUSHES and size < _MOST_BYTES:
                with self._lock:
                    group.extend(self._queue[len(group) : len(group) + 1])
        return list(written.values())

    def _write_one(self, push: _QueuedPush, unapplied: Counter[Store]) -> Command | None:
        try:
            command = push.validate()
            if command is None or not command.commutes:
                return None
            self._writer.check_backups(command)
            if command.new_rows:
                self._writer.make_room(command, unapplied)
        except Exception:  # Taken alone, the push meets the same refusal if it is a true one.
            return None
        try:
            self._writer.log.write(command.header, command.payload, essential=command.essential)
        except Wait:
            return None
        except Exception as error:
            push.error = error
            return None
        return command

    def _settle(self, written: list[tuple[_QueuedPush, Command]]) -> None:
        """A sync that fails refuses the whole group, and the log then has none of it."""
        try:
            if written:
                self._writer.settle([command for _, command in written])
            for push, _ in written:
                with suppress(Exception):  # Taken alone, it is now answered as a repeat.
                    push.reply = push.answer()
        except Error as error:  # Only a failed sync is a refusal; the others are `FencedError`.
            for push, _ in written:
                if push.reply is None:
                    push.error = error
