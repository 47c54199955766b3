"""The phases of one incarnation of a shard."""

from enum import Enum, auto


class Phase(Enum):
    """What a shard may do. `ShardState` makes the transitions; docs/architecture.md draws them."""

    # It loads its snapshot and replays its log, and answers nobody.
    RECOVERING = auto()
    # It answers pulls and takes writes.
    SERVING = auto()
    # A move is under way. It answers pulls, but of all pushes takes only the decided round.
    FROZEN = auto()
    # The map no longer has it. It serves no rows while it waits for its process to be stopped.
    REMOVED = auto()
    # It has been closed or replaced, or its memory no longer matches its log. This is final.
    STOPPED = auto()
