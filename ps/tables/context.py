"""What all the stores of one shard share."""

import numpy as np
from numpy.typing import NDArray

from ps.kernels.backend import Backend
from ps.layout import Layout


class StoreContext:
    """The shard's device and its place in the map. Its fields change only through its methods."""

    def __init__(self, backend: Backend, shard: int, layout: Layout) -> None:
        self.backend = backend
        self.shard = shard
        self.checkpoint_generation = 0  # The tags of the rows that are written now record this.
        self.has_diverged = False  # Some store has, or has had, weights that are not finite.
        self.set_layout(layout)

    def set_layout(self, layout: Layout) -> None:
        self.layout = layout
        self.owned: NDArray[np.bool_] = layout.owner_array == self.shard  # One for each bucket.
        self.buckets = int(self.owned.sum())

    def set_checkpoint_generation(self, generation: int) -> None:
        """Rows that are written from now on belong to the increment after that checkpoint."""
        self.checkpoint_generation = generation

    def note_divergence(self) -> None:
        self.has_diverged = True
