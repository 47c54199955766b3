"""Removes the rows that a move has left behind, in the background."""

from ps.protocol.clock import Clock
from ps.shard.phase import Phase
from ps.shard.writer import Writer

_PAUSE_SECONDS = 0.002  # Locks are not fair, so without a pause no push would get its turn.


def purge_some(writer: Writer, clock: Clock) -> bool:
    """Removes one block of leftovers, or returns False if it cannot. It takes the locks itself.

    This is not logged: no command sees those rows, and a restart finds them again by their buckets.
    """
    parameters = writer.state.parameters
    with writer.lock:
        if not parameters.has_leftovers or writer.state.phase is Phase.STOPPED:
            return False
        if any(snapshot.blocks(()) for snapshot in parameters.snapshots):
            return False
        with writer.changing():
            parameters.purge_some()
        writer.lock.notify_all()
    clock.sleep(_PAUSE_SECONDS)
    return True
