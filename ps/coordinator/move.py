"""The stored record of a move, which changes the number of shards or edits the catalog."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any, Self

from cattrs import override

from ps.coordinator.push_summary import PushSummary
from ps.layout import Layout
from ps.protocol.catalog import Entry, Progress, StoreRecord
from ps.protocol.codec import Omittable, from_data, to_data
from ps.protocol.moves import StoreEdit


class MovePhase(StrEnum):
    """What a move does next.

    The order is START, PRECOPY (which an edit skips), FREEZE, COPY and COMMIT. If PRECOPY or FREEZE
    fails, THAW follows it.
    """

    START = "start"  # Start the new shards. Nothing else has changed yet.
    PRECOPY = "precopy"  # Shards fetch the rows of tables that they gain, while pushes go on.
    FREEZE = "freeze"  # Stop writes, finish the decided round, and note where the shards stand.
    THAW = "thaw"  # Drop what has been copied, and go on as before.
    COPY = "copy"  # Shards fetch the rest of what they gain.
    COMMIT = "commit"  # Shards take up the new map. Then clients see it.


@dataclass(frozen=True)
class FreezePoint:
    """Where the cluster stood once every shard had stopped taking writes."""

    pushes: Annotated[dict[str, PushSummary], override(rename="cut")]  # The keys are clients.
    progress: dict[str, Progress]  # The keys are qualified names.
    round: int  # The default namespace's last round, which every shard has applied.
    rollbacks: tuple[int, ...] = ()  # Each shard's count. Format version 1 has none.
    rounds: Omittable[dict[str, int]] = field(default_factory=dict)  # The other namespaces'.


@dataclass(frozen=True)
class CatalogEdit:
    """What one drop, alter or restore does. Names are qualified."""

    id: str  # That of the request.
    entries: list[Entry] = field(default_factory=list)  # These are added, or replace others.
    stores: list[StoreEdit] = field(default_factory=list)  # The shards make them so.
    dropped: list[str] = field(default_factory=list)
    staged: list[StoreRecord] = field(default_factory=list)  # A restore has loaded these,
    serial: int = 0  # under this number.

    def applied_to(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        dropped = set(self.dropped)
        kept = {name: entry for name, entry in entries.items() if name not in dropped}
        return kept | {entry.spec.qualified_name: entry for entry in self.entries}


@dataclass(frozen=True)
class Move:
    """A move that is under way, with all that a restarted coordinator needs to carry it on."""

    phase: MovePhase
    target: Layout
    homes: dict[str, int]  # Where each table and parameter will live under the target map.
    attempt: int = 0  # It tells this move from earlier ones of the same map that were given up.
    freeze_point: FreezePoint | None = None  # It is known from the COPY phase on.
    abandoned: bool = False  # Copying failed, so the COMMIT phase puts the old map back.
    edit: CatalogEdit | None = None

    def carried(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        """Returns the stores that outlive the move, with their new homes but their old specs."""
        edit = self.edit or CatalogEdit("")
        gone = {
            *edit.dropped,
            *(entry.spec.qualified_name for entry in edit.entries if edit.staged),
        }
        kept = {n: e._replace(home=self.homes[n]) for n, e in entries.items() if n not in gone}
        return kept | {record.spec.qualified_name: record.entry for record in edit.staged}

    def to_json(self) -> dict[str, Any]:
        """The stored form is flat, and has a key only from the phase that sets it."""
        return {
            "phase": self.phase.value,
            "target": self.target.to_json(),
            "homes": self.homes,
            "attempt": self.attempt,
            **(to_data(self.freeze_point) if self.freeze_point else {}),
            **({"abandoned": self.abandoned} if self.phase is MovePhase.COMMIT else {}),
            **({"edit": to_data(self.edit)} if self.edit else {}),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        phase = MovePhase(data["phase"])
        frozen = phase in (MovePhase.COPY, MovePhase.COMMIT)
        return cls(
            phase,
            Layout.from_json(data["target"]),
            data["homes"],
            data.get("attempt", 0),  # Format version 1 does not number its attempts.
            from_data(data, FreezePoint) if frozen else None,
            phase is MovePhase.COMMIT and data["abandoned"],
            from_data(data["edit"], CatalogEdit) if "edit" in data else None,
        )
