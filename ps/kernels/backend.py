"""What a shard needs from a device: storage for rows, and arithmetic on them.

Arguments and results are host arrays, possibly read-only. A *slot* is a row's position in its
`Rows`; the caller guarantees that slots are below the capacity. Calls that take several `Rows` get
their slots, and their values, laid end to end in the same order, with `counts[i]` rows for the
i-th. A result must depend only on the row it belongs to, never on its position in the call or on
the other rows, because results may not depend on the number of shards.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from ps.arrays import Doubles, Floats, Ints
from ps.errors import DeviceError, FencedError
from ps.optim.step import Step

WEIGHTS = "w"


class DeviceLostError(DeviceError, FencedError):
    """This process can never use its GPU again.

    It also fences the shard, so a worker is told to retry, and finds the shard's next process.
    """


OnLost = Callable[[DeviceLostError], None]


class Rows(Protocol):
    """One array per column (`WEIGHTS`, each state, each average), all with the same rows."""

    @property
    def columns(self) -> Mapping[str, int]:
        """The width of each column, `WEIGHTS` first."""

    @property
    def capacity(self) -> int:
        """The number of slots."""

    @property
    def row_bytes(self) -> int:
        """The memory of one row, over all its columns."""

    def resize(self, capacity: int) -> None:
        """Change the capacity, and keep the first rows. On `MemoryError` nothing has changed.

        It never holds two copies of a large column. New rows hold anything, and on a CPU take no
        memory until they are written.
        """

    def read(self, column: str, slots: Ints | slice) -> Floats:
        """Return a copy of these rows of a column, of shape (rows, width)."""

    def write(self, column: str, slots: Ints | slice, values: Floats | float) -> None:
        """Overwrite distinct slots. A bfloat16 column rounds to the nearest value."""

    def move(self, sources: Ints, targets: Ints) -> None:
        """Copy whole rows, bit for bit, to as many distinct slots, of which none is a source."""

    def blend(self, column: str, slots: Ints | slice, keep: Floats | float) -> None:
        """Set `column = keep * column + (1 - keep) * w`, with one `keep` per row or for all."""


class Update(NamedTuple):
    """One step of an optimizer, and the rows that it applies to."""

    rows: Rows
    step: Step


class Groups(NamedTuple):
    """Sums to be formed: group g adds the rows `members[bounds[g] : bounds[g + 1]]`.

    Each row is first multiplied by its weight. The additions are in float32 and in order, with the
    first term as the start. `mean` divides each sum by the number of its terms.
    """

    bounds: Ints
    members: Ints
    weights: Floats | None = None
    mean: bool = False

    def part(self, start: int, stop: int) -> "Groups":
        """The groups from `start` up to `stop`."""
        terms = slice(self.bounds[start], self.bounds[stop])
        weights = None if self.weights is None else self.weights[terms]
        bounds = self.bounds[start : stop + 1] - terms.start
        return Groups(bounds, self.members[terms], weights, self.mean)


class Backend(Protocol):
    """Stores rows on one device, and does the arithmetic of pulls and pushes there.

    Any number of threads may call `gather`, `gather_all`, `pool`, `Rows.read`, `dedup`,
    `sum_groups`, `square_sums`, `weight_square_sum` and `rows` at once, and meanwhile each may
    change `Rows` that no other thread sees yet. `update`, `update_groups`, `update_all` and
    `diverged` must run alone, and so must any change to shared `Rows`; the
    caller's lock sees to that. The CUDA backend is safe in the same way, but its calls take turns.
    """

    name: str

    def rows(self, columns: Mapping[str, int], dtype: str = "float32") -> Rows:
        """Make empty storage. `columns` is `WEIGHTS`, then `Optimizer.state()`, then any others.

        `dtype` ("float32" or "bfloat16") is that of `WEIGHTS`; other columns are float32.
        """

    def gather(self, sources: Sequence[Rows], counts: Ints, slots: Ints, out: Floats) -> None:
        """Copy weights into flat `out`. The place of a negative slot may be left with anything."""

    def gather_all(self, source: Rows, out: Floats) -> None:
        """Copy the first `len(out)` weights."""

    def update(
        self,
        updates: Sequence[Update],
        counts: Ints,
        slots: Ints,
        values: Floats,
        noise: Ints | None = None,
        distinct: bool = True,
    ) -> None:
        """Run each step's rule on the listed rows, with flat `values` as their gradients.

        A negative slot is skipped. Unless `distinct`, a slot may repeat, and then the rule runs
        once per occurrence, in order. `noise` has one random word per slot, given when any of
        the rows are bfloat16: it seeds their stochastic rounding.
        """

    def pool(self, source: Rows, groups: Groups, others: Floats, out: Floats) -> None:
        """Fill each row of `out` with a group's sum of weights. No group is empty.

        A member is a slot, or `-1 - i` for `others[i]`, a row that is not stored. Its values must
        be ones that the dtype of `source` holds exactly.
        """

    def sum_groups(self, values: Floats, groups: Groups) -> Floats:
        """Return the sum of each group of the (rows, width) `values`. No group is empty."""

    def update_groups(
        self,
        update: Update,
        slots: Ints,
        values: Floats,
        groups: Groups,
        noise: Ints | None = None,
        distinct: bool = True,
    ) -> None:
        """As `update` with the gradients `sum_groups(values, groups)`, but never holds them all."""

    def update_all(self, update: Update, values: Floats) -> None:
        """Run an element-wise rule on the first `len(values)` weights."""

    def diverged(self) -> bool:
        """Whether any update since the last call gave a weight that is NaN or infinite.

        A bfloat16 weight counts as it was before rounding, which saturates.
        """

    def dedup(self, ids: Ints, values: Floats, mean: bool) -> tuple[Ints, Floats]:
        """Return the distinct ids by first occurrence, and the rows of each added in order."""

    def square_sums(self, values: Floats) -> Doubles:
        """The sum of squares of each row of (rows, width) `values`."""

    def weight_square_sum(self, source: Rows, count: int) -> float:
        """The sum of squares of the first `count` weights."""
