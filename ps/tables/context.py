"""What all the stores of one shard share."""

import numpy as np
from numpy.typing import NDArray

from ps.kernels.backend import Backend
from ps.layout import Layout
from ps.tables.journal import Journal


class StoreContext:
    """The shard's device, journal and place in the map. Only its methods change its fields."""

    def __init__(self, backend: Backend, shard: int, layout: Layout) -> None:
        self.backend = backend
        self.shard = shard
        self.checkpoint_generation = 0  # The tags of the rows that are written now record this.
        self.has_diverged = False  # Some store has, or has had, weights that are not finite.
        self.journal = Journal()
        self.layout = layout
        self.set_layout(layout)

    def set_layout(self, layout: Layout) -> None:
        if layout.owners != self.layout.owners:  # The rows that come and go are in no journal.
            self.journal.close()
        self.layout = layout
        self.owned: NDArray[np.bool_] = layout.owner_array == self.shard  # One for each bucket.
        self.buckets = int(self.owned.sum())
        self.set_accepted(self.owned)

    def set_accepted(self, buckets: NDArray[np.bool_]) -> None:
        """Tables keep the rows of these buckets: those that it owns, and any that it is gaining."""
        self.accepted = buckets
        self.is_gaining = bool((buckets & ~self.owned).any())

    def set_checkpoint_generation(self, generation: int) -> None:
        """Rows that are written from now on belong to the increment after that checkpoint."""
        self.checkpoint_generation = generation

    def note_divergence(self) -> None:
        self.has_diverged = True
