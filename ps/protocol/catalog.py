"""What the cluster's processes tell one another, and store, about a table or parameter."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ps.layout import Layout
from ps.protocol.spec import Spec


class Entry(NamedTuple):
    """A table or parameter in the catalog: what it is, and where it lives."""

    spec: Spec
    home: int  # The shard that holds all of it, or SPREAD if every shard holds a part.

    def holders(self, layout: Layout) -> range:
        """Returns the shards that hold a part of it."""
        return layout.holders(self.home)

    def span(self, layout: Layout, shard: int) -> tuple[int, int]:
        """Returns the rows of a fixed-shape parameter that a shard holds."""
        return layout.span(self.spec.rows, self.home, shard)

    def to_json(self) -> dict[str, Any]:
        return {"spec": self.spec.to_json(), "home": self.home}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Entry":
        return cls(Spec.from_json(data["spec"]), data["home"])


@dataclass(frozen=True)
class Progress:
    """The optimizer's state that belongs to a whole table or parameter, not to its rows."""

    step: int
    sum: float | None  # STORM's running sum of squared gradients.
    sparse: bool | None  # Whether the last gradient was sparse, or None before the first.


@dataclass(frozen=True)
class StoreRecord:
    """Describes what a shard, or a whole checkpoint, holds of one table or parameter."""

    spec: Spec
    home: int
    rows: int
    step: int
    sum: float | None
    sparse: bool | None
    serial: int = 0  # The number of the attempt that created it. A checkpoint has no use for it.

    @property
    def entry(self) -> Entry:
        return Entry(self.spec, self.home)

    @property
    def progress(self) -> Progress:
        return Progress(self.step, self.sum, self.sparse)


@dataclass(frozen=True)
class ChunkEntry:
    """One file of rows, as a manifest lists it."""

    file: str
    name: str
    kind: str
    shard: int
    rows: int
    bytes: int
    checksum: str  # The 64-bit XXH3 of the whole file.

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))
