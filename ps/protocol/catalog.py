"""What the cluster's processes tell one another, and store, about a table or parameter."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ps.errors import ConflictError, NotFoundError
from ps.layout import Layout
from ps.protocol.codec import Omittable
from ps.protocol.spec import Spec


class Entry(NamedTuple):
    """A table or parameter in the catalog: what it is, and where it lives."""

    spec: Spec
    home: int  # The shard that holds all of it, or SPREAD if every shard holds a part.
    # The serials of the operations that created it, and that last restored it. The first tells it
    # from an earlier one of the same name.
    created: int = 0
    restored: int = 0
    # The checkpoint generation in which all its rows were last replaced. An increment can build
    # only on a checkpoint of a later one.
    rewritten: int = -1

    @property
    def serials(self) -> tuple[int, int]:
        """These differ once other rows have taken the name, by a drop or a restore."""
        return self.created, self.restored

    def holders(self, layout: Layout) -> range:
        """Returns the shards that hold a part of it."""
        return layout.holders(self.home)

    def span(self, layout: Layout, shard: int) -> tuple[int, int]:
        """Returns the rows of a fixed-shape parameter that a shard holds."""
        return layout.span(self.spec.rows, self.home, shard)

    def to_json(self) -> dict[str, Any]:
        defaults = self._field_defaults.items()
        rest = {key: getattr(self, key) for key, value in defaults if getattr(self, key) != value}
        return {"spec": self.spec.to_json(), "home": self.home, **rest}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Entry":
        rest = {key: data[key] for key in cls._field_defaults if key in data}
        return cls(Spec.from_json(data["spec"]), data["home"], **rest)


@dataclass(frozen=True)
class Progress:
    """The optimizer's state that belongs to a whole table or parameter, not to its rows."""

    step: int
    sum: float | None  # STORM's running sum of squared gradients.
    sparse: bool | None  # Whether the last gradient was sparse, or None before the first.
    started: Omittable[int] = 0  # The optimizer's state was begun afresh after this step.
    averaged: Omittable[int] = 0  # All rows' averages include this step, whatever their tags.
    shrunk: Omittable[int] = -1  # The last checkpoint generation in which it lost any rows.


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
    started: Omittable[int] = 0
    averaged: Omittable[int] = 0
    shrunk: Omittable[int] = -1

    @classmethod
    def of(cls, entry: Entry, rows: int, progress: Progress, serial: int = 0) -> "StoreRecord":
        return cls(entry.spec, entry.home, rows, serial=serial, **vars(progress))

    @property
    def entry(self) -> Entry:
        return Entry(self.spec, self.home)

    @property
    def progress(self) -> Progress:
        return Progress(self.step, self.sum, self.sparse, self.started, self.averaged, self.shrunk)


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


def unknown_name(
    name: str, known: Iterable[str], namespace: str, advice: str = "create it first"
) -> NotFoundError:
    close = difflib.get_close_matches(str(name), known, 1)
    advice = f"did you mean {close[0]!r}?" if close else advice
    place = f" in the namespace {namespace!r}" if namespace else ""
    return NotFoundError(f"there is no table or parameter {name!r}{place}; {advice}")


def replaced_name(name: str) -> ConflictError:
    return ConflictError(
        f"{name!r} has been dropped and created anew since this client learned of it; to use "
        "the new one, declare it with client.create_table or client.create_parameter, or connect "
        "again"
    )
