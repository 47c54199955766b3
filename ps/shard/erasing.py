"""Rewrites a shard's folder, so that no file holds a row that the shard no longer has."""

from ps.errors import Error
from ps.protocol.control import DropStore, EraseFiles
from ps.protocol.messages import Wait
from ps.shard.compaction import Compactor
from ps.shard.snapshot_task import SnapshotTask
from ps.shard.validation import validate_control, wait_for_purge
from ps.shard.writer import Writer


class Eraser:
    """Takes a snapshot into new files, and then removes all older ones.

    Nothing of this is logged, since the next incarnation can simply start again. Its methods run
    under the writer's lock.
    """

    def __init__(self, writer: Writer, compactor: Compactor) -> None:
        self._writer, self._compactor = writer, compactor
        self._serial = 0  # That of the latest request.
        self._task: SnapshotTask | None = None  # The snapshot that it is waiting for.
        self._error: Exception | None = None  # Why it failed.

    def erase(self, message: EraseFiles, leads: bool = True) -> None:
        """Raises `Wait` until it is done. A backup is asked after its primary has answered."""
        if message.serial > self._serial:
            self._begin(message.serial, leads)
        if task := self._task:
            if not (task.done and self._compactor.idle):
                raise Wait("it is rewriting its files", self._compactor.progress)
            self._task, self._error = None, task.error
            try:
                self._writer.log.end_erasing(purge=task.error is None)
            except Error as error:
                self._error = error
        if self._error:
            raise self._error

    def _begin(self, serial: int, leads: bool) -> None:
        writer = self._writer
        if writer.state.move or writer.state.transfer:  # The request is a late repeat.
            raise Wait("a move is under way")
        wait_for_purge(writer.state)
        if leads:
            writer.commit(validate_control(DropStore(serial), writer.state))
        try:
            writer.log.begin_erasing()
            self._task = self._compactor.begin()
        except Exception:
            self._task = None
            writer.log.end_erasing(purge=False)
            raise
        self._serial, self._error = serial, None
